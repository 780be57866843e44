"""The clients of BentoML 1.0 and 1.1, for a server of `@svc.api` functions."""

from corkserve.adapters.legacy.clients import AsyncHTTPClient, SyncHTTPClient
from corkserve.framework.unsupported import Unsupported as _Unsupported

__all__ = ["AsyncClient", "AsyncHTTPClient", "Client", "HTTPClient", "SyncClient", "SyncHTTPClient"]

Client = HTTPClient = SyncClient = SyncHTTPClient
AsyncClient = AsyncHTTPClient
AsyncGrpcClient, GrpcClient, SyncGrpcClient = (
    _Unsupported(name, "use HTTPClient, or a client of the Open Inference Protocol")
    for name in ("AsyncGrpcClient", "GrpcClient", "SyncGrpcClient")
)
