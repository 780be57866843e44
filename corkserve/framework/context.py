"""What users' code can know of its request and its worker, and say about its response."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import tempfile
from typing import TYPE_CHECKING, Any, Literal

from corkserve.configuration.bundled import served_bundle
from corkserve.configuration.conventions import conventions
from corkserve.exceptions import StateException
from corkserve.framework.headers import check_headers
from corkserve.framework.scopes import restore_scope
from corkserve.runners.files import TempFolder
from corkserve.runners.rpc.messages import RequestHead, ResponseHead
from corkserve.runners.worker.batch import current_batch
from corkserve.runners.worker.current import current_worker

if TYPE_CHECKING:
    from starlette.background import BackgroundTasks
    from starlette.requests import Request

_NO_REQUEST = RequestHead(
    {"type": "http", "method": "POST", "path": "/", "query_string": b"", "headers": []}, b""
)

# For code that runs outside a server.
_state_of_process: dict[str, Any] = {}
_scratch_of_process = TempFolder()
atexit.register(_scratch_of_process.remove)


class Context:
    """Given to a method's parameter named `ctx` or `context`."""

    def __init__(self) -> None:
        self._batch = current_batch.get()
        worker = current_worker()
        # Lasts as long as the worker, and is shared by all its requests.
        self.state: dict[str, Any] = worker.state if worker else _state_of_process

    @functools.cached_property
    def request(self) -> Request:
        """Starlette's request. It is empty for a batch, or a call that did not come over HTTP."""
        from starlette.requests import Request

        self._refuse_in_batch("request")
        head = (self._batch and self._batch.http_request) or _NO_REQUEST

        async def receive() -> dict[str, Any]:
            return {"type": "http.request", "body": head.body}

        return Request(restore_scope(head.scope), receive)

    @functools.cached_property
    def response(self) -> ResponseContext:
        self._refuse_in_batch("response")
        batch = self._batch
        if batch is None:
            return ResponseContext()

        def make() -> ResponseContext:
            response = ResponseContext()
            batch.add_background(response.run_background)
            return response

        if batch.method.layout is not None:
            return make()  # No caller gets its status or its headers.
        return batch.head_maker(make)  # A method further up may have made it.

    @functools.cached_property
    def temp_dir(self) -> str:
        """A folder that is removed once the reply has been sent."""
        if self._batch is None:
            return tempfile.mkdtemp(dir=_scratch_of_process.folder())
        return str(self._batch.temp_folder.folder())

    def _refuse_in_batch(self, attribute: str) -> None:
        batch = self._batch
        if batch is None or batch.method.layout is None:
            return
        if not conventions().gives_batches_a_request:
            raise StateException(
                f"{batch.label} is batchable and serves many requests at once, so it has "
                f"no ctx.{attribute}. Use it in a method that is not batchable, and call this one "
                "from there.",
                error_code=500,
            )


@dataclasses.dataclass
class Cookie:
    key: str
    value: str = ""
    max_age: int | None = None
    expires: Any = None
    path: str | None = "/"
    domain: str | None = None
    secure: bool = False
    httponly: bool = False
    samesite: Literal["lax", "strict", "none"] | None = "lax"


class ResponseContext:
    """A stream's status and headers are those that were set before its first item."""

    def __init__(self) -> None:
        from starlette.background import BackgroundTasks
        from starlette.datastructures import MutableHeaders

        self.status_code = 200
        self.headers = MutableHeaders()
        self.cookies: list[Cookie] = []
        self.background: BackgroundTasks = BackgroundTasks()

    @property
    def metadata(self) -> Any:
        return self.headers

    def set_cookie(self, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of `Cookie`."""
        self.cookies.append(Cookie(*args, **kwargs))

    async def run_background(self) -> None:
        await self.background()

    def __call__(self) -> ResponseHead:
        from starlette.responses import Response

        if not (isinstance(self.status_code, int) and 200 <= self.status_code <= 599):
            raise ValueError(f"ctx.response.status_code is {self.status_code!r}. Use 200 to 599.")
        jar = Response(status_code=204)  # Has no headers of its own.
        for cookie in self.cookies:
            jar.set_cookie(**vars(cookie))
        own = [(k.lower().encode("latin-1"), v.encode("latin-1")) for k, v in self.headers.items()]
        headers = [*own, *jar.raw_headers]
        check_headers(headers)
        # The default must not replace the status of a response that the method returns.
        return ResponseHead(None if self.status_code == 200 else int(self.status_code), headers)


class ServerContext:
    """Where the running code is. Outside a worker, every attribute is None."""

    @property
    def worker_index(self) -> int | None:
        """From 1."""
        if (worker := current_worker()) is None:
            return None
        # Code picks its GPU by this, and Ray shows each worker only its own.
        has_gpu = worker.deployment.settings.runners[worker.runner.name].resources.gpu
        return 1 if has_gpu and worker.deployment.is_on_ray else worker.index

    @property
    def service_name(self) -> str | None:
        return worker.runner.name if (worker := current_worker()) else None

    @property
    def service_type(self) -> str | None:
        if (worker := current_worker()) is None:
            return None
        is_entry = worker.runner.name == worker.deployment.name
        return "entry_service" if is_entry else worker.runner.kind

    @property
    def bento_name(self) -> str | None:
        worker = current_worker()
        return served_bundle().name or (worker.deployment.name if worker else None)

    @property
    def bento_version(self) -> str | None:
        return served_bundle().version if current_worker() else None


server_context = ServerContext()


def get_current_service() -> Any:
    """The instance that this worker serves."""
    worker = current_worker()
    if worker is None or worker.instance is None:
        raise StateException(
            "There is no service instance here. It exists in a worker once __init__ has returned: "
            "in methods, hooks and mounted apps, but not in middleware.",
            error_code=500,
        )
    return worker.instance
