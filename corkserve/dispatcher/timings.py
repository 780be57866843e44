"""The evidence behind the cost model: recent timings, averaged by size and octave of length.

Each cell ages by itself, so a size that has not run lately is not forgotten because another runs
all the time.
"""

from __future__ import annotations

from corkserve.dispatcher.records import NOTICEABLE_S
from corkserve.dispatcher.regression import PADDED, ROWS, TOTAL

MEMORY = 16
"""How many timings a moving mean covers."""

_SETTLED = 3  # timings after which a cell is evidence against a new one
_SMALL = 4  # rows
_LATELY = 4  # timings, as are the two below
_HALF_WEIGHT_AGE = 100
_OLDEST = 2000
_MOST_CELLS = 96

Key = tuple[int, int]
"""A size class and an octave of length."""


def size_class(rows: int) -> int:
    """Sizes up to 64 stand alone. Above, they are rounded up to one of 16 steps an octave."""
    if rows <= 64:
        return rows
    shift = (rows - 1).bit_length() - 5
    return (((rows - 1) >> shift) + 1) << shift


class Cell:
    """The mean terms and time of similar batches. With a `count` of 0 it is only a hint."""

    __slots__ = ("count", "seen", "surprised", "terms", "time_s")

    def __init__(self, terms: list[float], time_s: float, seen: int) -> None:
        self.terms = terms
        self.time_s = time_s
        self.seen = seen
        self.count = 0
        self.surprised = False

    @property
    def is_settled(self) -> bool:
        return self.count >= _SETTLED

    def unsettle(self) -> None:
        self.count = min(self.count, _SETTLED - 1)


class Timings:
    def __init__(self) -> None:
        self.cells: dict[Key, Cell] = {}
        self.clock = 0
        """How many timings have been offered, believed or not."""
        self._first: Cell | None = None  # of the first call, until a later one can stand in for it

    def record(self, key: Key, terms: list[float], elapsed_s: float) -> bool:
        """Add a timing. Returns whether it showed that the cell had held a stall."""
        cell = self.cells.get(key)
        was_stall = cell is not None and cell.time_s > 4 * elapsed_s + NOTICEABLE_S
        if cell is None or not cell.count or was_stall:
            cell = self.cells[key] = Cell(terms, elapsed_s, self.clock)
        cell.count = min(cell.count + 1, MEMORY)
        cell.seen = self.clock
        cell.surprised = False
        gain = 1 / cell.count
        cell.time_s += gain * (elapsed_s - cell.time_s)
        if terms != cell.terms:
            cell.terms = [a + gain * (b - a) for a, b in zip(cell.terms, terms, strict=True)]
        if self.clock == 1:
            self._first = cell
        return was_stall

    def retire_first(self, rows: int, elapsed_s: float) -> bool:
        """Drop the first call, which is slow by an unknown amount, if this timing can replace it.

        Returns whether it was dropped, which may leave no cell at all.
        """
        first = self._first
        if first is None or (rows > _SMALL * first.terms[ROWS] and elapsed_s >= first.time_s):
            return False
        self._first = None
        first.count = 0
        was_slow = first.time_s > elapsed_s + NOTICEABLE_S and rows > first.terms[ROWS]
        if not (was_slow or any(cell.count for cell in self.cells.values())):
            return False  # it stays as a hint of the curve's shape
        self.cells = {key: cell for key, cell in self.cells.items() if cell is not first}
        return True

    def rescale(self, factor: float) -> None:
        """The model has changed speed. What was known keeps only its shape."""
        for cell in self.cells.values():
            cell.time_s *= factor
            cell.count = 0
            cell.surprised = False

    def weaken_large_sizes(self) -> bool:
        """Halve the evidence on sizes above any that ran lately. Returns whether there was any."""
        cells = self.cells
        recent = [size for (size, _), cell in cells.items() if self.clock - cell.seen < _LATELY]
        largest = max(recent, default=None)
        untried = [key for key in cells if largest is not None and key[0] > largest]
        for key in untried:
            cells[key].count //= 2
            if not cells[key].count:
                del cells[key]
        return bool(untried)

    def forget_old(self) -> None:
        newest = sorted(self.cells.items(), key=lambda item: -item[1].seen)[:_MOST_CELLS]
        oldest = newest[0][1].seen - _OLDEST
        self.cells = {key: cell for key, cell in newest if cell.seen > oldest}

    def weight(self, cell: Cell) -> float:
        return (cell.count or 0.02) / (1 + (self.clock - cell.seen) / _HALF_WEIGHT_AGE)

    def knows(self, rows: int) -> bool:
        size = size_class(rows)
        return sum(cell.count for key, cell in self.cells.items() if key[0] == size) >= _SETTLED

    def allow(
        self, key: Key, terms: list[float], elapsed_s: float, slack: float, hints: bool
    ) -> bool:
        """Whether a timing is possible, within a factor of `slack`, given the others."""
        cell = self.cells.get(key)
        if cell and cell.count and cell.time_s / slack <= elapsed_s <= cell.time_s * slack:
            return True
        if cell and cell.is_settled:
            return False
        # More work never takes less time, nor more than in proportion.
        for other in self.cells.values():
            if other.count or hints:
                more = [terms[ROWS] / other.terms[ROWS], 1.0]
                if other.terms[PADDED]:
                    more.append(terms[PADDED] / other.terms[PADDED])
                if not min(more) / slack <= elapsed_s / other.time_s <= max(more) * slack:
                    return False
        return True

    def wasteful_length(self) -> float:
        """If some slow batch was mostly padding, the mean length of its rows. Otherwise 0."""
        for cell in self.cells.values():
            rows, total = cell.terms[ROWS], cell.terms[TOTAL]
            is_slow = rows > 2 * _SMALL and cell.time_s > 20 * NOTICEABLE_S
            if is_slow and cell.terms[PADDED] > 2 * total:
                return total / rows
        return 0.0

    def has_small_batch(self, longest: float) -> bool:
        """Whether a few rows no longer than that have been timed, the first call apart."""
        return any(
            cell.terms[ROWS] <= _SMALL and cell.terms[PADDED] <= cell.terms[ROWS] * longest
            for cell in self.cells.values()
            if cell.count and cell is not self._first
        )
