"""What `corkserve bench` does: finds a payload, sends load, and reports what came of it."""
