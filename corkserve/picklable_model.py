"""Save, find and load any object that can be pickled."""

from corkserve.adapters.store.frameworks.picklable_model import get, load_model, save_model

__all__ = ["get", "load_model", "save_model"]
