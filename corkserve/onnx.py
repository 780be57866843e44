"""Save, find and load ONNX graphs."""

from corkserve.adapters.store.frameworks.onnx import get, load_model, save_model

__all__ = ["get", "load_model", "save_model"]
