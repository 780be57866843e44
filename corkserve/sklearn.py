"""Save, find and load scikit-learn estimators."""

from corkserve.adapters.store.frameworks.sklearn import get, load_model, save_model

__all__ = ["get", "load_model", "save_model"]
