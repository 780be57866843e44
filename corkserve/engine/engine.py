"""Shares one worker's slots among its methods: schedule, execute, update.

The driver passes the time in. It calls `step` after any change, and at the time that `step` last
returned. Each batch that it is given ends with `finish`, `fail` or `abandon`.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol, cast

from corkserve.dispatcher import Batch, CorkDispatcher, Refusal, ReleaseReason, Request
from corkserve.dispatcher.router import BROADCAST_EVERY_S
from corkserve.dispatcher.sequences import SequenceDispatcher
from corkserve.dispatcher.types import Load
from corkserve.engine.sequences import Sequences
from corkserve.engine.slots import SlotPool

NO_TIMER_S = 0.00005  # A driver takes a wake-up that is nearer than this at once.
_SEQUENCES = object()  # As a borrower: any of them, and any of their steps.


class BatchRunner(Protocol):
    """Does for one method what the engine decides. It does not call `step` meanwhile."""

    def execute(self, batch: Batch) -> None: ...
    def refuse(self, refusal: Refusal) -> None: ...


@dataclass(eq=False, slots=True)
class _Method:
    """What the engine knows of one method."""

    name: str
    runner: BatchRunner
    dispatcher: CorkDispatcher | None  # None if it needs neither a slot nor a batch.
    takes_slot: bool  # From a batch's start to its end.
    merges: bool
    overlaps: bool  # Its batches share a slot.
    runs_sequences: bool
    waiting_steps: int = 0
    broadcast_s: float = -math.inf


class Engine:
    """Decides what one worker runs, and when."""

    def __init__(self, slots: int, task_slots: int | None = None) -> None:
        """Tasks hold at most `task_slots` of the slots at once. By default they may hold all."""
        self.slots = SlotPool(slots)
        self._task_slots = task_slots or slots
        self.sequences = Sequences()
        self._methods: dict[str, _Method] = {}
        self._queued_methods: list[_Method] = []  # Those that have a dispatcher.
        self._unqueued: set[Batch] = set()  # They run, but no dispatcher made them.
        # Waits for a slot outside the dispatchers: a batch, its borrower key, and what to start.
        self._slot_waiters: deque[tuple[Batch, Hashable, Callable[[], object]]] = deque()
        self._is_waiters_turn = False

    def add_method(
        self,
        name: str,
        runner: BatchRunner,
        dispatcher: CorkDispatcher | None,
        *,
        takes_slot: bool = True,
        merges: bool = True,
    ) -> None:
        overlaps = merges and dispatcher is not None and dispatcher.policy.most_concurrency > 1
        runs_sequences = dispatcher is not None and dispatcher.policy.is_for_sequences
        method = _Method(name, runner, dispatcher, takes_slot, merges, overlaps, runs_sequences)
        self._methods[name] = method
        if dispatcher is not None:
            self._queued_methods.append(method)

    def step(self, now_s: float) -> float:
        """Start all that may start, the most urgent first. Returns when to step again."""
        slots, methods, wake_at_s = self.slots, self._queued_methods, math.inf
        if self._slot_waiters and self._is_waiters_turn:
            self._start_waiters(1)
        if len(methods) > 1:
            # Sequences start first, so that the steps which wait are held for the newcomers.
            methods = sorted(methods, key=_urgency_s)
        for method in methods:
            assert method.dispatcher is not None
            while True:
                can_run = (
                    slots.free > 0 or not method.takes_slot or self._can_share(method, methods)
                )
                borrower: Hashable = method.name
                if method.waiting_steps:
                    if now_s < (held_s := self.sequences.held_until_s()):
                        can_run, wake_at_s = False, min(wake_at_s, held_s)
                    elif not can_run and slots.can_borrow(_SEQUENCES):
                        can_run, borrower = True, _SEQUENCES
                batch, refusals, due_s = method.dispatcher.decide(now_s, can_run)
                for refusal in refusals:
                    method.runner.refuse(refusal)
                if batch is None:
                    break
                if method.takes_slot:
                    (slots.share if method.overlaps else slots.take)(batch, borrower)
                elif method.runs_sequences:
                    self.sequences.start(method.name, batch)
                if method.waiting_steps and batch.pieces[0][0].is_step:
                    method.waiting_steps -= len(batch.pieces)
                method.runner.execute(batch)
                if not (slots.free or method.overlaps or method.runs_sequences):
                    break
            if due_s is not None and due_s < wake_at_s:
                wake_at_s = due_s
        if self._slot_waiters:
            self._is_waiters_turn = True
            self._start_waiters(len(self._slot_waiters))
        return wake_at_s

    def submit(
        self,
        name: str,
        request: Request,
        now_s: float,
        has_loan: bool = False,
        is_lone: bool = False,
    ) -> None:
        """With `has_loan`, a batch of this worker waits for the request, and offers its slot.

        `is_lone` says that nothing else happens between the last `step` and the next.
        """
        method, ahead_s = self._methods[name], 0.0
        if method.dispatcher is None or (has_loan and not (method.merges or method.runs_sequences)):
            self._start_unqueued(method, request, now_s)
            return
        can_start = is_lone and self.slots.free and method.takes_slot and not method.overlaps
        if can_start and (batch := method.dispatcher.start_at_once(request, now_s)) is not None:
            self.slots.take(batch, name)
            method.runner.execute(batch)
            return
        if request.priority and request.is_task:
            sharers = (each.dispatcher for each in self._queued_methods if each.takes_slot)
            targets_s = [each.target_s for each in sharers if each is not None]
            has_slot = functools.partial(self._has_slot_for_task, method)
            method.dispatcher.submit_task(request, min(targets_s, default=math.inf), has_slot)
            return
        if not (has_loan or self.slots.free) and len(self._queued_methods) > 1:
            due_s = min(request.deadline_s, request.arrived_s + method.dispatcher.target_s)
            ahead_s = self._siblings_ahead_s(method, now_s, due_s)
        if (refusal := method.dispatcher.submit(request, now_s, ahead_s)) is not None:
            method.runner.refuse(refusal)

    def submit_step(self, name: str, step: Request, sequence: Batch, now_s: float) -> None:
        """A running sequence calls a method of its own service. A step cannot be cancelled."""
        method = self._methods[name]
        self.sequences.on_step(name, sequence, step, now_s)
        if method.dispatcher is None:
            self._start_unqueued(method, step, now_s)
        else:
            method.waiting_steps += 1
            method.dispatcher.submit_step(step)

    def on_first_item(self, name: str, sequence: Batch, now_s: float) -> None:
        cast(SequenceDispatcher, self._methods[name].dispatcher).on_first_item(sequence, now_s)

    def cancel(self, name: str, request: Request, now_s: float, has_left: bool = False) -> None:
        """Drop whatever of a request is still queued. `has_left` if its caller hung up on it."""
        if (dispatcher := self._methods[name].dispatcher) is not None:
            dispatcher.cancel(request, now_s, has_left)

    def borrower(self, name: str, request: Request) -> Hashable:
        """Any batch of a method that merges may use a loan, since the lender's may be behind it."""
        method = self._methods[name]
        if method.takes_slot and method.dispatcher is None:  # Any of its requests may, too.
            return name
        return name if method.merges else _SEQUENCES if method.runs_sequences else request

    def wait_for_slot(self, name: str, batch: Batch, start: Callable[[], object]) -> None:
        """For one item of a generator. `start` is called by `step`, once `batch` has a slot."""
        self._slot_waiters.append((batch, self.borrower(name, batch.pieces[0][0]), start))

    def finish(self, name: str, batch: Batch, now_s: float, elapsed_s: float) -> None:
        if (dispatcher := self._end(name, batch, now_s)) is not None:
            dispatcher.finish(batch, now_s, elapsed_s)

    def fail(
        self, name: str, batch: Batch, now_s: float, elapsed_s: float, out_of_memory: bool = False
    ) -> list[Request]:
        """The batch raised. Returns the requests that fail now; the others will run again."""
        if (dispatcher := self._end(name, batch, now_s)) is None:
            return [batch.pieces[0][0]]
        return dispatcher.fail(batch, now_s, elapsed_s, out_of_memory)

    def abandon(self, name: str, batch: Batch, now_s: float) -> None:
        """The batch is over, and nothing is to be learned or retried."""
        if (dispatcher := self._end(name, batch, now_s)) is not None:
            dispatcher.abandon(batch, now_s)

    def report_load(self, name: str, now_s: float) -> tuple[Load, bool]:
        """The load after a batch, and whether to tell every router, or only that batch's."""
        method = self._methods[name]
        assert method.dispatcher is not None
        load = method.dispatcher.load(now_s)
        if ahead_s := self._siblings_ahead_s(method, now_s, now_s + method.dispatcher.target_s):
            load = load._replace(backlog_s=load.backlog_s + ahead_s)
        if is_for_all := method.runs_sequences or now_s - method.broadcast_s >= BROADCAST_EVERY_S:
            method.broadcast_s = now_s
        return load, is_for_all

    def _has_slot_for_task(self, method: _Method) -> bool:
        if self._task_slots == self.slots.count or not method.takes_slot:
            return True
        held = self.slots.held_by_tasks()
        return len(held) < self._task_slots or method.name in held

    def _can_share(self, method: _Method, by_urgency: list[_Method]) -> bool:
        """Whether a method can run although no slot is free."""
        slots = self.slots
        if method.name in slots.offers and slots.can_borrow(method.name):
            return True
        if method.name not in slots.sharers or self._slot_waiters:
            return False
        # It could keep the slot for ever, so it starts no more while more urgent work waits.
        for other in by_urgency[: by_urgency.index(method)]:
            if other.takes_slot and other.dispatcher and other.dispatcher.is_waiting_for_slot:
                return False
        return True

    def _start_unqueued(self, method: _Method, request: Request, now_s: float) -> None:
        rows = request.rows
        batch = Batch([(request, 0, rows)], rows, rows, ReleaseReason.UNBATCHED, 0.0, now_s)
        self._unqueued.add(batch)
        if method.takes_slot:
            self.wait_for_slot(method.name, batch, lambda: method.runner.execute(batch))
        else:
            method.runner.execute(batch)

    def _start_waiters(self, most: int) -> None:
        slots, waiters, passed_over = self.slots, self._slot_waiters, []
        while most and waiters and (slots.free or slots.offers):
            batch, borrower, start = waiter = waiters.popleft()
            if slots.take(batch, borrower):
                most -= 1
                self._is_waiters_turn = False
                start()
            else:
                passed_over.append(waiter)
        waiters.extendleft(reversed(passed_over))

    def _end(self, name: str, batch: Batch, now_s: float) -> CorkDispatcher | None:
        """Free the batch's slot. Returns the dispatcher that made it, if one did."""
        self.slots.release(batch)
        if self.sequences.running:
            if batch in self.sequences.running:
                self.sequences.end(batch)
            elif batch.pieces[0][0].is_step:
                self.sequences.on_steps_done(name, batch, now_s)
        if batch in self._unqueued:
            self._unqueued.remove(batch)
            return None
        return self._methods[name].dispatcher

    def _siblings_ahead_s(self, method: _Method, now_s: float, due_s: float) -> float:
        """How long other methods' work will keep a new request, due then, from a slot."""
        if self.slots.free or not method.takes_slot:
            return 0.0
        ahead_s = 0.0
        for other in self._queued_methods:
            if other is not method and other.takes_slot and other.dispatcher is not None:
                ahead_s += other.dispatcher.backlog_before_s(now_s, due_s)
        return ahead_s / self.slots.count


def _urgency_s(method: _Method) -> float:
    assert method.dispatcher is not None
    return -math.inf if method.runs_sequences else method.dispatcher.urgency_s()
