"""Save, find and load XGBoost models."""

from corkserve.adapters.store.frameworks.xgboost import get, load_model, save_model

__all__ = ["get", "load_model", "save_model"]
