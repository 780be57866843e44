"""Model serving with batching that tunes itself."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from corkserve import _windows
from corkserve._version import __version__ as __version__

if TYPE_CHECKING:
    from pydantic import Field as Field

    from corkserve import bentos as bentos
    from corkserve import catboost as catboost
    from corkserve import client as client
    from corkserve import exceptions as exceptions
    from corkserve import gradio as gradio
    from corkserve import huggingface as huggingface
    from corkserve import images as images
    from corkserve import io as io
    from corkserve import keras as keras
    from corkserve import legacy as legacy
    from corkserve import lightgbm as lightgbm
    from corkserve import metrics as metrics
    from corkserve import mlflow as mlflow
    from corkserve import models as models
    from corkserve import monitoring as monitoring
    from corkserve import onnx as onnx
    from corkserve import openai as openai
    from corkserve import picklable_model as picklable_model
    from corkserve import pytorch as pytorch
    from corkserve import sklearn as sklearn
    from corkserve import torchscript as torchscript
    from corkserve import transformers as transformers
    from corkserve import validators as validators
    from corkserve import xgboost as xgboost
    from corkserve.bentos import build as build
    from corkserve.bundles.loading import load as load
    from corkserve.configuration.arguments import use_arguments as use_arguments
    from corkserve.dispatcher import BatchPolicy as BatchPolicy
    from corkserve.dispatcher import CorkDispatcher as CorkDispatcher
    from corkserve.framework.alias.hook import alias_bentoml as alias_bentoml
    from corkserve.framework.clients import AsyncHTTPClient as AsyncHTTPClient
    from corkserve.framework.clients import SyncHTTPClient as SyncHTTPClient
    from corkserve.framework.codecs.descriptor import IODescriptor as IODescriptor
    from corkserve.framework.context import Context as Context
    from corkserve.framework.context import Cookie as Cookie
    from corkserve.framework.context import get_current_service as get_current_service
    from corkserve.framework.context import server_context as server_context
    from corkserve.framework.services.api import api as api
    from corkserve.framework.services.api import task as task
    from corkserve.framework.services.client import AsyncServiceClient as AsyncServiceClient
    from corkserve.framework.services.client import SyncServiceClient as SyncServiceClient
    from corkserve.framework.services.dependencies import depends as depends
    from corkserve.framework.services.hooks import on_deployment as on_deployment
    from corkserve.framework.services.hooks import on_shutdown as on_shutdown
    from corkserve.framework.services.hooks import on_startup as on_startup
    from corkserve.framework.services.markers import Batched as Batched
    from corkserve.framework.services.markers import Lengths as Lengths
    from corkserve.framework.services.mounting import asgi_app as asgi_app
    from corkserve.framework.services.mounting import mount_asgi_app as mount_asgi_app
    from corkserve.framework.services.sequences import sequence_slot as sequence_slot
    from corkserve.framework.services.service import service as service
    from corkserve.framework.services.static_types import ServiceBase as ServiceBase
    from corkserve.framework.startup.from_python import serve as serve
    from corkserve.framework.unsupported import importing as importing
    from corkserve.legacy import Runnable as Runnable
    from corkserve.legacy import Runner as Runner
    from corkserve.legacy import Service as Service
    from corkserve.legacy import runner_service as runner_service
    from corkserve.models import Model as Model
    from corkserve.models import Tag as Tag
    from corkserve.monitoring import monitor as monitor
    from corkserve.runners.rows.containers import BatchContainer as BatchContainer
    from corkserve.runners.rows.containers import register_container as register_container
    from corkserve.runners.rows.endings import END_OF_STREAM as END_OF_STREAM
    from corkserve.runners.worker.downstream import call_options as call_options

# Every public name, by the module that has it. Each is imported on first use, so that a process
# pays only for what it needs.
_EXPORTS = {
    "corkserve": (
        *("bentos", "client", "gradio", "monitoring"),
        *("exceptions", "images", "io", "legacy", "metrics", "models", "openai", "validators"),
        *("huggingface", "onnx", "picklable_model", "pytorch", "sklearn", "torchscript"),
        *("catboost", "keras", "lightgbm", "mlflow", "transformers", "xgboost"),
    ),
    "corkserve.bentos": ("build",),
    "corkserve.bundles.loading": ("load",),
    "corkserve.configuration.arguments": ("use_arguments",),
    "corkserve.dispatcher": ("BatchPolicy", "CorkDispatcher"),
    "corkserve.framework.alias.hook": ("alias_bentoml",),
    "corkserve.framework.clients": ("AsyncHTTPClient", "SyncHTTPClient"),
    "corkserve.framework.codecs.descriptor": ("IODescriptor",),
    "corkserve.framework.context": ("Context", "Cookie", "get_current_service", "server_context"),
    "corkserve.framework.services.api": ("api", "task"),
    "corkserve.framework.services.client": ("AsyncServiceClient", "SyncServiceClient"),
    "corkserve.framework.services.dependencies": ("depends",),
    "corkserve.framework.services.hooks": ("on_deployment", "on_shutdown", "on_startup"),
    "corkserve.framework.services.markers": ("Batched", "Lengths"),
    "corkserve.framework.services.mounting": ("asgi_app", "mount_asgi_app"),
    "corkserve.framework.services.sequences": ("sequence_slot",),
    "corkserve.framework.services.service": ("service",),
    "corkserve.framework.services.static_types": ("ServiceBase",),
    "corkserve.framework.startup.from_python": ("serve",),
    "corkserve.framework.unsupported": ("importing",),
    "corkserve.legacy": ("Runnable", "Runner", "Service", "runner_service"),
    "corkserve.models": ("Model", "Tag"),
    "corkserve.monitoring": ("monitor",),
    "corkserve.runners.rows.containers": ("BatchContainer", "register_container"),
    "corkserve.runners.rows.endings": ("END_OF_STREAM",),
    "corkserve.runners.worker.downstream": ("call_options",),
    "pydantic": ("Field",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            from corkserve.framework.unsupported import stand_in

            if (value := stand_in(name)) is not None:
                return value
            raise AttributeError(f"module 'corkserve' has no attribute {name!r}")
        try:
            if _HOMES[name] == __name__:
                return importlib.import_module(f"{__name__}.{name}")
            value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        except ModuleNotFoundError as error:
            if sys.platform == "win32" and error.name in _windows.MISSING_MODULES:
                raise ImportError(f"corkserve.{name} cannot be used. {_windows.ADVICE}") from None
            raise
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
