"""Save, find and load Keras models."""

from corkserve.adapters.store.frameworks.keras import get, load_model, save_model

__all__ = ["get", "load_model", "save_model"]
