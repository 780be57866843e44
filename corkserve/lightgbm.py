"""Save, find and load LightGBM models."""

from corkserve.adapters.store.frameworks.lightgbm import get, load_model, save_model

__all__ = ["get", "load_model", "save_model"]
