"""Save, find and load CatBoost models."""

from corkserve.adapters.store.frameworks.catboost import get, load_model, save_model

__all__ = ["get", "load_model", "save_model"]
