"""One request to a runner, on the side of its caller."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from corkserve.dispatcher.router import Router
from corkserve.exceptions import DeadlineExceeded
from corkserve.runners.files import TempFolder
from corkserve.runners.rpc import messages
from corkserve.runners.rpc.messages import RequestHead, ResponseHead
from corkserve.runners.rpc.payload import Buffer, Payload, pack


class RequestConnection(Protocol):
    """What a request needs of the connection that it was sent on."""

    def is_in_flight(self, message_id: int) -> bool: ...
    def cancel(self, message_id: int) -> None: ...
    def send(self, message: messages.Message, buffers: Sequence[Buffer] = ()) -> None: ...


class Starter(Protocol):
    """What requests are given to: a `MethodClient`, or something that is made of several."""

    def start(self, request: ClientRequest, arguments: Any, is_plain: bool = False) -> None: ...


class Relay(Protocol):
    """Stands between a request and its answer, which it may hold back or keep a copy of."""

    def on_started(self, request: ClientRequest) -> None:
        """Its worker says so. That is certain only for a method that is not retried."""

    def pass_result(
        self, request: ClientRequest, value: Any, head: ResponseHead | None
    ) -> None: ...
    def pass_error(self, request: ClientRequest, error: BaseException) -> None: ...
    def remove(self, request: ClientRequest) -> None:
        """The request is cancelled. It may have had its answer already."""


class ClientRequest:
    """A request that gets exactly one result or one error, unless it is cancelled.

    Subclasses handle those in the `on_` methods. Everything runs on the pool's event loop.
    """

    # Defaults are on the class, since setting each for every request would lower the throughput.
    # The request's creator may set these before it is started.
    head: RequestHead | None = None
    request_id = 0  # The id of the HTTP request behind it, for the worker's log, or 0.
    client_request_id = ""  # That request's X-Request-ID.
    tenant = ""  # Whose share of an overloaded worker it uses.
    tenant_weight = 1.0
    tenant_has_key = False
    loan_id = 0
    wants_plain = False
    follow: messages.TraceContext | None = None
    queue_timeout_s = 0.0  # The longest wait in the queue, for strategies that honour one.
    temp_folder: TempFolder | None = None  # Where a file in the result is written.
    # Takes the error in place of `on_error`, if its result turns out to be one that cannot be sent.
    on_unsendable: Callable[[BaseException], None] | None = None

    # Only the methods below set the rest.
    connection: RequestConnection | None = None  # The last one that it was sent on.
    on_cancel: Callable[[ClientRequest], object] | None = None
    relay: Relay | None = None
    has_left = False  # Its caller has hung up.
    is_suspect = False  # It was running when a worker died.
    retry_count = 0
    id: int
    method: str
    payload: Payload
    router: Router[Any] | None = None
    rows = 1

    def __init__(self, arrived_s: float, deadline_s: float = math.inf, priority: int = 0) -> None:
        self.arrived_s = arrived_s
        self.deadline_s = deadline_s
        self.priority = priority

    def on_result(self, value: Any, head: ResponseHead | None) -> None:
        raise NotImplementedError

    def on_error(self, error: BaseException) -> None:
        raise NotImplementedError

    def on_chunk(self, item: Any, head: ResponseHead | None) -> None:
        """Takes one item of a stream. The stream stalls unless `grant` is called for each."""
        raise NotImplementedError

    def grant(self, chunks: int) -> None:
        """Let the worker send that many more items of the stream."""
        if self.connection is not None and self.connection.is_in_flight(self.id):
            self.connection.send(messages.Credit(self.id, chunks))

    def feed(self, item: Any) -> None:
        """Send the running method one more input."""
        if self.connection is not None and self.connection.is_in_flight(self.id):
            data, buffers = pack(item)
            self.connection.send(messages.Input(self.id, data, len(buffers)), buffers)

    def cancel(self) -> None:
        if self.connection is not None and self.connection.is_in_flight(self.id):
            self.connection.cancel(self.id)
        elif (on_cancel := self.on_cancel) is not None:
            self.on_cancel = None
            on_cancel(self)
        if self.relay is not None:
            self.relay.remove(self)

    def hang_up(self) -> None:
        """Cancel it because its caller would not wait longer, which the worker learns from."""
        self.has_left = True
        self.cancel()

    def set_urgency(self, priority: int, timeout_s: float, is_queue_only: bool) -> None:
        """Take the priority and the timeout that its body names, each 0 if there is none."""
        self.priority = priority or self.priority
        if is_queue_only:
            self.queue_timeout_s = timeout_s
        elif timeout_s:
            self.deadline_s = min(self.deadline_s, self.arrived_s + timeout_s)

    def set_tenant(self, name: str, weight: float, has_key: bool) -> None:
        self.tenant, self.tenant_weight, self.tenant_has_key = name, weight, has_key

    def inherit(self, whole: ClientRequest) -> None:
        """Be one of the requests that are made to answer `whole`."""
        self.queue_timeout_s, self.follow = whole.queue_timeout_s, whole.follow
        self.request_id, self.client_request_id = whole.request_id, whole.client_request_id
        if whole.tenant:
            self.set_tenant(whole.tenant, whole.tenant_weight, whole.tenant_has_key)

    def hand_to(self, connection: RequestConnection | None) -> None:
        """Have its grants and its cancellation go to something that is no worker's connection."""
        self.connection, self.id = connection, 0

    def set_on_cancel(self, on_cancel: Callable[[ClientRequest], object] | None) -> None:
        """Say how to withdraw the request while it is on no connection: waiting, or split."""
        self.on_cancel = on_cancel

    def relay_through(self, relay: Relay) -> None:
        self.relay = relay

    def to_invoke(
        self,
        connection: RequestConnection,
        message_id: int,
        method: str,
        payload: Payload,
        router: Router[Any] | None,
        rows: int,
    ) -> messages.Invoke:
        """Remember how it is being sent, for a cancellation or a retry, and return its message."""
        self.connection = connection
        self.id = message_id
        self.method = method
        data, buffers = self.payload = payload
        if router is not None:
            self.router, self.rows = router, rows
        return messages.Invoke(
            message_id,
            method,
            data,
            len(buffers),
            self.arrived_s,
            self.deadline_s,
            self.priority,
            self.head,
            self.loan_id,
            self.wants_plain,
            self.is_suspect,
            self.queue_timeout_s,
            self.follow,
            self.request_id,
            self.client_request_id,
            self.tenant,
            self.tenant_weight,
            self.tenant_has_key,
        )

    def to_control_request(
        self, connection: RequestConnection, message_id: int, topic: str, arguments: dict[str, Any]
    ) -> messages.ControlRequest:
        """Like `to_invoke`, for a request to the worker itself, which has no method."""
        self.connection, self.id, self.method = connection, message_id, ""
        return messages.ControlRequest(message_id, topic, arguments)

    def count_retry(self, was_running: bool) -> None:
        self.retry_count += 1
        self.is_suspect |= was_running

    def deliver_result(self, value: Any, head: ResponseHead | None) -> None:
        """Call `on_result`, or leave that to its relay."""
        if self.relay is None:
            self.on_result(value, head)
        else:
            self.relay.pass_result(self, value, head)

    def deliver_error(self, error: BaseException) -> None:
        if self.relay is None:
            self.on_error(error)
        else:
            self.relay.pass_error(self, error)


def timed_out(name: str, timeout_s: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"{name} did not answer within traffic.timeout, {timeout_s:g} s.")
