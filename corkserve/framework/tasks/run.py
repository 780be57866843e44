"""One run of a task: an inference request with no deadline, whose response goes to the store."""

from __future__ import annotations

from collections.abc import Callable

from starlette.types import Scope

from corkserve.dispatcher.types import TASK_PRIORITY
from corkserve.exceptions import CorkserveException, InternalServerError, Overloaded, WorkerLost
from corkserve.framework.codecs.base import Body, Response
from corkserve.framework.codecs.errors import error_response
from corkserve.framework.scopes import plain_scope
from corkserve.framework.server.http.streams import open_stream
from corkserve.framework.server.inference import Endpoint, InferenceRequest, ReplyStream
from corkserve.framework.tasks.database import LARGEST_BODY_BYTES
from corkserve.framework.tasks.records import Message
from corkserve.framework.tasks.store import COMPLETED, FAILED, PENDING, Claimed, Outcome
from corkserve.observability.logs import log

MOST_CRASHES = 3  # The first may be a neighbour's doing, and the second bad luck.
_LONGEST_DELAY_S = 60


class _TaskRequest(InferenceRequest):
    """Keeps its error, which says whether the task has failed or is only to wait."""

    error: BaseException | None = None

    def on_error(self, error: BaseException) -> None:
        self.error = error
        super().on_error(error)

    def refuse(self, error: Overloaded) -> None:
        self.on_error(error)


class TaskRun:
    """The transport of one task's request. It calls `on_end` once, unless it is cancelled."""

    address = "-"

    def __init__(
        self, endpoint: Endpoint, task: Claimed, on_end: Callable[[Outcome], None]
    ) -> None:
        self.has_started = False
        self._endpoint = endpoint
        self._task = task
        self._on_end = on_end
        self._request: _TaskRequest | None = None
        self._head: Response | None = None  # Of a response that comes in pieces.
        self._body = bytearray()

    def start(self) -> None:
        self.has_started = True
        endpoint, (task_id, crashes, message) = self._endpoint, self._task
        if crashes >= MOST_CRASHES:
            self._fail(
                WorkerLost(
                    f"This task of {endpoint.name} was started {crashes} times, and each time its "
                    "worker or its server died. It may crash the model, use too much memory, or "
                    "take longer than batch_timeout_s."
                )
            )
            return
        stored = message.request()
        head = stored.head(task_id, message.body) if endpoint.wants_request else None
        request = _TaskRequest(endpoint, self, stored.headers, len(message.body), head)
        request.set_urgency(TASK_PRIORITY, 0, False)
        request.set_tenant(*stored.tenant)
        request.is_suspect = crashes > 0
        self._request = request
        request.start(message.body)

    def cancel(self) -> None:
        """As when a caller leaves, except that the worker learns nothing of callers' patience."""
        if (request := self._request) is not None and not request.is_over:
            request.cancel()
            request.on_client_left()
        self._request = None

    def respond(self, response: Response, request: InferenceRequest) -> None:
        error = self._request.error if self._request else None
        if not self._run_again_after(error):
            self._end_with(response)

    def open_stream(self, request: InferenceRequest) -> ReplyStream:
        return open_stream(request, self)

    def write_head(self, response: Response, request: InferenceRequest) -> None:
        status, content_type, _, headers = response
        self._head = status, content_type, b"", [h for h in headers if h[0] != b"content-length"]

    def write_body(self, body: Body, is_last: bool, is_chunk: bool) -> None:
        assert self._head is not None and self._request is not None
        self._body += body
        if is_chunk:
            self._request.grant(1)
        is_too_large = len(self._body) > LARGEST_BODY_BYTES
        if is_too_large:
            self.cancel()
        if is_last or is_too_large:
            self._end_with((self._head[0], self._head[1], self._body, self._head[3]))

    def plain_scope(self) -> Scope:
        return plain_scope(self._task.request.request().head(self._task.id, b"").scope)

    def break_off(self) -> None:
        error = self._request.error if self._request else None
        if not self._run_again_after(error):
            self._end_with(error_response(error or InternalServerError()))

    def _run_again_after(self, error: BaseException | None) -> bool:
        task_id = self._task.id
        if isinstance(error, WorkerLost) or getattr(error, "reason", "") == "worker_lost":
            self._end(Outcome(task_id, PENDING, crashes=1))
        elif isinstance(error, Overloaded):
            delay_s = min(_LONGEST_DELAY_S, max(1.0, error.retry_after_s))
            self._end(Outcome(task_id, PENDING, delay_s=delay_s))
        else:
            return False
        return True

    def _end_with(self, response: Response) -> None:
        if len(response[2]) > LARGEST_BODY_BYTES:
            text = f"The result is larger than a task can keep, {LARGEST_BODY_BYTES} bytes."
            self._fail(CorkserveException(text, error_code=413))
        else:
            status = COMPLETED if response[0] < 400 else FAILED
            self._end(Outcome(self._task.id, status, Message.of_response(response)))

    def _fail(self, error: CorkserveException) -> None:
        log.error("A task of %s failed: %s", self._endpoint.name, error)
        self._end_with(error_response(error))

    def _end(self, outcome: Outcome) -> None:
        self._request = None  # It points back here, and a cycle would keep both bodies.
        self._on_end(outcome)
