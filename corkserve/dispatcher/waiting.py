"""What a strategy is shown, and what it may answer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from corkserve.dispatcher.arrivals import Arrivals
from corkserve.dispatcher.cost import CostModel
from corkserve.dispatcher.queue import Lineup
from corkserve.dispatcher.records import ReleaseReason


class Release(NamedTuple):
    """Run a batch of at most `rows` now."""

    rows: int
    reason: ReleaseReason = ReleaseReason.WINDOW


class Hold(NamedTuple):
    """Wait, and be asked again at `until_s` or when something arrives."""

    until_s: float


class Waiting:
    """The requests that could share the next batch. Valid only during the call it is passed to."""

    __slots__ = ("_arrivals", "_free_since_s", "_lineup", "cost", "limit", "priority", "rows")

    def __init__(
        self,
        lineup: Lineup,
        limit: int,
        cost: CostModel,
        arrivals: Arrivals | None,
        free_since_s: float,
    ) -> None:
        self.rows = lineup.rows
        """How many rows wait, which may be more than fit."""
        self.limit = limit
        """The most rows that a batch may hold now."""
        self.priority = lineup.priority
        """That of the request that would lead the batch."""
        self.cost = cost
        self._lineup = lineup
        self._arrivals = arrivals
        self._free_since_s = free_since_s

    @property
    def oldest_s(self) -> float:
        """When the first of them arrived."""
        return self._lineup.oldest_s()

    def sizes(self) -> Iterator[int]:
        """The waiting rows of each request, in the order in which they would join the batch."""
        return (request._left for request in self._lineup.live())

    def worthwhile_wait_s(self, now_s: float) -> float:
        """How long the rows expected soon are worth waiting for. Zero if they are not."""
        rows, cost, arrivals = self.rows, self.cost, self._arrivals
        if arrivals is None or not arrivals.expected or rows >= self.limit:
            return 0.0
        each = rows / self._lineup.count
        most = min(self.limit, rows + round(arrivals.expected * each))
        alone_s = cost.predict_s(rows)
        # On a line each further row saves the fixed cost. Free room in a bucket or step saves more.
        saving_s, size = max(
            ((size * alone_s - rows * cost.predict_s(size)) / (size - rows), size)
            for size in (*cost.notable_sizes, most)
            if rows < size <= most
        )
        held_s = now_s - max(self._free_since_s, self.oldest_s)
        longest_s = min(saving_s, alone_s) - held_s
        worth_s = saving_s / self._lineup.count
        return arrivals.best_wait_s(now_s, (size - rows) / each, worth_s, longest_s)
