"""The runner API of BentoML 1.0 and 1.1."""

from corkserve.adapters.legacy.runnable import Runnable
from corkserve.adapters.legacy.runner import Runner
from corkserve.adapters.legacy.runner_service import runner_service
from corkserve.adapters.legacy.service import Service
from corkserve.framework.unsupported import Unsupported as _Unsupported

__all__ = ["Runnable", "Runner", "Service", "runner_service"]

GrpcServer, HTTPServer = (
    _Unsupported(name, "use corkserve.serve()") for name in ("GrpcServer", "HTTPServer")
)
Resource, Strategy = (
    _Unsupported(name, "place workers with the `resources` and `workers_per_resource` settings")
    for name in ("Resource", "Strategy")
)
