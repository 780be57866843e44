"""A strict queue, for a strategy that asks for one by setting `rules`.

The usual queue bends its order for the common good. This one never does:

- a less urgent level waits for as long as a more urgent one has requests;
- no request is passed over, so a batch ends at the first one that cannot join it;
- each level has its own bound, and its own limit on how long a request waits.

Level n is the queue's priority 2n - 1, which leaves 2n for its requests that have been delayed.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from corkserve.dispatcher.buckets import whole_number
from corkserve.dispatcher.policy import milliseconds
from corkserve.dispatcher.queue import Line, Lineup, RequestQueue
from corkserve.dispatcher.records import LAST_PRIORITY, RefusalReason, Request
from corkserve.exceptions import ConfigurationError

MOST_LEVELS = LAST_PRIORITY // 2
_STALE_TIMEOUTS_ALLOWED = 64


@dataclass(frozen=True, kw_only=True)
class LevelRule:
    max_queue_size: int = 0
    """How many requests may wait, delayed ones included. 0 sets no bound."""
    timeout_ms: float = 0
    """How long one may wait to start. 0 sets no limit."""
    delay_on_timeout: bool = False
    """Whether it then goes behind the rest of its level, rather than being refused."""
    allow_shorter_timeout: bool = False
    """Whether a request's own `queue_timeout_s` counts, if it is below `timeout_ms`."""

    def __post_init__(self) -> None:
        whole_number("max_queue_size", self.max_queue_size, least=0)
        milliseconds("timeout_ms", self.timeout_ms, zero_allowed=True)


@dataclass(frozen=True)
class QueueRules:
    levels: Sequence[LevelRule]
    """From priority 1 on."""
    default_level: int = 1
    """For a request with no priority, or with one beyond the levels."""
    keeps_order: bool = False
    """Advice to routers: hand on the answers of several workers in the order of the requests."""

    def __post_init__(self) -> None:
        if not 1 <= self.default_level <= len(self.levels) <= MOST_LEVELS:
            raise ConfigurationError(
                f"There are {len(self.levels)} levels and default_level is {self.default_level}. "
                f"Give from 1 to {MOST_LEVELS} levels, and make one of them the default."
            )


class StrictQueue:
    """Applies `rules` to a queue, and takes the place of its `Turns`."""

    def __init__(
        self,
        rules: QueueRules,
        queue: RequestQueue,
        refuse: Callable[[Request, RefusalReason, float], None],
    ) -> None:
        self.rules = rules
        self._queue = queue
        self._refuse = refuse
        self._timeouts: list[tuple[float, int, Request, LevelRule]] = []  # a heap
        self._serials = itertools.count()

    def enrol(self, request: Request, now_s: float) -> bool:
        """Give a newcomer its level and its timeout. False if that level is full."""
        levels = self.rules.levels
        is_known = 1 <= request.priority <= len(levels)
        level = request.priority if is_known else self.rules.default_level
        rule = levels[level - 1]
        request.priority = 2 * level - 1
        if rule.max_queue_size:
            own = (each for each in self._queue.levels if (each.priority + 1) // 2 == level)
            if sum(each.count for each in own) >= rule.max_queue_size:
                return False
        if timeout_s := rule.timeout_ms / 1000:
            if rule.allow_shorter_timeout and 0 < request.queue_timeout_s < timeout_s:
                timeout_s = request.queue_timeout_s
            heapq.heappush(self._timeouts, (now_s + timeout_s, next(self._serials), request, rule))
        return True

    def expire(self, now_s: float) -> float:
        """Refuse or delay the requests that have waited too long. Returns when the next will."""
        timeouts = self._timeouts
        if len(timeouts) > 2 * self._queue.count + _STALE_TIMEOUTS_ALLOWED:  # let go of payloads
            timeouts[:] = sorted(entry for entry in timeouts if entry[2]._left)
        while timeouts:
            expires_s, _, request, rule = timeouts[0]
            is_waiting = request._left == request.rows  # once part of it has run, so does the rest
            if is_waiting and expires_s > now_s:
                return expires_s
            heapq.heappop(timeouts)
            if is_waiting and rule.delay_on_timeout:
                self._queue.move(request, request.priority + 1)
            elif is_waiting:
                self._refuse(request, RefusalReason.TIMED_OUT, now_s)
        return math.inf

    def first(self, ceiling: int, now_s: float) -> Lineup:
        return StrictLineup(self._queue, ceiling)

    def others(self, first: Lineup) -> Iterator[Lineup]:
        return iter(())

    def led(self, lineup: Lineup, ceiling: int) -> None:
        """Nothing is owed to those who were passed over."""


class StrictLineup(Lineup):
    """The front of the queue, up to the first request that differs or does not fit."""

    __slots__ = ("is_blocked",)

    def __init__(self, queue: RequestQueue, ceiling: int) -> None:
        self.priority = queue.levels[0].priority
        self.head = head = queue.levels[0].requests[0]
        self.is_blocked = False
        front, rows = Line(), 0
        for request in itertools.chain.from_iterable(level.requests for level in queue.levels):
            if not request._left:
                continue
            if rows and (rows + request._left > ceiling or request.group != head.group):
                self.is_blocked = True
                break
            front.requests.append(request)
            rows += request._left
        self.rows, self.count = rows, len(front.requests)
        self._lanes, self._promoted = [front], None

    def oldest_s(self) -> float:
        return min(request.arrived_s for request in self)

    def earliest_due_s(self) -> float:
        return min(request._due_s for request in self)
