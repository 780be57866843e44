"""The worker's end of the connections to its callers: API servers and other runners' workers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping

from corkserve.engine import Loan
from corkserve.exceptions import CorkserveException, NotFound, Overloaded
from corkserve.runners.rpc import messages
from corkserve.runners.rpc.failures import to_failure
from corkserve.runners.rpc.messages import Cancel, Credit, Hello, Input, Invoke, Message
from corkserve.runners.rpc.payload import unpack
from corkserve.runners.rpc.protocol import RpcProtocol
from corkserve.runners.worker.admin import AdminHandler
from corkserve.runners.worker.engine_loop import EngineLoop
from corkserve.runners.worker.method_runner import MethodRunner
from corkserve.runners.worker.replies import Replies
from corkserve.runners.worker.request import WorkerRequest
from corkserve.runners.worker.steps import Steps


class RpcServer:
    """What all of a worker's connections share."""

    def __init__(
        self,
        methods: Mapping[str, MethodRunner],
        engine_loop: EngineLoop,
        replies: Replies,
        steps: Steps,
        admin: AdminHandler,
        max_concurrency: float,
    ) -> None:
        self.methods = methods
        self.engine_loop = engine_loop
        self.replies = replies
        self.steps = steps
        self.admin = admin
        self.max_concurrency = max_concurrency
        self._outside: set[RpcProtocol] = set()  # All but the worker's connection to itself.
        self._on_drained: Callable[[], None] | None = None

    def retire(self, on_drained: Callable[[], None]) -> None:
        """Ask callers to go elsewhere. `on_drained` is called once all have."""
        self._on_drained = on_drained
        for connection in self._outside:
            connection.send(messages.GoAway())
        if not self._outside:
            on_drained()

    def add(self, connection: RpcProtocol) -> None:
        self._outside.add(connection)
        if self._on_drained is not None:
            connection.send(messages.GoAway())

    def remove(self, connection: RpcProtocol) -> None:
        self._outside.discard(connection)
        if self._on_drained is not None and not self._outside:
            self._on_drained()


class CallerConnection(RpcProtocol):
    """Reads one caller's messages."""

    def __init__(self, server: RpcServer, loans: Mapping[int, Loan] | None = None) -> None:
        """With `loans`, the caller is this worker's own code, whose requests name them by id."""
        super().__init__()
        self._server = server
        self._loans = loans
        self._is_worker = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._id = self._server.replies.add_caller(self)
        if self._loans is None:
            self._server.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        server = self._server
        for request in list(server.replies.callers[self._id].requests.values()):
            server.methods[request.message.method].cancel(request)
        server.replies.remove_caller(self._id)
        server.engine_loop.step()
        server.remove(self)

    def on_messages(self, received: list[Message]) -> None:
        now_s, heartbeat, is_lone = time.monotonic(), self.heartbeat, len(received) == 1
        for message in received:
            if type(message) is Invoke:
                if heartbeat is not None:  # It is from another host, with a clock of its own.
                    shift_s = min(heartbeat.clock.offset_s, now_s - message.arrived_s)
                    message.arrived_s += shift_s
                    message.deadline_s += shift_s
                self._accept(message, now_s, is_lone)
            elif isinstance(message, Hello):
                self._greet(message)
            elif isinstance(message, (Cancel, Credit, Input)):
                self._follow_up(message)
            elif isinstance(message, messages.ControlRequest):
                self._server.admin.answer(self, message)
            elif isinstance(message, messages.Ping) and heartbeat is not None:
                heartbeat.hear(message)
        # Once for all that came together, so that they can share a batch.
        self._server.engine_loop.step()

    def _greet(self, hello: Hello) -> None:
        self.send(Hello(messages.VERSION))
        if hello.version != messages.VERSION:
            self.close()
            return
        self._is_worker = hello.wants_files
        if hello.wants_load:
            self._server.replies.add_load_listener(self._id)
        for runner in self._server.methods.values():
            runner.greet(self._id)

    def _accept(self, message: Invoke, now_s: float, is_lone: bool) -> None:
        server = self._server
        try:
            buffers = self.take_buffers(message.buffer_count) if message.buffer_count else ()
            runner = server.methods[message.method]
        except (KeyError, Overloaded) as error:
            unknown = NotFound(f"This worker has no method {message.method!r}.")
            self.send(to_failure(message.id, unknown if type(error) is KeyError else error))
            return
        loan = self._loans.get(message.loan_id) if self._loans else None
        request = WorkerRequest(message, buffers, self._id, self._is_worker, loan)
        excess = server.replies.open(request) - server.max_concurrency
        if excess > 0 and self._is_refused(request, runner, excess):
            text = f"{runner.label} is at its traffic.max_concurrency. Try again, or raise it."
            server.replies.fail(request, CorkserveException(text, error_code=429))
        else:
            runner.submit(request, now_s, is_lone)

    def _is_refused(self, request: WorkerRequest, runner: MethodRunner, excess: float) -> bool:
        """Steps and tasks do not count against `traffic.max_concurrency`."""
        if runner.method.is_internal or request.is_task:
            return False
        return excess > self._server.steps.open_count + self._server.replies.count_tasks()

    def _follow_up(self, message: Cancel | Credit | Input) -> None:
        replies = self._server.replies
        caller = replies.callers[self._id]
        request, stream = caller.requests.get(message.id), caller.streams.get(message.id)
        if isinstance(message, Input):
            self._take_input(message, request)
        elif isinstance(message, Credit):
            if stream is not None:
                replies.grant(stream, message.chunks)
        else:
            if stream is not None:
                replies.discard_stream(stream)
            if request is not None:
                # One that leaves after its reply has begun says nothing of how long callers wait.
                has_left = message.has_left and stream is None
                self._server.methods[request.message.method].cancel(request, has_left=has_left)
            self._server.admin.cancel(self, message.id)

    def _take_input(self, message: Input, request: WorkerRequest | None) -> None:
        try:
            item = unpack(message.data, self.take_buffers(message.buffer_count))
        except Exception as error:  # It must not end the connection, and the other requests.
            if request is not None:
                self._server.methods[request.message.method].cancel(request, error)
        else:
            if request is not None:
                self._server.methods[request.message.method].deliver(request, item)
