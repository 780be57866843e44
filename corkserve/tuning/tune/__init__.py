"""What `corkserve tune` does: measures a cost curve, searches in the simulator, and confirms.

It uses a server as any operator could: `corkserve serve`, a configuration file and HTTP. So it
works for whatever can be served, and the file that it writes is the one that it measured.
"""
