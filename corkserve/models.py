"""The model store."""

from corkserve.adapters.store.catalog import create, delete, get
from corkserve.adapters.store.catalog import list_models as list
from corkserve.adapters.store.manifest import ModelContext, ModelSignature
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.references import BentoModel, HuggingFaceModel
from corkserve.adapters.store.tags import Tag
from corkserve.adapters.store.transfer import export_model, import_model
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
    "export_model",
    "get",
    "import_model",
    "list",
]

ModelOptions = dict  # What `create` takes as `options`.

pull, push = (
    _Unsupported(f"models.{name}", "it needs BentoCloud. Use export_model and import_model")
    for name in ("pull", "push")
)
