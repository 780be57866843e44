"""Pickles in saved models. They are code, so a store is trusted as a service's source is.

A pickle names each class by the module that defined it when it was saved. That may be a module of
BentoML, or one that an earlier release of corkserve had. Both are mapped to today's classes.
"""

from __future__ import annotations

import contextlib
import importlib
import pickle
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import IO, Any

from corkserve import exceptions
from corkserve.framework.alias import names

# These export their own public names. Those of other subpackages are exported by `corkserve`.
_PUBLIC_SUBPACKAGES = ("corkserve.dispatcher.", "corkserve.tuning.")


class Unpickler(pickle.Unpickler):
    """Finds the classes that a pickle names by BentoML's modules or by our former ones."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import  # How a pickled function gets the modules that it uses.
        if module.startswith("corkserve."):
            return self._find_ours(module, name)
        if module.partition(".")[0] not in names.PACKAGES:
            return super().find_class(module, name)
        with contextlib.suppress(AttributeError):
            if module in names.MODULES:
                return names.look_up(module, name)
        raise _not_here(f"{module}.{name}")

    def _find_ours(self, module: str, name: str) -> Any:
        """A public name whose module has moved is still where users import it from."""
        try:
            return super().find_class(module, name)
        except (ModuleNotFoundError, AttributeError) as error:
            if isinstance(error, ModuleNotFoundError) and not module.startswith(str(error.name)):
                raise  # The module is there, but lacks a library.
        depth = 2 if module.startswith(_PUBLIC_SUBPACKAGES) else 1
        return super().find_class(".".join(module.split(".")[:depth]), name)


def _import(name: str) -> ModuleType:
    package, dot, rest = name.partition(".")
    if package not in names.PACKAGES:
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
    """In this block, classes and functions of `modules` are pickled with their code."""
    import cloudpickle

    with contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
