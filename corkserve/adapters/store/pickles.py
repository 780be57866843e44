"""Pickles in saved models. They are code, so a store is trusted as a service's source is.

One that was written beside BentoML may name BentoML's modules. It gets corkserve's instead.
"""

from __future__ import annotations

import contextlib
import importlib
import pickle
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import IO, Any

from corkserve import exceptions
from corkserve.adapters.store.tags import Tag

_PACKAGES = ("bentoml", "_bentoml_sdk", "_bentoml_impl")


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import  # How a pickled function gets the modules that it uses.
        if module.partition(".")[0] not in _PACKAGES:
            return super().find_class(module, name)
        if name == "Tag":
            return Tag
        if module == "bentoml.exceptions" and name in exceptions.__all__:
            return getattr(exceptions, name)
        raise _not_here(f"{module}.{name}")


def _import(name: str) -> ModuleType:
    package, dot, rest = name.partition(".")
    if package not in _PACKAGES:
        return importlib.import_module(name)
    try:
        return importlib.import_module(f"corkserve{dot}{rest}")
    except ModuleNotFoundError:
        raise _not_here(name) from None


def _not_here(name: str) -> exceptions.UnsupportedFeature:
    return exceptions.UnsupportedFeature(
        f"This model's pickle needs {name}, which is part of BentoML alone. Save the model again "
        "without that object."
    )


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def read(path: str) -> Any:
    with open(path, "rb") as file:
        return load(file)


def write(value: Any, path: str) -> None:
    import cloudpickle

    with open(path, "wb") as file:
        cloudpickle.dump(value, file)


@contextlib.contextmanager
def by_value(modules: Sequence[ModuleType]) -> Iterator[None]:
    """Within this, what is pickled from `modules` takes its code along."""
    import cloudpickle

    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
