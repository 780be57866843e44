"""Whose turn it is to lead a batch.

The most urgent request leads, with two exceptions so that nobody waits without end:

- after seven batches that passed over a less urgent level, the longest waiting level leads one;
- a request that fills batches by itself takes turns with the small requests behind it.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from corkserve.dispatcher.forecast import Forecast
from corkserve.dispatcher.queue import Level, Lineup, RequestQueue

_MOST_PASSES = 7
_MOST_REQUESTS_SEARCHED = 256
_MOST_GROUPS_SEARCHED = 64


class Turns:
    def __init__(self, queue: RequestQueue, forecast: Forecast, merge: bool) -> None:
        self._queue = queue
        self._forecast = forecast
        self._merge = merge
        self._passes = 0
        self._bulk_led = False

    def first(self, ceiling: int, now_s: float) -> Lineup:
        queue = self._queue
        level = queue.levels[0]
        if self._passes >= _MOST_PASSES and len(queue.levels) > 1:
            level = min(queue.levels[1:], key=lambda level: level.requests[0].arrived_s)
        head = level.requests[0]
        if self._bulk_led and head.rows >= max(2, ceiling) and level.count > 1:
            small = self._small_requests(level, ceiling, now_s)
            if small:
                return small
        return Lineup(queue, level, head.group)

    def others(self, first: Lineup) -> Iterator[Lineup]:
        """The groups that may be ready although the first is not."""
        seen = {first.head.group}
        for level in self._queue.levels:
            for group in islice(level.lanes, _MOST_GROUPS_SEARCHED):
                if group not in seen:
                    seen.add(group)
                    yield Lineup(self._queue, level, group)

    def led(self, lineup: Lineup, ceiling: int) -> None:
        """Note who led the batch that has just been taken from the queue."""
        levels = self._queue.levels
        passed_over = levels and levels[-1].priority > lineup.priority
        self._passes = self._passes + 1 if passed_over and self._passes < _MOST_PASSES else 0
        self._bulk_led = self._merge and lineup.head.rows >= max(2, ceiling)

    def _small_requests(self, level: Level, ceiling: int, now_s: float) -> Lineup | None:
        head, forecast = level.requests[0], self._forecast
        if now_s + forecast.backlog_s(now_s) + forecast.call_s(ceiling) > head._due_s:
            return None  # the large request cannot spare the time
        bulk = max(2, ceiling)
        behind = islice(level.requests, _MOST_REQUESTS_SEARCHED)
        small = [request for request in behind if request.rows < bulk and request._left]
        if not small:
            return None
        group = small[0].group
        return Lineup(self._queue, level, group, [r for r in small if r.group == group])
