"""Sends one method's requests to a runner's workers, and sends them again if a worker dies."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from corkserve.configuration.settings import RunnerSettings
from corkserve.dispatcher.router import Router
from corkserve.dispatcher.sequences import SequenceRouter
from corkserve.exceptions import Overloaded, WorkerLost
from corkserve.runners.client.connection import Connection, Disconnect
from corkserve.runners.client.ordering import InOrder
from corkserve.runners.client.request import ClientRequest
from corkserve.runners.client.split_request import SplitRequest
from corkserve.runners.deployment import Deployment, batch_policy, is_retried
from corkserve.runners.description import MethodDescription
from corkserve.runners.rows.collator import Collator, NoRows
from corkserve.runners.rpc.payload import Payload, pack, unpack

# A request may kill each worker that unpacks it, before it is known to have started.
_MOST_RETRIES = 8
# A request that finds no worker fails this long before its deadline, so that its caller gets that
# reason and not a bare timeout.
GIVE_UP_EARLY_S = 0.01


class CapturedArguments(NamedTuple):
    """A request's arguments as they were when it was made, sharing no memory with the caller's."""

    payload: Payload
    rows: int


class MethodClient:
    """Sends each request of one method to the worker that is expected to finish it soonest."""

    def __init__(
        self,
        runner_name: str,
        method: MethodDescription,
        deployment: Deployment,
        connections: Sequence[Connection],
        has_choice: bool,
        sends_files: bool,
    ) -> None:
        """The pool keeps `connections` up to date. With `has_choice` there may be several."""
        self._method = method
        self._name = method.name
        self._label = f"{runner_name}.{method.name}"
        self._threads = deployment.threads[runner_name]
        self._worker_count = deployment.workers[runner_name]
        self._connections = connections
        self._has_choice = has_choice
        self._sends_files = sends_files
        max_rows = deployment.settings.server.limits.request_rows
        self._collator = Collator(self._label, method.layout, max_rows) if method.layout else None
        # The requests that wait for any worker to be ready, each with its timer.
        self._waiting: dict[ClientRequest, tuple[Payload, int, asyncio.TimerHandle | None]] = {}
        self.apply_settings(deployment.settings.runners[runner_name])

    def apply_settings(self, settings: RunnerSettings) -> None:
        """A request in flight keeps the router that picked its worker."""
        self._policy = batch_policy(self._method, settings, self._threads)
        self._is_retried = is_retried(self._method, settings)
        self.router: Router[Connection] | None = None
        if self._has_choice:
            self.router = (SequenceRouter if self._policy.is_for_sequences else Router)(
                self._policy
            )
            for connection in self._connections:
                self.router.add(connection)
        self._in_order = InOrder() if self.router is not None and self.router.keeps_order else None

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def is_waiting(self, request: ClientRequest) -> bool:
        """For any worker to be ready."""
        return request in self._waiting

    def capture(self, arguments: dict[str, Any]) -> CapturedArguments:
        """Copy arguments that the caller may change before `start`. Any thread may call this."""
        return CapturedArguments(
            pack(arguments, False, True, self._sends_files), self._count_rows(arguments)
        )

    def start(
        self,
        request: ClientRequest,
        arguments: dict[str, Any] | CapturedArguments,
        is_plain: bool = False,
    ) -> None:
        """Send a request. This raises, and sends nothing, if the arguments cannot be sent."""
        router, rows = self.router, 1
        if router is not None and self._collator is not None:
            rows = self._count_rows(arguments) if isinstance(arguments, dict) else arguments.rows
            policy = self._policy
            is_large = rows > policy.max_batch_size and policy.merge and policy.split_requests
            if is_large and len(self._connections) > 1:
                values = arguments if isinstance(arguments, dict) else unpack(*arguments.payload)
                self._split(request, values, rows, router, self._collator)
                return
        if type(arguments) is CapturedArguments:
            payload = arguments.payload
        else:
            payload = pack(arguments, is_plain, False, self._sends_files)
        if router is not None and self._in_order is not None:
            self._in_order.add(request)
        # This repeats `_send`, to save each request a function call.
        if not self._connections:
            self._wait(request, payload, rows)
        else:
            connection = (
                self._connections[0] if router is None else router.pick(rows, time.monotonic())
            )
            connection.begin(request, self._name, payload, router, rows)

    def recover(self, request: ClientRequest, disconnect: Disconnect) -> None:
        """Retry or fail a request whose worker has died or cannot be reached.

        A request that was running runs once more, alone. If that worker dies too, it is the cause.
        """
        is_final = disconnect.was_running and (request.is_suspect or disconnect.has_streamed)
        if is_final or (disconnect.may_have_run and not self._is_retried):
            again = ", and so did another when it was tried again" if request.is_suspect else ""
            text = f"A worker of {self._label} {disconnect.how} during this request{again}."
            request.deliver_error(WorkerLost(text))
        elif request.retry_count >= _MOST_RETRIES:
            text = f"The workers of {self._label} keep dying."
            request.deliver_error(Overloaded(text, reason="worker_lost"))
        else:
            request.count_retry(disconnect.was_running)
            self._send(request, request.payload, request.rows)

    def on_connected(self, connection: Connection) -> None:
        if self.router is not None:
            self.router.add(connection)
        for request in list(self._waiting):
            self._send(request, *self._stop_waiting(request))

    def on_closing(self, connection: Connection) -> None:
        if self.router is not None:
            self.router.remove(connection)

    def fail_waiting(self, error: BaseException) -> None:
        for request in list(self._waiting):
            if request in self._waiting:  # A failed part of a split request cancels the others.
                self._stop_waiting(request)
                request.deliver_error(error)

    def _count_rows(self, arguments: dict[str, Any]) -> int:
        if self.router is None or self._collator is None:
            return 1
        try:
            return self._collator.count(arguments) or 1
        except NoRows:  # The worker refuses it, and tells the operator why.
            return 1

    def _send(self, request: ClientRequest, payload: Payload, rows: int) -> None:
        router = self.router
        if not self._connections:
            self._wait(request, payload, rows)
        else:
            connection = (
                self._connections[0] if router is None else router.pick(rows, time.monotonic())
            )
            connection.begin(request, self._name, payload, router, rows)

    def _wait(self, request: ClientRequest, payload: Payload, rows: int) -> None:
        timer = None
        if request.deadline_s < math.inf:
            left_s = request.deadline_s - time.monotonic() - GIVE_UP_EARLY_S
            timer = asyncio.get_running_loop().call_later(max(left_s, 0), self._give_up, request)
        self._waiting[request] = payload, rows, timer
        request.set_on_cancel(self._stop_waiting)

    def _stop_waiting(self, request: ClientRequest) -> tuple[Payload, int]:
        payload, rows, timer = self._waiting.pop(request)
        request.set_on_cancel(None)
        if timer is not None:
            timer.cancel()
        return payload, rows

    def _give_up(self, request: ClientRequest) -> None:
        self._stop_waiting(request)
        request.deliver_error(self._no_worker())

    def _no_worker(self) -> Overloaded:
        text = f"No worker of {self._label} became ready in time for this request."
        return Overloaded(text, reason="no_worker")

    def _split(
        self,
        request: ClientRequest,
        arguments: dict[str, Any],
        total_rows: int,
        router: Router[Connection],
        collator: Collator,
    ) -> None:
        """Pick a worker for each full batch of rows, then send each worker its rows at once."""
        now_s, size = time.monotonic(), self._policy.max_batch_size
        shares: Counter[Connection] = Counter()
        for assigned in range(0, total_rows, size):
            rows = min(size, total_rows - assigned)
            shares[router.pick(rows, now_s)] += rows
        payloads, start = [], 0
        try:
            for rows in shares.values():
                share = collator.cut(arguments, start, start + rows)
                payloads.append(pack(share, with_files=self._sends_files))
                start += rows
        except Exception:
            for connection, rows in shares.items():
                router.done(connection, rows)
            raise
        if self._in_order is not None:
            self._in_order.add(request)
        parts = SplitRequest(request, len(shares), collator).parts
        for part, payload, (connection, rows) in zip(parts, payloads, shares.items(), strict=True):
            connection.begin(part, self._name, payload, router, rows)
