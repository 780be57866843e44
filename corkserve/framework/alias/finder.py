"""The modules that `import bentoml...` gives.

`bentoml.NAME` is the very object that `corkserve.NAME` is, so whatever corkserve exports is there.
Only what corkserve has under another name is listed, in `names.py`.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from corkserve.framework.alias import names
from corkserve.framework.unsupported import stand_in


class _Finder(Loader):
    """Finds every module of BentoML's packages, so that an installed one is never reached."""

    def find_spec(self, name: str, _path: Any, _target: Any = None, /) -> ModuleSpec | None:
        if name.partition(".")[0] not in names.PACKAGES:
            return None
        return ModuleSpec(name, self, loader_state=_module(name))

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = module.__spec__.loader_state


FINDER = _Finder()


class _LazyModule(ModuleType):
    """A module of BentoML's whose names are looked up in corkserve as they are used."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `_bentoml_sdk.service` must not hide the function of that name.
        if not isinstance(value, _LazyModule):
            super().__setattr__(name, value)


def _module(name: str) -> ModuleType:
    if name in names.MODULES:
        module = _lazy_module(name, lambda attribute: names.look_up(name, attribute))
        vars(module)["__dir__"] = lambda: names.public_names(name)
        return module
    package, _, rest = name.partition(".")
    if package == "bentoml" and not rest.startswith("_"):
        try:
            return importlib.import_module(f"corkserve.{rest}")
        except ModuleNotFoundError as error:
            if not f"corkserve.{rest}.".startswith(f"{error.name}."):  # It lacks a library.
                raise
        if (missing := stand_in(rest)) is not None:
            return _lazy_module(name, lambda attribute: getattr(missing, attribute))
    raise ModuleNotFoundError(
        f"BentoML's module {name} is not supported. The migration guide lists what is.", name=name
    )


def _lazy_module(name: str, look_up: Callable[[str], Any]) -> ModuleType:
    module = _LazyModule(name)
    spec = ModuleSpec(name, FINDER, loader_state=module, is_package=True)
    vars(module).update(__spec__=spec, __path__=[], __getattr__=look_up)
    return module
