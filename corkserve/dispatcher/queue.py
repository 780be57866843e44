"""The waiting requests: by priority, then by deadline, with a lane for each group.

A request stands in two lines, its level's (which says who is most urgent) and its lane's (which
says who may share a batch). Leaving is lazy: a request with no rows `_left` is skipped wherever it
is met, and the front of every line is kept alive. So no operation walks the queue.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from operator import attrgetter

from corkserve.dispatcher.records import DEFAULT_PRIORITY, LAST_PRIORITY, Piece, Request

_DUE = attrgetter("_due_s")
_PRIORITY = attrgetter("priority")
_DEAD_ALLOWED = 64


def level_of(priority: int) -> int:
    return min(priority, LAST_PRIORITY) if priority > 0 else DEFAULT_PRIORITY


class Line:
    """Requests in order of deadline, with a tally of those that still wait."""

    __slots__ = ("count", "requests", "rows")

    def __init__(self) -> None:
        self.requests: deque[Request] = deque()
        self.count = 0
        self.rows = 0

    def rows_before(self, due_s: float) -> int:
        """About how many rows would go before a request that is due then."""
        requests = self.requests
        if due_s >= requests[-1]._due_s:
            return self.rows
        return self.rows * bisect_right(requests, due_s, key=_DUE) // len(requests)

    def deduct(self, count: int, rows: int) -> None:
        self.count -= count
        self.rows -= rows
        if not self.count:
            self.requests.clear()
            return
        requests = self.requests
        while not requests[0]._left:
            requests.popleft()
        while not requests[-1]._left:
            requests.pop()
        if len(requests) > 2 * self.count + _DEAD_ALLOWED:  # let go of their payloads
            self.requests = deque(request for request in requests if request._left)


class Level(Line):
    """Everything that waits at one priority."""

    __slots__ = ("lanes", "priority")

    def __init__(self, priority: int) -> None:
        super().__init__()
        self.priority = priority
        self.lanes: dict[Hashable, Line] = {}


class RequestQueue:
    def __init__(self) -> None:
        self.levels: list[Level] = []  # most urgent first; none is empty
        self.count = 0
        self.rows = 0
        self.groups: dict[Hashable, int] = {}  # at how many levels each group has a lane
        self._by_priority: dict[int, Level] = {}

    def push(self, request: Request) -> None:
        priority = level_of(request.priority) if request.priority else DEFAULT_PRIORITY
        level = self._by_priority.get(priority)
        if level is None:
            level = self._by_priority[priority] = Level(priority)
        if not level.count:
            insort(self.levels, level, key=_PRIORITY)
        lane = level.lanes.get(request.group)
        if lane is None:
            lane = level.lanes[request.group] = Line()
            self.groups[request.group] = self.groups.get(request.group, 0) + 1
        if level.count and request._due_s < level.requests[-1]._due_s:
            insort(level.requests, request, key=_DUE)
            insort(lane.requests, request, key=_DUE)
        else:
            level.requests.append(request)
            lane.requests.append(request)
        rows = request._left = request.rows
        request._scattered = None
        self.count += 1
        self.rows += rows
        level.count += 1
        level.rows += rows
        lane.count += 1
        lane.rows += rows

    def take(self, pieces: list[Piece]) -> None:
        """Remove the rows of a batch."""
        first = pieces[0][0]
        count = rows = 0
        for request, start, stop in pieces:
            if request.priority != first.priority:
                self._deduct(first, count, rows)
                first, count, rows = request, 0, 0
            left = request._left
            taken = stop - start
            if taken == left:
                count += 1
            elif request._scattered is not None or start != request.rows - left:
                if request._scattered is None:
                    request._scattered = list(range(request.rows - left, request.rows))
                index = bisect_left(request._scattered, start)
                del request._scattered[index : index + taken]
            request._left = left - taken
            rows += taken
        self._deduct(first, count, rows)

    def drop(self, request: Request) -> None:
        """Remove whatever waits of a request, and let no more of it run."""
        request._dropped = True
        rows = request._left
        if rows:
            request._left = 0
            self._deduct(request, 1, rows)

    def move(self, request: Request, priority: int) -> None:
        """Give a request that has not started another priority."""
        level = self._by_priority[level_of(request.priority)]
        # Not lazily: once it waits again, its old place would come back to life.
        level.requests.remove(request)
        level.lanes[request.group].requests.remove(request)
        self._deduct(request, 1, request._left)
        request.priority = priority
        self.push(request)

    def _deduct(self, request: Request, count: int, rows: int) -> None:
        level = self._by_priority[level_of(request.priority)]
        group = request.group
        lane = level.lanes[group]
        self.count -= count
        self.rows -= rows
        lane.deduct(count, rows)
        level.deduct(count, rows)
        if not lane.count:
            del level.lanes[group]
            self.groups[group] -= 1
            if not self.groups[group]:
                del self.groups[group]
        if not level.count:
            self.levels.remove(level)

    def earliest_due_s(self) -> float:
        due_s = math.inf
        for level in self.levels:
            if level.requests[0]._due_s < due_s:
                due_s = level.requests[0]._due_s
        return due_s

    def rows_before(self, due_s: float) -> int:
        """About how many rows run before the last one that is due by `due_s` has."""
        rows = more_urgent = 0
        for level in self.levels:
            if level.requests[0]._due_s <= due_s:
                rows = more_urgent + level.rows_before(due_s)
            more_urgent += level.rows
        return rows

    def ahead_of(self, request: Request) -> tuple[int, int, int]:
        """What a newcomer would follow: rows of its group, rows of others, and their lanes."""
        priority = level_of(request.priority)
        own = others = lanes = 0
        for level in self.levels:
            if level.priority > priority:
                break
            due_s = request._due_s if level.priority == priority else math.inf
            lane = level.lanes.get(request.group)
            in_lane = lane.rows_before(due_s) if lane else 0
            own += in_lane
            other_lanes = len(level.lanes) - (lane is not None)
            if other_lanes:
                others += max(0, level.rows_before(due_s) - in_lane)
                lanes += other_lanes
        return own, others, min(lanes, others)


class Lineup:
    """The requests that may share the next batch, in the order in which they would join it.

    Iterating also yields requests that have left; `live` does not.
    """

    __slots__ = ("_lanes", "_promoted", "count", "head", "priority", "rows")
    is_blocked = False  # whether no newcomer could join, so that waiting is in vain

    def __init__(
        self, queue: RequestQueue, level: Level, group: Hashable, promoted: Iterable[Request] = ()
    ) -> None:
        lane = level.lanes[group]
        self.priority = level.priority
        self.head = lane.requests[0]
        self.rows = lane.rows
        self.count = lane.count
        self._lanes = [lane]
        self._promoted = dict.fromkeys(promoted) if promoted else None
        if self._promoted:
            self.head = next(iter(self._promoted))
        if queue.groups[group] > 1:
            for other in queue.levels:
                if other is not level and group in other.lanes:
                    self._lanes.append(other.lanes[group])
                    self.rows += other.lanes[group].rows
                    self.count += other.lanes[group].count

    def __iter__(self) -> Iterator[Request]:
        promoted = self._promoted
        if len(self._lanes) == 1 and not promoted:
            return iter(self._lanes[0].requests)
        in_order = chain.from_iterable(lane.requests for lane in self._lanes)
        if promoted:
            return chain(promoted, (request for request in in_order if request not in promoted))
        return in_order

    def live(self) -> Iterator[Request]:
        return (request for request in self if request._left)

    def oldest_s(self) -> float:
        return min([lane.requests[0].arrived_s for lane in self._lanes])

    def earliest_due_s(self) -> float:
        return min([lane.requests[0]._due_s for lane in self._lanes])

    def latest_due_s(self) -> float:
        return max([lane.requests[-1]._due_s for lane in self._lanes])
