"""The tasks that wait. They have no deadline, are never refused, and use only the room left over.

Admission and the timeline do not see them, so a live request is judged as if they were not there.
That holds because tasks run only in these ways, each in a batch that is short enough for a live
request to wait for it and then run in time:

- by themselves, when no live request waits;
- in the free rows of the batch that empties the live queue, as far as that leaves it on time;
- if they cannot share that batch, before it, when it has the time, and never twice in a row.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable

from corkserve.dispatcher.curve import SURELY, Curve
from corkserve.dispatcher.pieces import count_rows, cut, fill, measure, rows_that_fit
from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.queue import Candidates, RequestQueue
from corkserve.dispatcher.retry import RetryPolicy
from corkserve.dispatcher.timeline import Timeline
from corkserve.dispatcher.types import DROPPED, LAST_PRIORITY, Piece, ReleaseReason, Request

# Of the time that a live request is allowed. It waits for one such batch and runs in the next, so
# a half would leave nothing for noise: test_live_requests_stay_on_time_beside_a_backlog.
_LONGEST_SHARE = 0.4
# Where even one task takes longer than that, it waits until no live request has come for this
# many times as long, and then takes the rows that add this little.
_QUIET = 10
_NEARLY_FREE = 1.25
_GROWTH = 2  # over the largest batch that has been timed
_AFTER_ANY_DEADLINE_S = 1e12

Plan = tuple[list[Piece], ReleaseReason]


class Backlog:
    """One method's waiting tasks, oldest first."""

    def __init__(
        self,
        live: RequestQueue,
        timeline: Timeline,
        retry: RetryPolicy,
        has_slot: Callable[[], bool],
    ) -> None:
        self._has_slot = has_slot
        self._live = live
        self._timeline = timeline
        self._retry = retry
        self._queue = RequestQueue()
        self._parts: deque[list[Piece]] = deque()  # of failed batches, to run again
        self._target_s = math.inf
        self._live_at_s = timeline.free_since_s
        self._has_passed = False

    @property
    def count(self) -> int:
        return self._queue.count + len(self._parts)

    @property
    def may_start(self) -> bool:
        return self.count > 0 and self._has_slot()

    @property
    def urgency_s(self) -> float:
        """Later than every live request's, and such that the oldest task of a worker goes first."""
        return _AFTER_ANY_DEADLINE_S + self._oldest().arrived_s if self.count else math.inf

    def push(self, task: Request, target_s: float) -> None:
        """`target_s` is the least time that a live request to this worker is allowed."""
        task.mark_submitted(math.inf, LAST_PRIORITY, False)
        self._queue.push(task)
        self._target_s = target_s

    def drop(self, task: Request) -> None:
        self._queue.drop(task)
        parts = (
            [piece for piece in part if piece[0].status is not DROPPED] for part in self._parts
        )
        self._parts = deque(filter(None, parts))

    def on_live_request(self, now_s: float) -> None:
        self._live_at_s = now_s

    def take_retries(self) -> None:
        """Take the tasks out of the parts of a failed batch, which go before every live request."""
        parts = self._retry.parts
        for _ in range(len(parts)):
            part = [piece for piece in parts.pop() if piece[0].status is not DROPPED]
            if tasks := [piece for piece in part if piece[0].is_task]:
                self._parts.appendleft(tasks)
            if others := [piece for piece in part if not piece[0].is_task]:
                parts.appendleft(others)

    def next_batch(self, policy: BatchPolicy, now_s: float) -> Plan | float:
        """A batch of tasks alone, or else when to ask again."""
        live, limit = self._live, self._retry.batch_limit
        head = self._oldest()
        if not policy.merge:
            if live.count:
                return math.inf
            self._queue.take(pieces := [(head, 0, head.rows)])
            return pieces, ReleaseReason.UNBATCHED
        curve = self._timeline.curves.of(head.group)
        longest_s = self._longest_s()
        if live.count:
            can_share = head.group in live.groups and not self._parts
            if can_share or self._has_passed or live.rows >= limit:
                return math.inf
            # The queue may double meanwhile.
            spare_s = live.earliest_due_s() - now_s - 2 * self._timeline.waiting_s()
            longest_s = min(longest_s, 2 * _LONGEST_SHARE * spare_s)
        if self._parts:
            pieces = cut(self._parts[0], limit, policy.split_requests)[0]
            least = pieces
        else:
            pieces = self._front(head.group, self._most_rows(curve), policy)
            least = cut(pieces, 1, policy.split_requests)[0]
        if (least_s := _run_s(curve, least)) > longest_s:
            quiet_at_s = math.inf if live.count else self._live_at_s + _QUIET * least_s
            if now_s < quiet_at_s:
                return quiet_at_s
            longest_s = _NEARLY_FREE * least_s
        self._has_passed = live.count > 0
        if self._parts:
            if rest := cut(self._parts.popleft(), limit, policy.split_requests)[1]:
                self._parts.appendleft(rest)
            return pieces, ReleaseReason.RETRY
        rows = _rows_within(pieces, curve, longest_s, policy)
        pieces = cut(pieces, rows, policy.split_requests)[0]
        is_full = self._queue.take(pieces) >= limit
        return pieces, ReleaseReason.FULL if is_full else ReleaseReason.NO_GAIN

    def fill_batch(self, pieces: list[Piece], policy: BatchPolicy, now_s: float) -> int:
        """Add tasks to a batch of live requests. Returns how many rows that adds."""
        self._has_passed, self._live_at_s, head = False, now_s, pieces[0][0]
        if self._live.count or head.is_step or head.group not in self._queue.groups:
            return 0
        curve, rows = self._timeline.curves.of(head.group), count_rows(pieces)
        if not policy.merge or (room := self._most_rows(curve) - rows) <= 0:
            return 0
        first = min((request for request, _, _ in pieces), key=lambda request: request.due_s)
        left_s = curve.latest_start_s(first.arrived_s, first.due_s, 0.0) - now_s
        longest_s = min(self._longest_s(), left_s / (1 + SURELY * curve.cost.error))
        # Newcomers wait for this batch and run in the next, and may be twice as many.
        longest_s = min(longest_s, 2 * self._longest_s() - curve.batch_s(2 * rows))
        longest_s = max(longest_s, _run_s(curve, pieces))  # Padding is room that costs nothing.
        tasks = self._front(head.group, room, policy)
        room = min(room, _rows_within([*pieces, *tasks], curve, longest_s, policy) - rows)
        if room <= 0 or count_rows(tasks := cut(tasks, room, policy.split_requests)[0]) > room:
            return 0
        pieces += tasks
        return self._queue.take(tasks)

    def _oldest(self) -> Request:
        return self._parts[0][0][0] if self._parts else self._queue.classes[0].requests[0]

    def _longest_s(self) -> float:
        return _LONGEST_SHARE * self._target_s

    def _most_rows(self, curve: Curve) -> int:
        limit = self._retry.batch_limit
        best = limit if curve.cost.length_matters else curve.batch_rows
        return max(1, min(best, _GROWTH * curve.cost.largest_rows))

    def _front(self, group: Hashable, rows: int, policy: BatchPolicy) -> list[Piece]:
        tasks = Candidates([self._queue.classes[0].groups[group]])
        return fill(tasks, rows, policy.split_requests)


def _run_s(curve: Curve, pieces: list[Piece]) -> float:
    shape = measure(pieces) if curve.cost.length_matters else ()
    return curve.batch_s(count_rows(pieces), *shape)


def _rows_within(pieces: list[Piece], curve: Curve, longest_s: float, policy: BatchPolicy) -> int:
    """How many rows from the front run in `longest_s` and within `max_batch_cost`. At least one."""
    cost, max_cost = curve.cost, policy.max_batch_cost or math.inf

    def fits(rows: int, longest: int, total: int) -> bool:
        shape = (longest, total) if cost.length_matters else ()
        is_small = cost.padded_rows(rows) * max(longest, 1) <= max_cost
        return is_small and curve.batch_s(rows, *shape) <= longest_s

    rows = count_rows(pieces)
    return rows if fits(rows, *measure(pieces)) else rows_that_fit(pieces, fits)
