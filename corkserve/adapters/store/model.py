"""`Model`: one saved version. Holding one costs nothing: no weights are read until asked for."""

from __future__ import annotations

import dataclasses
import importlib
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from corkserve.adapters.legacy.runnable import Runnable
from corkserve.adapters.legacy.runner import Runner
from corkserve.adapters.store import pickles
from corkserve.adapters.store.manifest import ModelInfo
from corkserve.adapters.store.tags import Tag
from corkserve.exceptions import ConfigurationError, InvalidArgument, UnsupportedFeature
from corkserve.runners import loaded_models

if TYPE_CHECKING:

    class SavedTag(Tag):
        """A `Tag` that has a version, as every saved model's does."""

        version: str


CUSTOM_OBJECTS = "custom_objects.pkl"

_FRAMEWORKS = (
    *("catboost", "keras", "lightgbm", "mlflow", "onnx", "picklable_model", "pytorch", "sklearn"),
    *("torchscript", "transformers", "xgboost"),
)
_OTHER_NAMES = {"picklable": "picklable_model", "pytorch_lightning": "torchscript"}


def framework_of(info: ModelInfo) -> str:
    name = info.module.rpartition(".")[2]
    return _OTHER_NAMES.get(name, name)


class Model:
    """One saved version of a model: its tag, its manifest and its files."""

    def __init__(
        self, folder: Path, info: ModelInfo, custom_objects: dict[str, Any] | None = None
    ) -> None:
        self._folder = folder
        self.info = info
        self._custom_objects = custom_objects

    @property
    def path(self) -> str:
        """The folder of its files. Code that asks for it has loaded the model, or is about to."""
        loaded_models.add(str(self.tag))
        return str(self._folder)

    @path.setter
    def path(self, folder: str) -> None:
        self._folder = Path(folder)

    @property
    def tag(self) -> SavedTag:
        return cast("SavedTag", self.info.tag)

    @property
    def creation_time(self) -> datetime:
        return self.info.creation_time

    @property
    def file_size(self) -> int:
        """In bytes."""
        return sum(path.stat().st_size for path in self._folder.rglob("*") if path.is_file())

    @property
    def custom_objects(self) -> dict[str, Any]:
        if self._custom_objects is None:
            path = self.path_of(CUSTOM_OBJECTS)
            self._custom_objects = pickles.read(path) if os.path.exists(path) else {}
        return self._custom_objects

    def path_of(self, item: str | os.PathLike[str]) -> str:
        """The path of a file in the model's folder."""
        inner = os.path.normpath(os.fspath(item).lstrip("/"))
        if inner.partition("/")[0] == "..":
            raise InvalidArgument(f"{os.fspath(item)!r} is outside the folder of {self.tag}.")
        return str(Path(self.path, inner))

    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        """Load the model with the library that saved it."""
        return self._framework().load_model(self, *args, **kwargs)

    def with_options(self, **options: Any) -> Model:
        """The same model with options for its runner. The store is not changed."""
        known = self._framework().OPTIONS
        for name in options.keys() - known:
            raise ConfigurationError(
                f"{self.tag} has no option {name!r}. Its options are: {', '.join(known)}."
            )
        info = dataclasses.replace(self.info, options=self.info.options | options)
        return Model(self._folder, info, self._custom_objects)

    def to_runnable(self) -> type[Runnable]:
        """A `Runnable` that loads this model, with a method for each of its signatures."""
        runnable: type[Runnable] = self._framework().to_runnable(self)
        return runnable

    def to_runner(
        self,
        name: str = "",
        max_batch_size: int | None = None,
        max_latency_ms: float | None = None,
        method_configs: Mapping[str, Mapping[str, Any]] | None = None,
        embedded: bool = False,
        scheduling_strategy: None = None,
    ) -> Runner:
        """A `Runner` that serves this model's signatures."""
        return Runner(
            self.to_runnable(),
            name=name or self.tag.name,
            models=[self],
            max_batch_size=max_batch_size,
            max_latency_ms=max_latency_ms,
            method_configs=method_configs,
            embedded=embedded,
            scheduling_strategy=scheduling_strategy,
        )

    def _framework(self) -> ModuleType:
        # Only from this list: a manifest does not get to choose what is imported.
        if (name := framework_of(self.info)) not in _FRAMEWORKS:
            raise UnsupportedFeature(
                f"{self.tag} was saved {f'with {self.info.module}' if name else 'as plain files'}, "
                f"and corkserve loads only {', '.join(_FRAMEWORKS)}. Load its files from `.path` "
                "in a service or a Runnable."
            )
        return importlib.import_module(f"{__package__}.frameworks.{name}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self.tag == other.tag

    def __hash__(self) -> int:
        return hash(self.tag)

    def __str__(self) -> str:
        return f'Model(tag="{self.tag}")'

    def __repr__(self) -> str:
        return f'Model(tag="{self.tag}", path="{self._folder}")'
