"""An API server's limits on the requests in flight: their number, their bytes and their time.

A declared length can get a request refused, but only bytes that have arrived are charged.
Otherwise a few clients that declare large bodies and send nothing would keep all others out.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import random
import time
from contextvars import Context
from typing import Any, Protocol

from corkserve.configuration.settings import ServerSettings
from corkserve.exceptions import CorkserveException, InvalidArgument, Overloaded


class TimedRequest(Protocol):
    """A request that fails if its reply has not begun within `traffic.timeout`."""

    arrived_s: float

    def time_out(self) -> None: ...


class RequestTracker:
    """Counts the requests in flight and the bytes of their bodies, and times the requests out.

    One class has all three limits, so that a request makes one call to begin and one to end.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.request_ids = itertools.count(random.SystemRandom().getrandbits(63) + 1)
        self.timeout_s = settings.traffic.timeout_s
        self.in_flight = 0
        self.max_request_bytes = settings.max_request_bytes
        self.free_bytes = self._max_queued_bytes = settings.limits.queued_bytes
        limit = settings.traffic.max_concurrency
        self._max_in_flight = math.inf if limit is None else math.ceil(limit / settings.workers)
        # The requests, oldest first, and whether each can still time out. All have the same
        # timeout, so one timer for the oldest is enough.
        self._open: dict[TimedRequest, bool] = {}
        self._timer: asyncio.TimerHandle | None = None

    def begin(
        self, request: TimedRequest | None = None, body_bytes: int = 0
    ) -> CorkserveException | None:
        """Count a request until `end`. Returns the error for it if too many are in flight."""
        self.in_flight += 1
        self.free_bytes -= body_bytes
        if request is not None:
            self._open[request] = True
            if self._timer is None:
                self._set_timer(self.timeout_s)
        if self.in_flight <= self._max_in_flight:
            return None
        # BentoML's callers look for the status's name.
        text = "Too many requests for the server's traffic.max_concurrency. Try again, or raise it."
        return CorkserveException(text, error_code=429)

    def end(self, request: TimedRequest | None = None, body_bytes: int = 0) -> None:
        """Takes the same arguments as `begin`, and is also called for a refused request."""
        self.in_flight -= 1
        self.free_bytes += body_bytes
        if request is not None:
            self._open.pop(request, None)

    def cancel_timeout(self, request: TimedRequest) -> None:
        self._open[request] = False

    def open_requests(self) -> list[Any]:
        return list(self._open)

    def charge(self, size_bytes: int) -> None:
        """Charge bytes that belong to no request in flight. A negative size frees them."""
        self.free_bytes -= size_bytes

    def size_error(self, size_bytes: int, held_bytes: int = 0) -> CorkserveException | None:
        """Why a body may not grow to `size_bytes`, of which `held_bytes` are charged already."""
        if size_bytes > self.max_request_bytes:
            return _too_large("max_request_size", self.max_request_bytes)
        if size_bytes > self._max_queued_bytes:  # Trying again would never help.
            return _too_large("max_queued_size", self._max_queued_bytes)
        if size_bytes - held_bytes > max(self.free_bytes, 0):
            return Overloaded(
                f"The server holds as much as api_server.max_queued_size allows, "
                f"{self._max_queued_bytes} bytes. Try again, or raise that limit.",
                reason="max_queued_size",
            )
        return None

    def _set_timer(self, delay_s: float) -> None:
        loop = asyncio.get_running_loop()  # The timer outlives the request that sets it.
        self._timer = loop.call_later(max(delay_s, 0.001), self._expire, context=Context())

    def _expire(self) -> None:
        self._timer, now_s = None, time.monotonic()
        for request in [each for each, is_timed in self._open.items() if is_timed]:
            left_s = request.arrived_s + self.timeout_s - now_s
            if left_s > 0:
                self._set_timer(left_s)
                return
            request.time_out()


class BodyCharge:
    """The bytes that are charged for one body while it arrives or is decompressed."""

    def __init__(self, tracker: RequestTracker) -> None:
        self._tracker = tracker
        self._held_bytes = 0

    def add(self, size_bytes: int) -> CorkserveException | None:
        """Charge more bytes. If a limit forbids that, charge none and return the error."""
        error = self._tracker.size_error(self._held_bytes + size_bytes, self._held_bytes)
        if error is None:
            self._tracker.charge(size_bytes)
            self._held_bytes += size_bytes
        return error

    def release(self) -> None:
        self._tracker.charge(-self._held_bytes)
        self._held_bytes = 0


def _too_large(key: str, max_bytes: int) -> InvalidArgument:
    return InvalidArgument(
        f"The body is larger than api_server.{key}, {max_bytes} bytes. Send less in one request, "
        "or raise that limit.",
        error_code=413,
    )
