"""A size from which on a model is many times slower, as when a batch no longer fits a cache.

Two slow batches look the same as a model that has slowed. If a smaller batch then runs at the old
speed, a cliff is suspected, and the next batch as large confirms or ends the suspicion. The curve
is then fitted below the cliff, and scaled by its height above.

Sizes above a cliff are avoided, so nothing would show that it has gone, or was only three stalls.
It is therefore put back under suspicion, after a wait that doubles each time.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from corkserve.dispatcher.timings import Cell, Key, Timings

_FIRST_PATIENCE = 8  # timings for each unit of height, since a higher cliff costs more to test


class Cliff:
    def __init__(self, timings: Timings) -> None:
        self.rows = math.inf
        """The smallest size that is, or may be, above the cliff."""
        self.height = 1.0
        """A factor on the curve. It is 1 while the cliff is only suspected."""
        self._timings = timings
        self._slowed_rows = 0
        self._patience = _FIRST_PATIENCE
        self._confirmed_at = 0

    def slowed(self, rows: int) -> None:
        """The whole curve was raised, by batches of at least `rows`."""
        self._slowed_rows = rows

    def recovered(self, rows: int) -> None:
        """A batch of `rows` has at once brought the curve down again."""
        if rows < self._slowed_rows:
            self.rows = min(self.rows, self._slowed_rows)
        self._slowed_rows = 0

    def is_changed_by(self, key: Key, miss: float, tolerance: float) -> bool:
        """Confirm, move or end the cliff, given the log of a timing's ratio to its prediction."""
        cells, size, is_confirmed = self._timings.cells, key[0], self.height > 1
        if size >= self.rows and miss + math.log(self.height) <= tolerance:
            if is_confirmed:
                self._forget_above()
            self.rows, self._patience = math.inf, _FIRST_PATIENCE
            return is_confirmed
        if size >= self.rows:
            is_news = not is_confirmed
        else:
            timed = (other for (other, _), cell in cells.items() if cell.count)
            is_news = miss > tolerance and not any(size <= other < self.rows for other in timed)
        if is_news:
            self.rows = min(self.rows, size)
            self._confirmed_at = self._timings.clock
            cells.pop(key, None)
        return is_news

    def cells_below(self) -> list[Cell]:
        """The cells to fit the curve to. Without any, there is no cliff."""
        cells = self._timings.cells
        if all(size >= self.rows for size, _ in cells):
            self.rows, self.height = math.inf, 1.0
        return [cell for (size, _), cell in cells.items() if size < self.rows]

    def measure(self, curve_s: Callable[[Cell], float]) -> None:
        """Set the height, against a curve that has just been fitted."""
        waited = self._timings.clock - self._confirmed_at
        if self.height > 1 and waited > self._patience * self.height:
            self._patience *= 2
            self._forget_above()
        above = (cell for (size, _), cell in self._timings.cells.items() if size >= self.rows)
        heights = [cell.time_s / curve_s(cell) for cell in above if cell.count]
        self.height = max(1.0, min(heights, default=1.0))

    def _forget_above(self) -> None:
        cells = self._timings.cells
        for key in [key for key in cells if key[0] >= self.rows]:
            del cells[key]
        self.height = 1.0
