"""Saved models: the store on disk, and how each library's models are saved and run."""
