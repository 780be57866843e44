"""The runner API of BentoML 1.0 and 1.1."""

from corkserve.adapters.legacy.runnable import Runnable
from corkserve.adapters.legacy.runner import Runner
from corkserve.adapters.legacy.runner_service import runner_service
from corkserve.adapters.legacy.service import Service
from corkserve.framework.unsupported import stand_in as _stand_in

__all__ = ["Runnable", "Runner", "Service", "runner_service"]

GrpcServer, HTTPServer = _stand_in("GrpcServer"), _stand_in("HTTPServer")
Resource, Strategy = _stand_in("Resource"), _stand_in("Strategy")
