"""The caller's end of the connection to one worker."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from typing import Any, NamedTuple, Protocol, cast

from corkserve.dispatcher.router import Router
from corkserve.dispatcher.types import Load
from corkserve.exceptions import InternalServerError, Overloaded
from corkserve.observability.logs import log
from corkserve.runners.client.request import ClientRequest
from corkserve.runners.rpc import messages
from corkserve.runners.rpc.failures import to_error
from corkserve.runners.rpc.messages import (
    Chunk,
    Failure,
    GoAway,
    Hello,
    LoadReport,
    Message,
    Ping,
    Result,
    Started,
)
from corkserve.runners.rpc.payload import Payload, unpack
from corkserve.runners.rpc.protocol import RpcProtocol

# Written bytes cannot be taken back. So when a worker has left this many unread, because it is
# stopped or its model holds the GIL, further requests wait here, where a cancelled one is freed.
_MOST_UNREAD_BYTES = 64 * 1024 * 1024


class Disconnect(NamedTuple):
    """What is known of a request whose connection has ended."""

    was_running: bool  # According to the worker's `Started` messages.
    may_have_run: bool  # Between hosts, the last of those messages may have been lost.
    has_streamed: bool  # Its caller has been given part of a stream.
    how: str  # What became of the worker, such as "died".


class ConnectionListener(Protocol):
    """The owner of connections, which is told what happens to them."""

    has_choice: bool
    wants_files: bool

    def on_ready(self, connection: Connection) -> None: ...
    def on_wrong_version(self, version: int) -> None: ...
    def on_closing(self, connection: Connection) -> None: ...
    def on_load(self, connection: Connection, method: str, load: Load) -> None: ...
    def on_request_lost(self, request: ClientRequest, disconnect: Disconnect) -> None: ...


class Connection(RpcProtocol):
    """Sends requests to one worker, and gives each its answer."""

    def __init__(self, owner: ConnectionListener) -> None:
        super().__init__()
        self.is_closing = asyncio.Event()  # Once set, it takes no more requests.
        self.is_ready = False  # The worker has answered our `Hello`.
        self.was_retired = False
        self._owner = owner
        self._remote_name = ""
        self._in_flight: dict[int, ClientRequest] = {}
        self._last_id = 0
        # By method, whether the worker reports the start of all requests, or only of suspects.
        self._reports_all_starts: dict[str, bool] = {}
        # The requests in flight that are known to have started, and whether each has streamed.
        self._started: dict[int, bool] = {}
        self._is_backed_up = False
        self._unsent: OrderedDict[int, messages.Invoke] = OrderedDict()

    def set_remote_name(self, name: str) -> None:
        """Name a worker on another host. No supervisor here would log its loss, so this does."""
        self._remote_name = name

    def begin(
        self,
        request: ClientRequest,
        method: str,
        payload: Payload,
        router: Router[Connection] | None = None,
        rows: int = 1,
    ) -> None:
        """Send a request. If a `router` picked this worker, it is told when the `rows` are done."""
        self._last_id = message_id = self._last_id + 1
        self._in_flight[message_id] = request
        message = request.to_invoke(self, message_id, method, payload, router, rows)
        if self._is_backed_up:
            self._unsent[message_id] = message
        else:
            self.send(message, payload[1])

    def begin_control(self, request: ClientRequest, topic: str, arguments: dict[str, Any]) -> None:
        self._last_id += 1
        self._in_flight[self._last_id] = request
        self.send(request.to_control_request(self, self._last_id, topic, arguments))

    def is_in_flight(self, message_id: int) -> bool:
        return message_id in self._in_flight

    def methods_in_flight(self) -> set[str]:
        return {request.method for request in self._in_flight.values()}

    def cancel(self, message_id: int) -> None:
        request = self._end(message_id)
        self.send(messages.Cancel(message_id, request is not None and request.has_left))

    def fail_all(self, error: BaseException) -> None:
        while self._in_flight:
            request = next(iter(self._in_flight.values()))
            request.cancel()
            request.on_error(error)

    def retire(self) -> None:
        """Take no more requests, and close once all are answered."""
        self.was_retired = True
        self._stop_taking_requests()
        if not self._in_flight:
            self.close()

    def close(self) -> None:
        self._stop_taking_requests()
        super().close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        cast(asyncio.Transport, transport).set_write_buffer_limits(_MOST_UNREAD_BYTES)
        self.send(Hello(messages.VERSION, self._owner.has_choice, self._owner.wants_files))

    def pause_writing(self) -> None:
        self._is_backed_up = True

    def resume_writing(self) -> None:
        self._is_backed_up = False
        while self._unsent and not self._is_backed_up:
            message_id, message = self._unsent.popitem(last=False)
            self.send(message, self._in_flight[message_id].payload[1])
            self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        how, count = self._how_it_ended(), len(self._in_flight)
        if self._remote_name and (count or not self.is_closing.is_set()):
            log.warning("A worker of %s %s, with %d calls.", self._remote_name, how, count)
        self._stop_taking_requests()
        # If it ended in the middle of a frame, `Started` messages may have been behind that frame.
        reports_all_starts = {} if self.is_mid_frame else self._reports_all_starts
        for message_id in list(self._in_flight):
            was_sent = message_id not in self._unsent
            has_started = message_id in self._started
            has_streamed = self._started.get(message_id, False)
            if (request := self._end(message_id)) is not None:
                reports_all = reports_all_starts.get(request.method)
                would_know = reports_all is not None and (reports_all or request.is_suspect)
                was_running = was_sent and (has_started or not would_know)
                may_have_run = was_running if self.heartbeat is None else was_sent
                disconnect = Disconnect(was_running, may_have_run, has_streamed, how)
                self._owner.on_request_lost(request, disconnect)

    def on_messages(self, received: list[Message]) -> None:
        for message in received:
            if type(message) is Result or type(message) is Chunk:
                self._deliver(message)
            elif isinstance(message, Failure):
                if (request := self._end(message.id)) is not None:
                    request.deliver_error(to_error(message))
            elif isinstance(message, Started):
                self._note_started(message)
            elif isinstance(message, LoadReport):
                self._owner.on_load(self, message.method, Load(*message.load))
            elif isinstance(message, Hello):
                self._on_hello(message.version)
            elif isinstance(message, GoAway):
                self.retire()
            elif isinstance(message, Ping) and self.heartbeat is not None:
                self.heartbeat.hear(message)

    def _deliver(self, message: Result | Chunk) -> None:
        is_last = type(message) is Result
        request = self._end(message.id) if is_last else self._in_flight.get(message.id)
        try:
            buffers = self.take_buffers(message.buffer_count) if message.buffer_count else ()
        except Overloaded as error:
            if request is not None:
                request.cancel()
                request.on_error(error)
            return
        if request is None:  # It was cancelled while this message was on its way.
            return
        try:
            value = unpack(message.data, buffers, request.temp_folder)
        except Exception as error:
            log.exception("A result could not be read. Its type must be importable by the caller.")
            request.cancel()
            request.on_error(InternalServerError(f"A result could not be read: {error!r}"))
            return
        if not is_last:
            self._started[message.id] = True
            request.on_chunk(value, message.head)
        elif request.relay is None:  # The usual case skips `deliver_result`, for speed.
            request.on_result(value, message.head)
        else:
            request.deliver_result(value, message.head)

    def _end(self, message_id: int) -> ClientRequest | None:
        """Forget a request and return it, if it is still in flight."""
        request = self._in_flight.pop(message_id, None)
        if request is not None:
            if self._started:
                self._started.pop(message_id, None)
            if self._unsent:
                self._unsent.pop(message_id, None)
            if request.router is not None:
                request.router.done(self, request.rows)
            if self.was_retired and not self._in_flight:
                self._loop.call_soon(self.close)
        return request

    def _note_started(self, started: Started) -> None:
        self._reports_all_starts[started.method] = started.ids is not None
        for message_id in started.ids or ():
            if (request := self._in_flight.get(message_id)) is not None:
                self._started.setdefault(message_id, False)
                if request.relay is not None:
                    request.relay.on_started(request)

    def _how_it_ended(self) -> str:
        if self.heartbeat is None:
            return "died"
        if self.heartbeat.has_timed_out:
            return f"was silent for {self.heartbeat.timeout_s:g} s (heartbeat_timeout_s)"
        return "died or was cut off"

    def _stop_taking_requests(self) -> None:
        if not self.is_closing.is_set():
            self.is_closing.set()
            self._owner.on_closing(self)

    def _on_hello(self, version: int) -> None:
        if self.is_closing.is_set():  # The worker retired just as this connection was made.
            return
        if version == messages.VERSION:
            self.is_ready = True
            self._owner.on_ready(self)
        else:
            self._owner.on_wrong_version(version)
            self.close()
