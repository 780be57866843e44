"""What one method did in one worker in each second of the period that the status page shows.

A busy method's history holds only a part of a second, so it is sampled as each second ends.
"""

from __future__ import annotations

import math
import time
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import starmap
from operator import itemgetter
from typing import Any

from corkserve.observability import PERIOD_S
from corkserve.observability.history import BatchRecord, History, Report, percentiles, some_waits
from corkserve.observability.outcomes import ErrorLabels, commonest
from corkserve.observability.snapshot import Period, Second

_SAMPLED = 32  # Of one second's batches, and of its items.
_STEPS_PER_E = 50  # Times are rounded to within 1%, so that equal ones are kept once.
_TIMES = ("latency_ms", "first_item_ms", "between_items_ms")

# By field of `Period`, how often each value was seen.
_Counts = defaultdict[str, defaultdict[Any, float]]


class PeriodHistory:
    """The seconds in which a method did anything, each with a sample of its times."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._seconds: deque[tuple[Second, _Counts]] = deque()
        self._totals = _no_counts()  # Of those seconds, so that a report is quick.
        self._labels = ErrorLabels()
        self._errors: Counter[tuple[str, int]] = Counter()  # In this second.
        self._began_s = time.monotonic()

    def add_error(self, error_type: str, status: int) -> None:
        self._errors[self._labels.label(error_type), status] += 1

    def end_second(self, second: Second) -> None:
        for each in self._sampled(second):
            self._seconds.append(each)
            _add(self._totals, each[1])
        # A report adds the second that has not ended. The length holds if the clock is set back.
        seconds, oldest = self._seconds, second.at + 2 - PERIOD_S
        while seconds and (seconds[0][0].at < oldest or len(seconds) > PERIOD_S):
            _add(self._totals, seconds.popleft()[1], -1)
        self._errors.clear()
        self._began_s = time.monotonic()

    def add_to(self, report: Report, present: Second) -> None:
        """`present` is the second that has not ended."""
        activity, samples = report
        latest, totals = self._sampled(present), _no_counts()
        totals.update((name, values.copy()) for name, values in self._totals.items())
        for _, counts in latest:
            _add(totals, counts)
        activity.timeline = [second for second, _ in (*self._seconds, *latest)]
        activity.period = Period(
            errors=commonest(Counter({key: int(n) for key, n in totals["errors"].items()})),
            timings=[(rows, _ms(step), n) for (rows, step), n in totals["timings"].items()],
        )
        for name in _TIMES:
            samples[f"period.{name}"] = [(_ms(step), n) for step, n in totals[name].items()]

    def _sampled(self, second: Second) -> list[tuple[Second, _Counts]]:
        """Nothing for an idle second."""
        second.failed = self._errors.total()
        seen = second.requests, second.failed, second.refused, second.calls, second.items
        if not (any(seen) or second.queued or second.running):
            return []
        history, counts = self._history, _no_counts()
        counts["errors"].update(self._errors)
        records, weight = self._sample(history.batches, second.calls)
        for batch in starmap(BatchRecord, records):
            counts["timings"][batch.rows, _step(batch.elapsed_s)] += weight
            for wait_s, share in some_waits(batch):
                counts["latency_ms"][_step(wait_s + batch.elapsed_s)] += share * weight
        for name, items, total in (
            ("first_item_ms", history.first_items, second.requests),
            ("between_items_ms", history.later_items, second.items),
        ):
            records, weight = self._sample(items, total)
            for _, time_s in records:
                counts[name][_step(time_s)] += weight
        return [(second, counts)]

    def _sample(self, records: deque[Any], total: int) -> tuple[list[Any], float]:
        """Some of this second's, and how many each stands for. There were about `total`."""
        new = list(records)[bisect_right(records, self._began_s, key=itemgetter(0)) :]
        some = new[:: math.ceil(len(new) / _SAMPLED) or 1]
        count = max(total, len(new)) if len(new) == records.maxlen else len(new)
        return some, count / (len(some) or 1)


def combine_periods(reports: Sequence[Report]) -> Period:
    errors: Counter[tuple[str, int]] = Counter()
    periods = [activity.period for activity, _ in reports]
    for period in periods:
        errors.update({(each.type, each.status): each.count for each in period.errors})
    return Period(
        commonest(errors),
        [timing for period in periods for timing in period.timings],
        *(percentiles(reports, f"period.{name}") for name in _TIMES),
    )


def _no_counts() -> _Counts:
    return defaultdict(lambda: defaultdict(float))


def _add(totals: _Counts, counts: _Counts, sign: int = 1) -> None:
    for name, values in counts.items():
        total = totals[name]
        for value, count in values.items():
            total[value] += sign * count
            if total[value] < 0.5:  # Each count is at least 1, so this is a rounding error.
                del total[value]


def _step(time_s: float) -> int:
    return round(_STEPS_PER_E * math.log(max(1000 * time_s, 0.001)))


def _ms(step: int) -> float:
    return round(math.exp(step / _STEPS_PER_E), 4)
