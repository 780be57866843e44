"""How the two sides of a rollout compare: what API servers count, and what is shown."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections.abc import Mapping
from itertools import accumulate

from msgspec import Struct

from corkserve.observability.registry import MmapRegistry, Series

SIDES = ("stable", "canary")

_REQUESTS = "corkserve_rollout_requests_total"
_SECONDS = "corkserve_rollout_seconds_total"
_RETRIES = "corkserve_rollout_retries_total"
# From 0.1 ms to 10 minutes, 9% apart. They are too many to expose, so that series is private.
_BOUNDS_S = tuple(0.0001 * 2 ** (step / 8) for step in range(182))


class SideStatus(Struct):
    """What one side of a rollout has done."""

    models: list[str]  # As "name:version".
    requests: int = 0
    errors: int = 0  # Those with a 5xx status, whether or not their callers saw it.
    invalid: int = 0  # Those with a 4xx status.
    retries: int = 0  # Those that were also sent to the other side.
    latency_ms: dict[str, float] = {}  # Of those that succeeded: the mean, and by percentile.


class RestartChange(Struct):
    """A model of which a restarted server would not load the version that is served."""

    served: str  # As "name:version", as are the next.
    newer: list[str]  # A restart takes the first that is left. Empty if `served` was deleted.
    is_unwanted: bool  # A rollout has dropped one of those, or `served` was deleted.

    def what(self) -> str:
        if not self.newer:
            return f"{self.served} has been deleted, so no new worker and no restart can load it."
        return f"A restart would load {self.newer[0]}, the newest, and not {self.served}."

    def fix(self) -> str:
        if not self.newer:
            return "Import it again, or roll out a version that is saved."
        return f"To prevent that, run `corkserve models delete {' '.join(self.newer)}`."


class RolloutStatus(Struct):
    """The last rollout, under way or ended."""

    number: int
    state: str  # "loading", "serving", "promoted" or "rolled back".
    share: float
    max_error_rate: float
    stable: SideStatus
    canary: SideStatus
    reason: str = ""  # Why it was rolled back.
    restart_changes: list[RestartChange] = []  # Of the models whose rollouts have ended.

    def heading(self) -> str:
        """One or two sentences, for people."""
        new = ", ".join(self.canary.models)
        serves = f"gets {100 * self.share:g}% of the requests"
        verb = {"loading": "is loading", "serving": serves}.get(self.state, f"was {self.state}")
        return f"Rollout {self.number}: {new} {verb}. {self.reason}".rstrip()


class SideMetrics:
    """One API server's counts for one side."""

    def __init__(self, registry: MmapRegistry, labels: Mapping[str, str]) -> None:
        """`labels` have the rollout's number and the side."""
        counter = functools.partial(registry.series, kind="counter", labels=labels)
        self._ok, self._invalid, self._errors = (
            counter(_REQUESTS, help="Requests ended", labels={**labels, "outcome": outcome})
            for outcome in ("ok", "invalid", "error")
        )
        self._total_s = counter(_SECONDS, help="The time of the requests that succeeded")
        self.retries = counter(_RETRIES, help="Requests that were also sent to the stable side")
        self._times = registry.series((), "histogram", "Times in a rollout", labels, _BOUNDS_S)

    def count(self, status: int, duration_s: float) -> None:
        if status >= 400:
            (self._errors if status >= 500 else self._invalid)[0] += 1
        else:
            self._ok[0] += 1
            self._total_s[0] += duration_s
            self._times[bisect_left(_BOUNDS_S, duration_s)] += 1


def side_status(
    totals: Mapping[Series, list[float]], number: int, side: str, models: list[str]
) -> SideStatus:
    """`totals` are those of all registries, with the unnamed series."""
    status, wanted = SideStatus(models), {("rollout", str(number)), ("side", side)}
    total_s, ranks = 0.0, [0.0]
    for series, cells in totals.items():
        if not wanted <= set(series.labels):
            continue
        if series.names == (_REQUESTS,):
            outcome = dict(series.labels)["outcome"]
            status.requests += int(cells[0])
            status.errors += int(cells[0]) * (outcome == "error")
            status.invalid += int(cells[0]) * (outcome == "invalid")
        elif series.names == (_RETRIES,):
            status.retries = int(cells[0])
        elif series.names == (_SECONDS,):
            total_s = cells[0]
        else:
            ranks = list(accumulate(cells[: len(_BOUNDS_S)]))
    if count := ranks[-1]:
        status.latency_ms = {"mean": 1000 * total_s / count} | {
            f"p{p}": 1000 * _BOUNDS_S[bisect_left(ranks, count * p / 100)] for p in (50, 95, 99)
        }
    return status
