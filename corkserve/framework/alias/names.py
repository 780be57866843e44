"""Where corkserve has the names of BentoML's modules, if not in its own module of that name."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

PACKAGES = ("bentoml", "_bentoml_sdk", "_bentoml_impl")
VERSION = "1.4.40"  # The release whose behaviour is matched, for code that asks.

# Private modules that projects import from, or that their pickles name, by the public one.
_MODULES_BY_HOME = {
    "corkserve": """
        bentoml bentoml._internal bentoml._internal.context bentoml._internal.runner
        bentoml._internal.runner.runnable bentoml._internal.runner.runner bentoml._internal.tag
        _bentoml_impl _bentoml_impl.client _bentoml_impl.client.http _bentoml_sdk
        _bentoml_sdk.decorators _bentoml_sdk.io_models _bentoml_sdk.service
        _bentoml_sdk.service.config _bentoml_sdk.service.dependency _bentoml_sdk.service.factory""",
    "corkserve.images": "_bentoml_sdk.images",
    "corkserve.io": """
        bentoml._internal.io_descriptors bentoml._internal.io_descriptors.base
        bentoml._internal.io_descriptors.file bentoml._internal.io_descriptors.image
        bentoml._internal.io_descriptors.json bentoml._internal.io_descriptors.multipart
        bentoml._internal.io_descriptors.numpy bentoml._internal.io_descriptors.pandas
        bentoml._internal.io_descriptors.text""",
    "corkserve.models": """
        bentoml.types bentoml._internal.models bentoml._internal.models.model _bentoml_sdk.models
        _bentoml_sdk.models.base _bentoml_sdk.models.huggingface""",
    "corkserve.validators": "_bentoml_sdk.validators",
}
MODULES = {name: home for home, names in _MODULES_BY_HOME.items() for name in names.split()}

# For each of those public modules, the names that it lacks, or that mean something else in it.
_OWN_NAMES = {
    "corkserve": {
        "Dependency": "corkserve.framework.services.dependencies:Dependency",
        "ServiceConfig": "builtins:dict",
        "ServiceContext": "corkserve:Context",
        "__version__": f"{__name__}:VERSION",
    },
    "corkserve.models": {"ModelSignatureDict": "builtins:dict"},
}


def look_up(module: str, name: str) -> Any:
    home = MODULES[module]
    if place := _OWN_NAMES.get(home, {}).get(name):
        return pkgutil.resolve_name(place)
    if name == "__all__" or not name.startswith("_"):
        try:
            return getattr(importlib.import_module(home), name)
        except AttributeError:
            pass
    if f"{module}.{name}" in MODULES:
        return importlib.import_module(f"{module}.{name}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
