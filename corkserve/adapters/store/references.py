"""Class attributes that name a model, and find it only when an instance asks."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

from corkserve.adapters.store import catalog
from corkserve.adapters.store.frameworks.common import require
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.tags import Tag
from corkserve.configuration.bundled import served_bundle
from corkserve.configuration.environment import variable
from corkserve.exceptions import CorkserveException
from corkserve.runners import loaded_models

T = TypeVar("T")


class _Reference(Generic[T]):
    """A class attribute that is resolved once, when an instance first reads it."""

    def resolve(self) -> T:
        raise NotImplementedError

    @functools.cached_property
    def _resolved(self) -> T:
        return self.resolve()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> _Reference[T]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else self._resolved


class BentoModel(_Reference[Model]):
    """On an instance, the saved `Model`."""

    def __init__(self, tag: Tag | str) -> None:
        self.tag = Tag.from_taglike(tag)

    def __set_name__(self, owner: type, _name: str) -> None:
        loaded_models.declare(owner, self._settle)

    def resolve(self) -> Model:
        return catalog.get_pinned(self.tag)

    def _settle(self) -> None:
        with contextlib.suppress(CorkserveException):  # It is an error only for code that reads it.
            loaded_models.add(str(self._resolved.tag))


@dataclass(eq=False)
class HuggingFaceModel(_Reference[str]):
    """On an instance, the path of a local copy of the repository, downloaded if need be."""

    model_id: str
    revision: str = "main"
    endpoint: str | None = None
    include: Sequence[str] | None = None
    exclude: Sequence[str] | None = None

    def resolve(self) -> str:
        name, revision = served_bundle().hub_model(self.model_id, self.revision)
        path = self._download(revision) if name == self.model_id else name
        loaded_models.add(f"{self.model_id}:{os.path.basename(path)}")  # Named after its commit.
        return path

    def _download(self, revision: str | None) -> str:
        path = require("huggingface_hub").snapshot_download(
            self.model_id,
            revision=revision,
            endpoint=self.endpoint,
            cache_dir=variable("HF_CACHE_DIR"),
            allow_patterns=self.include,
            ignore_patterns=self.exclude,
        )
        return os.fspath(path)  # type: ignore[no-any-return]
