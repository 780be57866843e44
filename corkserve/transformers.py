"""Save, import, find and load the pipelines and models of Transformers."""

from corkserve.adapters.store.frameworks.transformers import (
    get,
    import_model,
    load_model,
    save_model,
)

__all__ = ["get", "import_model", "load_model", "save_model"]
