"""The caller's end of the link to one worker."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from typing import Any

from corkserve.dispatcher import Load, Router
from corkserve.exceptions import DeadlineExceeded, InternalServerError, Overloaded
from corkserve.observability.logs import log
from corkserve.runners.files import Scratch
from corkserve.runners.link import messages
from corkserve.runners.link.failures import to_error
from corkserve.runners.link.frames import Link
from corkserve.runners.link.messages import (
    Chunk,
    Failure,
    Hello,
    LoadReport,
    Message,
    RequestHead,
    ResponseHead,
    Result,
)
from corkserve.runners.link.payload import Payload, pack, unpack


class Call:
    """One call, from its caller's side. Unless cancelled, it gets one result or one error.

    Subclasses say what happens then. Everything runs on the pool's event loop.
    """

    __slots__ = (
        "arrived_s",
        "connection",
        "deadline_s",
        "head",
        "id",
        "is_reentrant",
        "on_cancel",
        "priority",
        "router",
        "rows",
        "scratch",
        "wants_plain",
    )

    def __init__(self, arrived_s: float, deadline_s: float = math.inf, priority: int = 0) -> None:
        self.arrived_s = arrived_s
        self.deadline_s = deadline_s
        self.priority = priority
        self.head: RequestHead | None = None
        self.is_reentrant = False
        self.wants_plain = False
        self.scratch: Scratch | None = None  # Where a file in the result is written.
        self.connection: Connection | None = None
        self.id = 0
        self.router: Router[Connection] | None = None
        self.rows = 1
        # Withdraws a call that is not with one worker: it waits for any, or is with several.
        self.on_cancel: Callable[[Call], object] | None = None

    def on_result(self, value: Any, head: ResponseHead | None) -> None:
        raise NotImplementedError

    def on_error(self, error: BaseException) -> None:
        raise NotImplementedError

    def on_chunk(self, item: Any, head: ResponseHead | None) -> None:
        """One item of a stream. Call `grant` as items are consumed, or the stream stalls."""
        raise NotImplementedError

    def grant(self, chunks: int) -> None:
        if self.connection is not None:
            self.connection.send(messages.Credit(self.id, chunks))

    def feed(self, item: Any) -> None:
        if self.connection is not None:
            data, buffers = pack(item)
            self.connection.send(messages.Input(self.id, data, len(buffers)), buffers)

    def cancel(self) -> None:
        if (connection := self.connection) is not None:
            connection.end(self.id)
            connection.send(messages.Cancel(self.id))
        elif (on_cancel := self.on_cancel) is not None:
            self.on_cancel = None
            on_cancel(self)


class Connection(Link):
    def __init__(self, wants_load: bool, on_load: Callable[[Connection, str, Load], None]) -> None:
        super().__init__()
        self.is_greeted: asyncio.Future[bool] = self._loop.create_future()
        self.is_lost = asyncio.Event()
        self.on_lost: Callable[[Connection], None] | None = None
        self._wants_load = wants_load
        self._on_load = on_load
        self._calls: dict[int, Call] = {}
        self._last_id = 0

    def begin(self, call: Call, method: str, payload: Payload) -> None:
        data, buffers = payload
        call.connection = self
        call.id = self._last_id = self._last_id + 1
        self._calls[call.id] = call
        message = messages.Call(
            call.id,
            method,
            data,
            len(buffers),
            call.arrived_s,
            call.deadline_s,
            call.priority,
            call.head,
            call.is_reentrant,
            call.wants_plain,
        )
        self.send(message, buffers)

    def end(self, call_id: int) -> Call | None:
        call = self._calls.pop(call_id, None)
        if call is not None:
            call.connection = None
            if call.router is not None:
                call.router.done(self, call.rows)
        return call

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.send(Hello(messages.VERSION, self._wants_load))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if not self.is_greeted.done():
            self.is_greeted.set_result(False)
        if self.on_lost is not None:
            self.on_lost(self)
        self.is_lost.set()
        for call_id in list(self._calls):
            if (call := self.end(call_id)) is not None:
                text = "The worker that had this request stopped before it answered."
                call.on_error(Overloaded(text, reason="worker_lost"))

    def on_messages(self, received: list[Message]) -> None:
        for message in received:
            if isinstance(message, (Result, Chunk)):
                self._deliver(message)
            elif isinstance(message, Failure):
                if (call := self.end(message.id)) is not None:
                    call.on_error(to_error(message))
            elif isinstance(message, LoadReport):
                self._on_load(self, message.method, Load(*message.load))
            elif isinstance(message, Hello):
                self._check_version(message.version)

    def _deliver(self, message: Result | Chunk) -> None:
        buffers = self.take_buffers(message.buffer_count) if message.buffer_count else ()
        is_last = type(message) is Result
        call = self.end(message.id) if is_last else self._calls.get(message.id)
        if call is None:  # It was cancelled while this was on its way.
            return
        try:
            value = unpack(message.data, buffers, call.scratch)
        except Exception as error:
            log.exception("A result could not be read. Its type must be importable by the caller.")
            call.cancel()
            call.on_error(InternalServerError(f"A result could not be read: {error!r}"))
            return
        if is_last:
            call.on_result(value, message.head)
        else:
            call.on_chunk(value, message.head)

    def _check_version(self, version: int) -> None:
        if version == messages.VERSION:
            self.is_greeted.set_result(True)
        else:
            log.error(
                "A worker speaks link version %d and this process %d. Restart the server, so that "
                "all its processes run one release of corkserve.",
                version,
                messages.VERSION,
            )
            self.close()


def timed_out(name: str, timeout_s: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"{name} did not answer within traffic.timeout, {timeout_s:g} s.")
