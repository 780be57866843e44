"""Import, find and load MLflow models."""

from corkserve.adapters.store.frameworks.mlflow import get, import_model, load_model

__all__ = ["get", "import_model", "load_model"]
