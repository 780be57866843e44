"""How each route's requests ended lately, over all API servers.

A request that succeeds adds only to its counter. Once a second, and after a failure, each API
server copies the growth of its counters into rings of seconds, which any other can read.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from corkserve.exceptions import UnsupportedFeature
from corkserve.observability import PERIOD_S
from corkserve.observability.registry import RING_CELLS, MmapRegistry, Series
from corkserve.observability.snapshot import ErrorCount, Outcomes, RouteSecond
from corkserve.observability.tenants import OTHER

_MOST_ERROR_TYPES = 20  # Of one route or method in one process.
_LONGEST_NAME = 60
_ERRORS_SHOWN = 5

Outcome = Literal["succeeded", "failed", "refused", "invalid", "left"]


def outcome_of(status: int, error_type: str = "") -> Outcome:
    """`error_type` is that of the exception behind the status, unless that is `Overloaded`."""
    if (status == 503 and error_type) or (status, error_type) == (501, UnsupportedFeature.__name__):
        return "failed"
    if status < 400:
        return "succeeded"
    if status in (429, 503):
        return "refused"
    if status == 499:
        return "left"
    return "invalid" if status < 500 or status == 501 else "failed"  # 501: the wrong route.


def this_second() -> int:
    """A second is named by its end."""
    return math.floor(time.time()) + 1


class ErrorLabels:
    """Bounds the names of exception types, since code can make up classes."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def label(self, name: str) -> str:
        is_plain = name.isidentifier() and len(name) <= _LONGEST_NAME
        if is_plain and len(self._known) < _MOST_ERROR_TYPES:
            self._known.add(name)
        return name if name in self._known else OTHER


@dataclass(slots=True)
class _Followed:
    """A counter, and the ring that it gets once it has grown."""

    counter: memoryview[float]
    copied: float
    labels: dict[str, str]
    ring: memoryview[float] | None = None


class RouteRings:
    """One route's requests in each recent second, by status and type of exception."""

    def __init__(self, registry: MmapRegistry, route: str) -> None:
        self._registry, self._route = registry, route
        self._followed: list[_Followed] = []
        self._cleared_to = this_second()

    def follow(self, counter: memoryview[float], status: int, error_type: str = "") -> None:
        labels = {"route": self._route, "status": str(int(status)), "error_type": error_type}
        self._followed.append(_Followed(counter, counter[0], labels))

    def update(self, at: int) -> None:
        """Count what is new under the second `at`."""
        # One ahead, which a reader may reach before this process does.
        stale = range(self._cleared_to + 1, at + 2)[-RING_CELLS:]
        self._cleared_to = at + 1 if stale or at + 2 < self._cleared_to else self._cleared_to
        for each in self._followed:
            if each.ring is None and each.counter[0] > each.copied:
                each.ring = self._registry.series((), "ring", "Requests by second", each.labels)
            if each.ring is not None:
                for second in stale:
                    each.ring[second % RING_CELLS] = 0
                each.ring[at % RING_CELLS] += each.counter[0] - each.copied
                each.copied = each.counter[0]


def read_outcomes(
    totals: Mapping[Series, list[float]], at: int
) -> tuple[list[Outcomes], list[RouteSecond]]:
    """Each route's outcomes in the period that ends with `at`, and those of all by second."""
    counts: defaultdict[str, Counter[Outcome]] = defaultdict(Counter)
    errors: defaultdict[str, Counter[tuple[str, int]]] = defaultdict(Counter)
    seconds: defaultdict[int, Counter[str]] = defaultdict(Counter)
    last_failed: dict[str, int] = {}
    for route, status, error_type, second, count in _cells(totals, at):
        outcome = outcome_of(status)
        if not error_type:
            changes = {outcome: count}
        else:  # These requests are also in their status's ring.
            errors[route][error_type, status] += count
            actual = outcome_of(status, error_type)
            changes = {} if actual == outcome else {outcome: -count, actual: count}
        counts[route].update(changes)
        seconds[second].update(changes)
        if outcome == "failed":  # What is left over had no exception, as in a mounted app.
            errors[route]["", status] += -count if error_type else count
        if "failed" in changes:
            last_failed[route] = max(second, last_failed.get(route, 0))
    routes = [
        Outcomes(
            route,
            requests=each.total(),
            failed=each["failed"],
            refused=each["refused"],
            invalid=each["invalid"],
            left=each["left"],
            errors=commonest(errors[route]),
            last_failed_at=last_failed.get(route),
        )
        for route, each in sorted(counts.items())
    ]
    return routes, [RouteSecond(second, **each) for second, each in sorted(seconds.items())]


def commonest(errors: Counter[tuple[str, int]]) -> list[ErrorCount]:
    """The server's faults come before the callers'."""
    found = [ErrorCount(name, status, n) for (name, status), n in errors.items() if n > 0]
    return sorted(found, key=lambda each: (each.status < 500, -each.count))[:_ERRORS_SHOWN]


def _cells(
    totals: Mapping[Series, list[float]], at: int
) -> Iterator[tuple[str, int, str, int, int]]:
    for series, cells in totals.items():
        if series.kind == "ring":
            route, status, error_type = (value for _, value in series.labels)
            for second in range(at - PERIOD_S + 1, at + 1):
                if count := int(cells[second % RING_CELLS]):
                    yield route, int(status), error_type, second, count
