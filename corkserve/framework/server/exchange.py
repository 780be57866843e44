"""One inference request, from its body to its reply. Both HTTP front ends end up here.

Nothing on this path awaits: a request is a plain object, and is moved on by callbacks.
"""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections.abc import Callable
from typing import Any, Protocol

from corkserve.configuration.settings import ServerSettings
from corkserve.exceptions import CorkserveException, InvalidArgument
from corkserve.framework.codecs.base import Body, Codec, Headers, Response, ResultEncoder
from corkserve.framework.server.access_log import AccessLog
from corkserve.framework.server.backlog import Backlog
from corkserve.framework.server.telemetry import Sampler, Telemetry, Watch
from corkserve.observability.logs import log
from corkserve.observability.meters import CLIENT_LEFT, RequestMeter
from corkserve.runners.link.messages import ResponseHead
from corkserve.runners.pool.call import Call, timed_out
from corkserve.runners.pool.method import MethodClient

# One test finds out that a request has none of these, as most have not.
_URGENCY_HEADERS = frozenset((b"x-priority", b"x-deadline-ms"))
_WATCH_HEADERS = frozenset((b"traceparent", b"x-server-timing"))
_SPECIAL_HEADERS = _URGENCY_HEADERS | _WATCH_HEADERS


class Client(Protocol):
    """The connection that a request came on."""

    address: str

    def respond(self, response: Response, request_id: int) -> None: ...


class Traffic:
    """What all of one API server's requests share: their ids, their timeout and their limit."""

    def __init__(
        self, settings: ServerSettings, access_log: AccessLog | None, telemetry: Telemetry
    ) -> None:
        self.telemetry = telemetry
        self.timeout_s = settings.traffic.timeout_s
        limit = settings.traffic.max_concurrency
        self.max_in_flight = math.inf if limit is None else math.ceil(limit / settings.workers)
        self.in_flight = 0
        self.last_id = random.SystemRandom().getrandbits(63)
        self.access_log = access_log
        # Requests whose reply has not begun. All have one timeout, so the oldest ends first, and
        # one timer serves for all.
        self.unanswered: dict[Exchange, None] = {}
        self.timer: asyncio.TimerHandle | None = None

    def set_timer(self, delay_s: float) -> None:
        self.timer = asyncio.get_running_loop().call_later(max(delay_s, 0.001), self._expire)

    def _expire(self) -> None:
        self.timer, now_s = None, time.monotonic()
        for exchange in list(self.unanswered):
            left_s = exchange.arrived_s + self.timeout_s - now_s
            if left_s > 0:
                self.set_timer(left_s)
                return
            exchange.cancel()
            exchange.on_error(timed_out(exchange.endpoint.name, self.timeout_s))


class Endpoint:
    """One route's part of the path."""

    def __init__(
        self,
        name: str,
        path: str,
        codec: Codec,
        method: MethodClient,
        traffic: Traffic,
        meter: RequestMeter | None,
        target_s: Callable[[], float],
    ) -> None:
        self.name = name
        self.path = path
        self.codec = codec
        self.reads_calls = codec.reads_calls
        self.has_plain_arguments, self.has_plain_result = codec.plainness
        self.method = method
        self.traffic = traffic
        self.meter = meter
        self.backlog = Backlog(name, target_s)
        self.sampler = Sampler(traffic.telemetry, path)
        access_log = traffic.access_log
        self.access_log = access_log if access_log and access_log.covers(path) else None


