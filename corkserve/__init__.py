"""Model serving with batching that tunes itself."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from corkserve._version import __version__ as __version__

if TYPE_CHECKING:
    from pydantic import Field as Field

    from corkserve import exceptions as exceptions
    from corkserve import validators as validators
    from corkserve.dispatcher import BatchPolicy as BatchPolicy
    from corkserve.dispatcher import CorkDispatcher as CorkDispatcher
    from corkserve.framework.clients import AsyncHTTPClient as AsyncHTTPClient
    from corkserve.framework.clients import SyncHTTPClient as SyncHTTPClient
    from corkserve.framework.codecs.descriptor import IODescriptor as IODescriptor
    from corkserve.framework.services.api import api as api
    from corkserve.framework.services.dependencies import depends as depends
    from corkserve.framework.services.hooks import on_deployment as on_deployment
    from corkserve.framework.services.hooks import on_shutdown as on_shutdown
    from corkserve.framework.services.hooks import on_startup as on_startup
    from corkserve.framework.services.markers import Batched as Batched
    from corkserve.framework.services.markers import Lengths as Lengths
    from corkserve.framework.services.service import service as service
    from corkserve.runners.rows.batcher import END_OF_STREAM as END_OF_STREAM
    from corkserve.runners.rows.containers import BatchContainer as BatchContainer
    from corkserve.runners.rows.containers import register_container as register_container
    from corkserve.runners.worker.downstream import call_options as call_options

# Every public name, by the module that has it. Each is imported on first use, so that a process
# pays only for what it needs.
_EXPORTS = {
    "corkserve": ("exceptions", "validators"),
    "corkserve.dispatcher": ("BatchPolicy", "CorkDispatcher"),
    "corkserve.framework.clients": ("AsyncHTTPClient", "SyncHTTPClient"),
    "corkserve.framework.codecs.descriptor": ("IODescriptor",),
    "corkserve.framework.services.api": ("api",),
    "corkserve.framework.services.dependencies": ("depends",),
    "corkserve.framework.services.hooks": ("on_deployment", "on_shutdown", "on_startup"),
    "corkserve.framework.services.markers": ("Batched", "Lengths"),
    "corkserve.framework.services.service": ("service",),
    "corkserve.runners.rows.batcher": ("END_OF_STREAM",),
    "corkserve.runners.rows.containers": ("BatchContainer", "register_container"),
    "corkserve.runners.worker.downstream": ("call_options",),
    "pydantic": ("Field",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'corkserve' has no attribute {name!r}")
        if _HOMES[name] == __name__:
            return importlib.import_module(f"{__name__}.{name}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
