"""One inference request, from its body to its reply, whichever transport it came on.

Nothing here awaits. A request is a plain object, and callbacks move it on: the transport calls
`start`, and the connection to the worker calls `on_result`, `on_chunk` or `on_error`.
"""

from __future__ import annotations

import asyncio
import functools
import math
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol

from corkserve.exceptions import CorkserveException, InvalidArgument, Overloaded
from corkserve.framework.codecs import media
from corkserve.framework.codecs.base import Body, Codec, Headers, Response, ResultEncoder
from corkserve.framework.codecs.encoder import holds_image
from corkserve.framework.codecs.errors import response_in_v2
from corkserve.framework.server.access_log import AccessLog
from corkserve.framework.server.decode_queue import DecodeQueue
from corkserve.framework.server.replies import client_request_id, log_fields, sendable, with_head
from corkserve.framework.server.telemetry import RequestTrace, Sampler
from corkserve.framework.server.tracker import RequestTracker
from corkserve.observability.logs import log
from corkserve.observability.metrics import CLIENT_LEFT, RequestMetrics
from corkserve.observability.outcomes import outcome_of
from corkserve.observability.tenants import TenantRequests
from corkserve.runners.client.request import ClientRequest, Starter, timed_out
from corkserve.runners.rpc.failures import error_type
from corkserve.runners.rpc.messages import RequestHead, ResponseHead

_OPTION_HEADERS = frozenset((b"x-request-id", b"x-priority", b"x-deadline-ms"))
# A 200 with one of these types and no further headers has no user's text in its head.
_BUILT_IN_TYPES = frozenset((media.JSON, media.TEXT, media.NPY, media.MSGPACK, media.BINARY))


class Responder(Protocol):
    """What a transport provides to send one request's reply."""

    @property
    def address(self) -> str:
        """The client's, for the access log."""

    def respond(self, response: Response, request: InferenceRequest) -> None:
        """Send a whole reply."""

    def open_stream(self, request: InferenceRequest) -> ReplyStream:
        """Get ready for a reply that the worker sends in chunks."""


class ReplyStream(Protocol):
    """What a transport provides to send a reply in chunks.

    It calls the request's `begin_stream` before the first chunk, and its `close` at the end.
    `on_chunk` and `on_end` raise if the reply cannot be sent.
    """

    has_begun: bool

    def on_chunk(self, item: Any, head: ResponseHead | None) -> None: ...

    def on_end(self, head: ResponseHead | None) -> None: ...

    def break_off(self, error: Response) -> None:
        """End a stream that has begun, so that the client can tell that it is incomplete."""


@dataclass
class Endpoint:
    """Everything that the requests to one route need."""

    name: str  # "Runner.method"
    path: str
    codec: Codec
    is_stream: bool
    wants_request: bool  # The method takes a context, which shows it the raw request.
    method: Starter
    tracker: RequestTracker
    decode_queue: DecodeQueue
    metrics: RequestMetrics | None
    label: str  # Its `endpoint` in the metrics.
    tenant_requests: TenantRequests
    sampler: Sampler
    access_log: AccessLog | None
    image_threads: Executor
    successor: Endpoint | None = None  # What has its path now, if its model was loaded again.

    def __post_init__(self) -> None:
        self.reads_requests = self.codec.reads_requests
        self.has_plain_arguments, self.has_plain_result = self.codec.plainness
        # Most requests have none of these, and one test finds that out.
        self.special_headers = self.sampler.trace_headers | _OPTION_HEADERS
        # Under overload one error refuses many requests.
        self.encode_refusal = functools.lru_cache(16)(self.codec.encode_error)