class Exchange(Call):
    __slots__ = ("client", "endpoint", "headers", "is_over", "request_id")
    watch: Watch | None = None
    encoder: ResultEncoder | None = None  # This request's own, if it has one.

    def __init__(self, endpoint: Endpoint, client: Client, headers: Headers) -> None:
        traffic, now_s = endpoint.traffic, time.monotonic()
        super().__init__(now_s, now_s + traffic.timeout_s)
        self.endpoint = endpoint
        self.client = client
        self.headers = headers
        self.wants_plain = endpoint.has_plain_result
        self.is_over = False
        self.request_id = traffic.last_id = traffic.last_id + 1
        traffic.in_flight += 1
        traffic.unanswered[self] = None
        if traffic.timer is None:
            traffic.set_timer(traffic.timeout_s)
        if endpoint.meter is not None:
            endpoint.meter.in_progress[0] += 1

    def start(self, body: Body, has_waited: bool = False) -> None:
        """The backlog calls this again, with `has_waited`, for a request that it took."""
        endpoint, headers = self.endpoint, self.headers
        try:
            if not has_waited:
                is_special = not _SPECIAL_HEADERS.isdisjoint(headers)
                sampler, backlog = endpoint.sampler, endpoint.backlog
                sampler.due_in -= 1
                if sampler.due_in <= 0 or (is_special and not _WATCH_HEADERS.isdisjoint(headers)):
                    self.watch = sampler.watch(headers, self.arrived_s)
                    self.follow = self.watch.follow
                if endpoint.traffic.in_flight > endpoint.traffic.max_in_flight:
                    raise too_many_in_flight()
                if is_special:
                    self._read_urgency()
                if self.arrived_s > backlog.open_until_s and backlog.takes(self, body):
                    return
            if not endpoint.reads_calls:
                arguments = endpoint.codec.decode(body, headers)
            else:
                arguments, self.encoder = endpoint.codec.read_call(body, headers, self)
            endpoint.method.start(self, arguments, endpoint.has_plain_arguments)
        except Exception as error:
            self.fail_here(error)

    def on_result(self, value: Any, head: ResponseHead | None) -> None:
        try:
            response = (self.encoder or self.endpoint.codec).encode(value, self.headers)
        except Exception as error:
            self.fail_here(error)
        else:
            self._respond(response if head is None else with_head(response, head))

    def on_error(self, error: BaseException) -> None:
        self._respond(self.endpoint.codec.encode_error(error))

    def fail_here(self, error: Exception) -> None:
        """Answer with an error of this process, which no worker has logged."""
        if not isinstance(error, CorkserveException) or error.error_code >= 500:
            log.error("A request to %s failed.", self.endpoint.path, exc_info=error)
        self.on_error(error)

    def leave(self) -> None:
        """The client has gone."""
        if not self.is_over:
            self.cancel()
            self.close(CLIENT_LEFT, b"", 0)

    def close(self, status: int, content_type: bytes, body_bytes: int) -> None:
        self.is_over = True
        endpoint = self.endpoint
        endpoint.traffic.in_flight -= 1
        endpoint.traffic.unanswered.pop(self, None)
        duration_s = time.monotonic() - self.arrived_s
        if endpoint.meter is not None:
            endpoint.meter.finish(status, duration_s)
        if self.watch is not None:
            self.watch.end(status)
        if endpoint.access_log is not None:
            endpoint.access_log.add(
                (self.client.address, "POST", endpoint.path, self.headers),
                (status, content_type, body_bytes),
                duration_s,
                self.request_id,
                None if self.watch is None else self.watch.ids,
            )

    def _respond(self, response: Response) -> None:
        if not self.is_over:
            if self.watch is not None:
                response = self.watch.annotate(response)
            self.close(response[0], response[1], len(response[2]))
            self.client.respond(response, self.request_id)

    def _read_urgency(self) -> None:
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


def too_many_in_flight() -> CorkserveException:
    text = "The server is at its traffic.max_concurrency. Try again, or raise it."
    return CorkserveException(text, error_code=429)


def with_head(response: Response, head: ResponseHead) -> Response:
    """`response`, with what the method set through its context."""
    status, content_type, body, headers = response
    own = {name for name, _ in head.headers}
    content_type = dict(head.headers).get(b"content-type", content_type)
    framing = (b"content-type", b"content-length", b"transfer-encoding")
    headers = [pair for pair in headers if pair[0] not in own]
    headers += [pair for pair in head.headers if pair[0] not in framing]
    return head.status or status, content_type, body, headers
