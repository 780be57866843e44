"""The model store."""

from corkserve.adapters.store.catalog import create, delete, get
from corkserve.adapters.store.catalog import list_models as list
from corkserve.adapters.store.manifest import ModelContext, ModelSignature
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.references import BentoModel, HuggingFaceModel
from corkserve.adapters.store.tags import Tag
from corkserve.framework.unsupported import Unsupported as _Unsupported

__all__ = [
    "BentoModel",
    "HuggingFaceModel",
    "Model",
    "ModelContext",
    "ModelOptions",
    "ModelSignature",
    "Tag",
    "create",
    "delete",
    "get",
    "list",
]

ModelOptions = dict  # What `create` takes as `options`.

export_model, import_model, pull, push = (
    _Unsupported(f"models.{name}", "a saved model is a plain folder, so copy that")
    for name in ("export_model", "import_model", "pull", "push")
)
