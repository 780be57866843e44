"""Where corkserve has the names of BentoML's modules, if not in its own module of that name."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

PACKAGES = ("bentoml", "_bentoml_sdk", "_bentoml_impl")
VERSION = "1.4.40"  # The release whose behaviour is matched, for code that asks.

# Private modules that projects import from, or that their pickles name, by the public one.
_MODULES_BY_HOME = {
    "corkserve": """
        bentoml bentoml._internal bentoml._internal.context bentoml._internal.runner
        bentoml._internal.runner.runnable bentoml._internal.runner.runner bentoml._internal.tag
        _bentoml_impl _bentoml_impl.client _bentoml_impl.client.http _bentoml_sdk
        _bentoml_impl.client.task _bentoml_impl.tasks _bentoml_impl.tasks.result
        _bentoml_sdk.decorators _bentoml_sdk.io_models _bentoml_sdk.service
        _bentoml_sdk.service.config _bentoml_sdk.service.dependency _bentoml_sdk.service.factory""",
    "corkserve.exceptions": "bentoml.exceptions",
    "corkserve.gradio": "_bentoml_sdk.gradio",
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
    "corkserve.monitoring": "bentoml._internal.monitoring bentoml._internal.monitoring.base",
    "corkserve.validators": "_bentoml_sdk.validators",
}
MODULES = {name: home for home, names in _MODULES_BY_HOME.items() for name in names.split()}

_TYPED_DICTS = """
    AccessLoggingSchema HTTPCorsSchema HTTPSchema LoggingSchema MetricSchema MonitoringSchema
    ResourceSchema SSLSchema ServiceConfig TracingSchema TrafficSchema"""
# For each of those public modules, the names that it lacks, or that mean something else in it.
_OWN_NAMES = {
    "corkserve": {
        **{
            name: f"corkserve.bentos:{name}"
            for name in ("delete", "export_bento", "get", "import_bento", "list")
        },
        "AsyncTask": "corkserve.framework.clients.tasks:AsyncTask",
        "Bento": "corkserve.bentos:Bundle",
        "Dependency": "corkserve.framework.services.dependencies:Dependency",
        **dict.fromkeys(_TYPED_DICTS.split(), "builtins:dict"),
        "ResultStatus": "corkserve.framework.clients.tasks:TaskStatus",
        "ServiceContext": "corkserve:Context",
        "Task": "corkserve.framework.clients.tasks:Task",
        "__version__": f"{__name__}:VERSION",
    },
    "corkserve.exceptions": {
        **dict.fromkeys(
            ("APIDeprecated", "CLIException", "CloudRESTApiClientError"),
            "corkserve.exceptions:CorkserveException",
        ),
        **dict.fromkeys(
            ("ServerStateException", "UnservableException"), "corkserve.exceptions:StateException"
        ),
    },
    "corkserve.models": {"ModelSignatureDict": "builtins:dict"},
}


def public_names(module: str) -> list[str]:
    home = MODULES[module]
    return [*importlib.import_module(home).__all__, *_OWN_NAMES.get(home, ())]


def look_up(module: str, name: str) -> Any:
    home = MODULES[module]
    if place := _OWN_NAMES.get(home, {}).get(name):
        owner, _, attribute = place.partition(":")
        return getattr(importlib.import_module(owner), attribute)
    is_public = name == "__all__" or not name.startswith("_")
    value = getattr(importlib.import_module(home), name, None) if is_public else None
    if f"{module}.{name}" in MODULES and isinstance(value, ModuleType | None):
        return importlib.import_module(f"{module}.{name}")
    if value is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return value
