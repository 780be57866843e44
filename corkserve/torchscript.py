"""Save, find and load scripted and traced torch modules."""

from corkserve.adapters.store.frameworks.torchscript import get, load_model, save_model

__all__ = ["get", "load_model", "save_model"]
