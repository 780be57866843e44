"""Save, find and load whole torch modules."""

from corkserve.adapters.store.frameworks.pytorch import get, load_model, save_model

__all__ = ["get", "load_model", "save_model"]
