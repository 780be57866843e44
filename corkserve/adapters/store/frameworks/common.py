"""What saving, finding and running a model have in common, whatever its library."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, TypedDict

from corkserve.adapters.legacy.runnable import Runnable
from corkserve.adapters.store import catalog
from corkserve.adapters.store.manifest import ModelContext
from corkserve.adapters.store.model import Model, framework_of
from corkserve.adapters.store.tags import Tag
from corkserve.exceptions import ConfigurationError, MissingDependencyException, NotFound

ModelLike = Model | Tag | str
PACKAGES = {"sklearn": "scikit-learn"}  # By module, where the names differ.


class SaveOptions(TypedDict, total=False):
    """The keywords of every `save_model`."""

    signatures: Mapping[str, Any] | None
    labels: Mapping[str, Any] | None
    metadata: Mapping[str, Any] | None
    custom_objects: Mapping[str, Any] | None
    external_modules: Sequence[ModuleType] | None


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise MissingDependencyException(
            f"This model needs {module}. Run `pip install {PACKAGES.get(module, module)}`."
        ) from None


def find(framework: str, tag: ModelLike) -> Model:
    model = tag if isinstance(tag, Model) else catalog.get(tag)
    if framework_of(model.info) != framework:
        raise NotFound(
            f"{model.tag} was saved with {model.info.module or 'models.create'}, so "
            f"corkserve.{framework} cannot load it. Use corkserve.models.get."
        )
    return model


@contextlib.contextmanager
def saving(
    framework: str,
    name: Tag | str,
    options: SaveOptions,
    library: ModuleType,
    model: Any,
    *default_methods: str,
    **recorded: Any,
) -> Iterator[Model]:
    """Check that `model` has the methods that its signatures name, and create its folder.

    `recorded` is what loading needs beside the files. It goes in the manifest's `options`.
    """
    options = options.copy()
    signatures = options["signatures"] = options.get("signatures") or {
        method: {}
        for method in default_methods or ["__call__"]
        if callable(getattr(model, method, None))
    }
    for method in signatures:
        if not callable(getattr(model, method, None)):
            raise ConfigurationError(f"signatures names {method!r}, but {name} has no such method.")
    context = ModelContext(framework, {library.__name__: str(library.__version__)})
    module = f"corkserve.{framework}"
    with catalog.create(name, module=module, context=context, options=recorded, **options) as saved:
        yield saved


def class_name(library: ModuleType, model: Any) -> str:
    """The library's own class that `model` is of. A user's subclass is not in its files."""
    own = (cls for cls in type(model).__mro__ if getattr(library, cls.__name__, None) is cls)
    return str(next(own).__name__)


class ModelRunnable(Runnable):
    """Runs a saved model. Only workers make an instance, and so load it."""

    SUPPORTED_RESOURCES: Sequence[str] = ("cpu",)
    SUPPORTS_CPU_MULTI_THREADING = True
    saved: Model

    def __init__(self) -> None:
        self.model = self.saved.load_model()

    def _invoke(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(self.model, method)(*args, **kwargs)

    @classmethod
    def for_model(cls, saved: Model) -> type[Runnable]:
        runnable: type[Runnable] = type(cls.__name__, (cls,), {"saved": saved})
        preset = saved.info.options.get("partial_kwargs") or {}
        for name, signature in saved.info.signatures.items():
            runnable.add_method(
                _forwarder(name, preset.get(name) or {}),
                name,
                batchable=signature.batchable,
                batch_dim=signature.batch_dim,
            )
        return runnable


def _forwarder(method: str, preset: dict[str, Any]) -> Callable[..., Any]:
    def forward(self: ModelRunnable, /, *args: Any, **kwargs: Any) -> Any:
        return self._invoke(method, args, preset | kwargs)

    return forward
