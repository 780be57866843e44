"""A request that is made while a canary serves. It is counted, and the stable side may answer it.

Each attempt is a whole request to one side, which splits it and retries it among its own workers.
The caller hears one attempt only: the first to give a result, an item or an error below 500.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from corkserve.exceptions import CorkserveException
from corkserve.runners.client.method_client import MethodClient
from corkserve.runners.client.request import ClientRequest
from corkserve.runners.rpc.messages import Message, ResponseHead
from corkserve.runners.rpc.payload import Buffer


class Sides(Protocol):
    """One method's two versions."""

    stable: MethodClient
    canary: MethodClient
    open_requests: set[RolloutRequest]

    def may_retry(self) -> bool: ...
    def may_move(self, request: ClientRequest) -> bool: ...
    def overdue_s(self, now_s: float, deadline_s: float) -> float: ...
    def count(self, is_canary: bool, status: int, duration_s: float) -> None: ...
    def count_retry(self) -> None: ...


class RolloutRequest:
    """Stands in for the connection of `whole`, and passes it the answer of one attempt."""

    def __init__(
        self, sides: Sides, whole: ClientRequest, arguments: Any, is_plain: bool, is_canary: bool
    ) -> None:
        self._sides, self._whole, self._is_canary = sides, whole, is_canary
        self._arguments, self._is_plain = arguments, is_plain
        self._started_s = time.monotonic()
        self._overdue_s = sides.overdue_s(self._started_s, whole.deadline_s)
        self._first_item_s: float | None = None
        first = _Attempt(self, whole, whole.arrived_s)
        self._uncounted: _Attempt | None = first  # It runs on if the second answers before it.
        self._heard = [first]  # Those that may still answer the caller.
        self._has_second_chance = is_canary
        self._is_passing_item = False
        self._unsendable: list[BaseException] = []

    def start(self) -> None:
        client = self._sides.canary if self._is_canary else self._sides.stable
        client.start(self._heard[0], self._arguments, self._is_plain)
        self._whole.hand_to(self)
        self._whole.on_unsendable = self._unsendable.append
        self._sides.open_requests.add(self)

    def check(self, now_s: float, is_canary_down: bool) -> None:
        if is_canary_down:
            self._move()
        if is_canary_down or now_s > self._overdue_s:
            self._retry()
        if now_s > self._whole.deadline_s and (first := self._left_behind()) is not None:
            first.cancel()
            self._count(first, 504)

    def is_stuck(self, now_s: float) -> bool:
        """It is overdue on the canary, and has not been sent to the stable side."""
        return self._has_second_chance and now_s > self._overdue_s

    def abandon(self) -> None:
        """The rollout has ended, so an attempt that nobody hears has nothing more to show."""
        if (first := self._left_behind()) is not None:
            first.cancel()
            self._count(first, None)

    def is_in_flight(self, message_id: int) -> bool:
        return bool(self._heard)

    def cancel(self, message_id: int) -> None:
        """It has timed out, or an item cannot be sent, or its caller has left."""
        has_left = self._whole.has_left
        is_overdue = self._first_item_s is None and time.monotonic() > self._overdue_s
        is_error = is_overdue or (self._is_passing_item and not has_left)
        for attempt in self._hear_only():
            (attempt.hang_up if has_left else attempt.cancel)()
            self._count(attempt, 500 if is_error else None)

    def send(self, message: Message, buffers: Sequence[Buffer] = ()) -> None:
        """A grant or an input, for the attempt whose stream has begun."""
        for attempt in self._heard:
            if attempt.connection is not None and attempt.connection.is_in_flight(attempt.id):
                attempt.connection.send(msgspec.structs.replace(message, id=attempt.id), buffers)

    def take_chunk(self, attempt: _Attempt, item: Any, head: ResponseHead | None) -> None:
        if attempt not in self._heard:
            attempt.cancel()
            self._count(attempt, 200)
            return
        if self._first_item_s is None:
            self._first_item_s, self._has_second_chance = time.monotonic(), False
            self._drop(self._hear_only(attempt))
        self._is_passing_item = True
        self._whole.on_chunk(item, head)
        self._is_passing_item = False

    def take_result(self, attempt: _Attempt, value: Any, head: ResponseHead | None) -> None:
        if attempt in self._heard:
            self._heard.remove(attempt)  # The caller may cancel it as it takes the result.
            self._whole.on_result(value, head)
            if self._unsendable:
                self._heard.append(attempt)
                self.take_error(attempt, self._unsendable.pop())
                return
            self._drop(self._hear_only())
        self._count(attempt, (head and head.status) or 200)

    def take_error(self, attempt: _Attempt, error: BaseException) -> None:
        status = error.error_code if isinstance(error, CorkserveException) else 500
        if attempt in self._heard:
            if status >= 500:
                self._retry()
            self._heard.remove(attempt)
            if status < 500 or not self._heard:
                self._drop(self._hear_only())
                self._whole.on_error(error)
        self._count(attempt, status)

    def _retry(self) -> None:
        if self._has_second_chance and self._heard and self._sides.may_retry():
            self._send_to_stable()

    def _move(self) -> None:
        """Whatever its method, a request that has not started need not wait for a new worker."""
        if self._has_second_chance and self._heard and self._sides.may_move(self._heard[0]):
            self._send_to_stable()
            if len(self._heard) > 1:
                (first := self._heard.pop(0)).cancel()
                self._count(first, None)

    def _send_to_stable(self) -> None:
        self._has_second_chance = False
        self._sides.count_retry()
        # It arrives now, or the time that it lost would get it refused for max_latency_ms.
        self._heard.append(second := _Attempt(self, self._whole, time.monotonic()))
        try:
            self._sides.stable.start(second, self._arguments, self._is_plain)
        except Exception:  # Such as a lack of memory. The first attempt's end then stands.
            self._heard.remove(second)

    def _hear_only(self, *kept: _Attempt) -> list[_Attempt]:
        """Returns the others."""
        others, self._heard = [each for each in self._heard if each not in kept], [*kept]
        return others

    def _drop(self, attempts: list[_Attempt]) -> None:
        for attempt in attempts:
            if attempt is not self._uncounted:
                attempt.cancel()

    def _left_behind(self) -> _Attempt | None:
        return None if self._uncounted in self._heard else self._uncounted

    def _count(self, attempt: _Attempt, status: int | None) -> None:
        """An attempt has ended. With no `status`, that says nothing of its version."""
        if attempt is self._uncounted:
            self._uncounted = None
            if status is not None:
                ended_s = self._first_item_s or time.monotonic()
                self._sides.count(self._is_canary, status, ended_s - self._started_s)
        if self._uncounted is None and not self._heard:
            self._sides.open_requests.discard(self)
            self._whole.hand_to(None)  # Without a cycle, both are freed at once.


class _Attempt(ClientRequest):
    """A request as it is sent to one side."""

    def __init__(self, owner: RolloutRequest, whole: ClientRequest, arrived_s: float) -> None:
        super().__init__(arrived_s, whole.deadline_s, whole.priority)
        self.inherit(whole)
        self.head, self.wants_plain = whole.head, whole.wants_plain
        self.temp_folder, self.is_suspect = whole.temp_folder, whole.is_suspect
        self._owner = owner

    def on_chunk(self, item: Any, head: ResponseHead | None) -> None:
        self._owner.take_chunk(self, item, head)

    def on_result(self, value: Any, head: ResponseHead | None) -> None:
        self._owner.take_result(self, value, head)

    def on_error(self, error: BaseException) -> None:
        self._owner.take_error(self, error)
