"""Long runs of corkserve alone: chaos, which breaks things under load, and soak, which does not."""