class InferenceRequest(ClientRequest):
    """Admits and decodes a request, sends it to a worker, and encodes and records its reply."""

    __slots__ = (
        *("_charged_bytes", "_refusal", "_responder"),
        *("endpoint", "headers", "is_over", "request_id"),
    )
    _trace: RequestTrace | None = None
    encoder: ResultEncoder | None = None  # Set if the body says how to encode the result.
    _stream: ReplyStream | None = None

    def __init__(
        self,
        endpoint: Endpoint,
        responder: Responder,
        headers: Headers,
        charged_bytes: int = 0,
        head: RequestHead | None = None,
    ) -> None:
        """`charged_bytes` count against the limit on queued bytes until the request is over."""
        while endpoint.successor is not None:  # That happened while the body was arriving.
            endpoint = endpoint.successor
        tracker = endpoint.tracker
        # These are the base class's three fields. Calling its `__init__` costs 1% of a request.
        self.arrived_s = now_s = time.monotonic()
        self.deadline_s = now_s + tracker.timeout_s
        self.priority = 0
        self.endpoint = endpoint
        self.headers = headers
        self.wants_plain = endpoint.has_plain_result
        self.is_over = False
        self.request_id = next(tracker.request_ids)
        self._responder = responder
        self._charged_bytes = charged_bytes
        self._refusal = tracker.begin(self, charged_bytes)
        if endpoint.metrics is not None:
            endpoint.metrics.in_progress[0] += 1
        if head is not None:
            self.head = head
        if endpoint.is_stream and not endpoint.reads_requests:
            self._stream = responder.open_stream(self)

    def start(self, body: Body, has_waited: bool = False) -> None:
        """The decode queue calls this again, with `has_waited`, for a request that it held."""
        endpoint, headers = self.endpoint, self.headers
        try:
            if has_waited:
                self.on_cancel = None
            else:
                is_special = not endpoint.special_headers.isdisjoint(headers)
                sampler, queue = endpoint.sampler, endpoint.decode_queue
                is_sampled = next(sampler.decisions)
                has_trace_header = is_special and not sampler.trace_headers.isdisjoint(headers)
                if is_sampled or has_trace_header or sampler.sends_trace_id:
                    self._trace = sampler.start_trace(headers, self.arrived_s, is_sampled)
                    self.follow = self._trace.context
                if is_special and b"x-request-id" in headers:
                    self.client_request_id = client_request_id(headers)
                if self._refusal is not None:
                    self.on_error(self._refusal)
                    return
                if is_special:
                    self._read_priority_and_deadline()
                if self.arrived_s > queue.open_until_s and queue.holds(self, body):
                    self.on_cancel = queue.remove
                    return
            if not endpoint.reads_requests:
                arguments = endpoint.codec.decode(body, headers)
            else:
                arguments, self.encoder = endpoint.codec.decode_request(body, headers, self)
                if endpoint.is_stream:  # The body has said which kind of stream.
                    self._stream = self._responder.open_stream(self)
            endpoint.method.start(self, arguments, endpoint.has_plain_arguments)
        except Exception as error:
            self._fail(error)

    def on_result(self, value: Any, head: ResponseHead | None) -> None:
        try:
            if self._stream is not None:
                self._stream.on_end(head)
            elif not self.wants_plain and "PIL.Image" in sys.modules and holds_image(value):
                self._encode_in_thread(value, head)
            else:
                response = (self.encoder or self.endpoint.codec).encode(value, self.headers)
                status, content_type, body, headers = response
                is_usual = status == 200 and content_type in _BUILT_IN_TYPES and not headers
                if not is_usual or head is not None or (self._trace and self._trace.adds_headers):
                    self.respond(response, head)
                elif not self.is_over:  # The head needs no checks and no additions.
                    self.close(status, content_type, len(body))
                    self._responder.respond(response, self)
        except Exception as error:
            self._fail(error, self.on_unsendable)

    def on_chunk(self, item: Any, head: ResponseHead | None) -> None:
        try:
            if self._stream is None:  # The method has returned a response that the worker runs.
                if self.encoder is not None:
                    raise response_in_v2()
                self._stream = self._responder.open_stream(self)
            self._stream.on_chunk(item, head)
        except Exception as error:
            self.cancel()
            self._fail(error)

    def on_error(self, error: BaseException) -> None:
        response, metrics = self.endpoint.codec.encode_error(error), self.endpoint.metrics
        is_refusal = response[0] == 429 or isinstance(error, Overloaded)
        if not (is_refusal or self.is_over or metrics is None):
            metrics.count_error(response[0], error_type(error))
        if self._stream is None or not self._stream.has_begun:
            self.respond(response)
        elif not self.is_over:
            self._stream.break_off(response)

    def refuse(self, error: Overloaded) -> None:
        """Answer a request that has not been decoded, at the least cost."""
        response = self.endpoint.encode_refusal(error)
        if self._trace is not None:
            self.respond(response)
        elif not self.is_over:
            self.close(response[0], response[1], len(response[2]))
            self._responder.respond(response, self)

    def on_client_left(self) -> None:
        if not self.is_over:
            self.hang_up()
            self.close(CLIENT_LEFT, b"", 0)

    def time_out(self) -> None:
        self.cancel()
        self.on_error(timed_out(self.endpoint.name, self.endpoint.tracker.timeout_s))

    def respond(self, response: Response, head: ResponseHead | None = None) -> None:
        """Send a whole reply, unless the request has had one."""
        if not self.is_over:
            response = self._complete_head(response, head)
            self.close(response[0], response[1], len(response[2]))
            self._responder.respond(response, self)

    def begin_stream(self, response: Response, head: ResponseHead | None) -> Response:
        """Returns the head to send. The timeout no longer applies once a reply has begun."""
        response = self._complete_head(response, head)
        self.endpoint.tracker.cancel_timeout(self)
        return response

    def close(self, status: int, content_type: bytes, body_bytes: int) -> None:
        """Free what the request holds, and record it in the metrics, the trace and the log."""
        self.is_over = True
        endpoint = self.endpoint
        endpoint.tracker.end(self, self._charged_bytes)
        duration_s = time.monotonic() - self.arrived_s
        if (metrics := endpoint.metrics) is not None:
            if status == 200 and endpoint.tracker.in_flight:  # Others may end in this turn.
                if not metrics.uncounted_s:
                    asyncio.get_running_loop().call_soon(metrics.count_successes)
                metrics.uncounted_s.append(duration_s)
            else:
                metrics.finish(status, duration_s)
            if tenant := self.tenant:
                endpoint.tenant_requests.count(tenant, self.tenant_has_key, endpoint.label, status)
        if self._trace is not None:
            self._trace.end(status)
        if endpoint.access_log is not None:
            endpoint.access_log.add(
                (self._responder.address, "POST", endpoint.path, self.headers),
                (status, content_type, body_bytes),
                duration_s,
                self.request_id,
                self.tenant,
                None if self._trace is None else self._trace.ids,
            )

    def _fail(self, error: Exception, answer: Callable[[Exception], None] | None = None) -> None:
        """Answer with an error of this process, which no worker has logged."""
        status = error.error_code if isinstance(error, CorkserveException) else 500
        if status == 503 or outcome_of(status, error_type(error)) == "failed":
            fields = log_fields(self.request_id, self.client_request_id)
            log.error("A request to %s failed.", self.endpoint.path, exc_info=error, extra=fields)
        (answer or self.on_error)(error)

    def _complete_head(self, response: Response, head: ResponseHead | None) -> Response:
        """Add what the method and the trace have set. Raises if the head cannot be sent."""
        response = sendable(response if head is None else with_head(response, head))
        return response if self._trace is None else self._trace.annotate(response)

    def _encode_in_thread(self, value: Any, head: ResponseHead | None) -> None:
        """A photograph takes a second to become a PNG, and Pillow releases the GIL meanwhile."""

        def respond(encoding: asyncio.Future[Response]) -> None:
            self.on_cancel = None
            try:
                if not encoding.cancelled():
                    self.respond(encoding.result(), head)
            except Exception as error:
                self._fail(error)

        encode = (self.encoder or self.endpoint.codec).encode
        loop, threads = asyncio.get_running_loop(), self.endpoint.image_threads
        encoding = loop.run_in_executor(threads, encode, value, self.headers)
        encoding.add_done_callback(respond)
        self.on_cancel = lambda _: encoding.cancel()

    def _read_priority_and_deadline(self) -> None:
        if (text := self.headers.get(b"x-priority")) is not None:
            text = text.strip()
            self.priority = int(text) if text.isdigit() and len(text) < 10 else 0
            if not self.priority:
                raise InvalidArgument("X-Priority must be a whole number from 1, the most urgent.")
        if (text := self.headers.get(b"x-deadline-ms")) is not None:
            try:
                budget_ms = float(text)
            except ValueError:
                budget_ms = math.nan
            if not budget_ms >= 0:
                raise InvalidArgument("X-Deadline-Ms must be a number of milliseconds from now.")
            self.deadline_s = min(self.deadline_s, self.arrived_s + budget_ms / 1000)
