"""How long a batch takes, learned from the batches that ran.

    curve = fixed + a * rows + b * total_length + rows * (c * longest + d * longest ** 2)
    time = curve * pace * correction[rows]

Timings are averaged in cells, one for each size and octave of length, and the curve is fitted to
the cells. So a size that has not run lately is not forgotten because another runs all the time.

- `pace` follows drift from batch to batch, between fits.
- A size whose cell lies clearly off the curve (a bucket, a cliff) gets a correction of its own.
- One timing that is far off is a stall or a compilation, and is ignored. Two in a row mean that
  the model has changed: the curve is scaled at once, and the old cells keep only its shape.
"""

from __future__ import annotations

import math
from bisect import bisect_left

from corkserve.dispatcher import regression
from corkserve.dispatcher.records import NOTICEABLE_S

_MEMORY = 16  # timings that a cell, the pace and the errors each average over
_SETTLED = 3  # timings after which a cell is evidence against a new one
_HALF_WEIGHT_AGE = 100  # batches
_LATELY = 4  # batches
_OLDEST = 2000  # batches after which an unused cell is forgotten
_MOST_CELLS = 96
_MODEL_TIME_PER_FIT_S = 0.1  # a fit takes about 0.2 ms, which this keeps negligible
_SHORTEST_S = 1e-7


def _size_class(rows: int) -> int:
    """Sizes up to 64 stand alone. Above, they are rounded up to one of 16 steps an octave."""
    if rows <= 64:
        return rows
    shift = (rows - 1).bit_length() - 5
    return (((rows - 1) >> shift) + 1) << shift


class _Cell:
    """The mean of recent batches of one size and length. A `count` of 0 means out of date."""

    __slots__ = ("count", "seen", "surprised", "terms", "time_s")

    def __init__(self, terms: list[float], time_s: float) -> None:
        self.terms = terms
        self.time_s = time_s
        self.count = 0
        self.seen = 0
        self.surprised = False


class CostModel:
    """Predicts a batch's time. `fixed_s + per_row_s * rows` is the line at the usual length."""

    def __init__(self, buckets: tuple[int, ...] = ()) -> None:
        self.buckets = buckets
        self.fixed_s = 0.0
        self.per_row_s = 0.0
        self.length_matters = False
        self.error = 0.0
        """The usual error of a prediction, as a share of it."""
        self.samples = 0
        self.trusted = False
        """Whether two timings have agreed. Until then no prediction refuses or holds."""
        self.largest_rows = 0
        """The largest batch that has been timed."""
        self.notable_sizes: tuple[int, ...] = buckets
        """Where time is not smooth in rows: the sizes that may be cheaper than a larger one."""
        self._cells: dict[tuple[int, int], _Cell] = {}
        self._coefficients = [0.0] * 5
        self._corrections: dict[int, float] = {}
        self._pace = 1.0
        self._noise = 0.0  # like `error`, but against a cell's own mean, so free of misfit
        self._usual_terms = [0.0] * 3  # the three length terms, for each row
        self._agreed = 0  # timings accepted since the model last changed
        self._fit_at = 0
        self._surprise: tuple[tuple[int, int], float] | None = None

    def use_buckets(self, buckets: tuple[int, ...]) -> None:
        self.buckets = self.notable_sizes = buckets

    def padded_rows(self, rows: int) -> int:
        """The bucket that `rows` are padded to."""
        buckets = self.buckets
        return buckets[bisect_left(buckets, rows)] if buckets and rows < buckets[-1] else rows

    def predict_s(self, rows: int, longest: int | None = None, total: int | None = None) -> float:
        """The time for a batch. Without `longest` its rows are of the usual length."""
        if self.buckets:
            rows = self.padded_rows(rows)
        if longest is None or not self.length_matters:
            time_s = self.fixed_s + self.per_row_s * rows
        else:
            total = rows * longest if total is None else total
            time_s = self.fixed_s + rows * self.padded_row_s(longest)
            time_s += self._pace * self._coefficients[regression.TOTAL] * total
        if self._corrections:
            time_s *= self._corrections.get(_size_class(rows), 1.0)
        return time_s

    def padded_row_s(self, longest: int) -> float:
        """What each row adds to a batch whose longest row is `longest`, whatever its own length."""
        _, row, _, padded, squared = self._coefficients
        return self._pace * (row + longest * (padded + longest * squared))

    def has_timed(self, rows: int) -> bool:
        """Whether this size has run often and lately enough to be known, not just inferred."""
        size = _size_class(rows)
        return sum(cell.count for key, cell in self._cells.items() if key[0] == size) >= _SETTLED

    def observe(self, rows: int, elapsed_s: float, longest: int = 0, total: int = 0) -> None:
        """Learn from one batch."""
        rows = self.padded_rows(rows)
        elapsed_s = max(elapsed_s, _SHORTEST_S)
        key = (_size_class(rows), longest.bit_length())
        terms = [1.0, rows, total, rows * longest, rows * longest * longest]
        self.samples += 1
        if self._cells:
            predicted_s = max(self.predict_s(rows, longest, total), _SHORTEST_S)
            miss = math.log(elapsed_s / predicted_s)
            if not self._accept(key, terms, elapsed_s, predicted_s, miss):
                return
            if abs(miss) > 0.2 and key not in self._cells and elapsed_s > NOTICEABLE_S:
                self._fit_at = 0  # new ground, and the curve was wrong about it
        self._record(key, terms, elapsed_s)
        if self._agreed >= self._fit_at:
            self._fit()
            spacing = min(max(8, int(_MODEL_TIME_PER_FIT_S / elapsed_s)), 128)
            self._fit_at = self._agreed + min(1 + self._agreed // 4, spacing)
        fixed, row, per_total, per_padded, per_squared = self._coefficients
        usual_total, usual_padded, usual_squared = self._usual_terms
        self.fixed_s = self._pace * fixed
        self.per_row_s = self._pace * (
            row + per_total * usual_total + per_padded * usual_padded + per_squared * usual_squared
        )

    def doubt(self) -> None:
        """Weaken the evidence about sizes above any that ran lately.

        A size that is thought too slow is never run, so a wrong belief about it would never end.
        """
        cells = self._cells
        recent = [size for (size, _), cell in cells.items() if self.samples - cell.seen < _LATELY]
        largest = max(recent, default=self.largest_rows)
        untried = [key for key in cells if key[0] > largest]
        for key in untried:
            cells[key].count //= 2
            if not cells[key].count:
                del cells[key]
        if untried:
            self.largest_rows = max(size for size, _ in cells)
            self._fit_at = 0

    def _accept(
        self,
        key: tuple[int, int],
        terms: list[float],
        elapsed_s: float,
        predicted_s: float,
        miss: float,
    ) -> bool:
        """Update the errors and the pace, and say whether the timing is to be believed."""
        cell = self._cells.get(key)
        tolerance = min(0.4 + 3 * self.error, 2.5)
        gain = 1 / min(self._agreed + 2, _MEMORY)
        if (cell and cell.count) or self._agreed >= _MEMORY:  # a miss on new ground is not noise
            self.error += gain * (min(abs(miss), tolerance) - self.error)
        previous, self._surprise = self._surprise, None
        if (
            abs(miss) <= tolerance
            or abs(elapsed_s - predicted_s) < NOTICEABLE_S
            or self._is_plausible(cell, terms, elapsed_s, math.exp(tolerance))
        ):
            if cell and cell.count >= _SETTLED:
                ratio = math.exp(max(-tolerance, min(miss, tolerance)))
                self._pace *= 1 + (ratio - 1) / _MEMORY
                self._noise += gain * (min(abs(elapsed_s / cell.time_s - 1), 1) - self._noise)
            return True

        if miss < 0 and self._agreed <= 2:  # what little came before was the slow start
            self._rescale(miss)
            return True
        if previous and previous[1] * miss > 0 and (previous[0] != key or self._settled(cell)):
            self._rescale(min(previous[1], miss, key=abs))
            self._agreed = 1
            return True
        self._surprise = (key, miss)
        if not self._settled(cell) and (miss < 0 or (cell and cell.surprised)):
            # No stall is quick, and one that comes twice at the same size is a cliff.
            if cell:
                cell.count = 0
            self._fit_at = 0
            return True
        if cell is None:  # remember the surprise in a cell that agrees with the curve
            cell = self._cells[key] = _Cell(terms, predicted_s)
            cell.seen = self.samples
        elif cell.surprised:
            cell.count = min(cell.count, _SETTLED - 1)
        cell.surprised = True
        return False

    @staticmethod
    def _settled(cell: _Cell | None) -> bool:
        return cell is not None and cell.count >= _SETTLED

    def _is_plausible(
        self, cell: _Cell | None, terms: list[float], elapsed_s: float, slack: float
    ) -> bool:
        """Whether a timing that the curve missed still agrees with the timings behind the curve."""
        if cell and cell.count and cell.time_s / slack <= elapsed_s <= cell.time_s * slack:
            return True
        if self._settled(cell):
            return False
        # More work never takes less time, nor more than in proportion.
        for other in self._cells.values():
            if other.count or self._agreed <= 2:
                more = [terms[regression.ROWS] / other.terms[regression.ROWS], 1.0]
                if other.terms[regression.PADDED]:
                    more.append(terms[regression.PADDED] / other.terms[regression.PADDED])
                if not min(more) / slack <= elapsed_s / other.time_s <= max(more) * slack:
                    return False
        return True

    def _rescale(self, miss: float) -> None:
        factor = math.exp(miss) * self._pace
        for cell in self._cells.values():
            cell.time_s *= factor
            cell.count = 0
            cell.surprised = False
        self._coefficients = [value * factor for value in self._coefficients]
        self._pace = 1.0
        self._agreed = self._fit_at = 0

    def _record(self, key: tuple[int, int], terms: list[float], elapsed_s: float) -> None:
        cell = self._cells.get(key)
        was_stall = cell is not None and cell.time_s > 4 * elapsed_s + NOTICEABLE_S
        if cell is None or not cell.count or was_stall:
            cell = self._cells[key] = _Cell(terms, elapsed_s)
            if was_stall:
                self._fit_at = 0
        cell.count = min(cell.count + 1, _MEMORY)
        cell.seen = self.samples
        cell.surprised = False
        gain = 1 / cell.count
        cell.time_s += gain * (elapsed_s - cell.time_s)
        if terms != cell.terms:
            cell.terms = [a + gain * (b - a) for a, b in zip(cell.terms, terms, strict=True)]
        self._agreed += 1
        self.trusted = self._agreed >= 2
        rows = int(terms[regression.ROWS])
        self.largest_rows = max(self.largest_rows, rows)
        if key[1]:
            gain = min(1.0, rows / min(self._agreed * rows, _MEMORY * max(rows, 8)))
            self._usual_terms = [
                usual + gain * (value / rows - usual)
                for usual, value in zip(self._usual_terms, terms[regression.TOTAL :], strict=True)
            ]

    def _fit(self) -> None:
        newest_first = sorted(self._cells.items(), key=lambda item: -item[1].seen)[:_MOST_CELLS]
        self._cells = {k: cell for k, cell in newest_first if self.samples - cell.seen < _OLDEST}
        cells = list(self._cells.values())
        times = [cell.time_s for cell in cells]
        weights = []
        for cell in cells:
            # Errors are relative, to a blend of cell and curve, so that no outlier rules.
            curve_s = min(max(self._curve_s(cell), cell.time_s / 2), cell.time_s * 2)
            age = (self.samples - cell.seen) / _HALF_WEIGHT_AGE
            weights.append((cell.count or 0.02) / (1 + age) / (curve_s * cell.time_s))
        with_length = len({octave for _, octave in self._cells}) > 1 and (
            sum(cell.count * (cell.time_s - 2 * NOTICEABLE_S) for cell in cells) > 0
        )
        # Padding can make a model many times slower, so it is presumed to until shown otherwise.
        suspect_padding = len(cells) <= 3 and any(
            cell.terms[regression.PADDED] > 2 * cell.terms[regression.TOTAL] for cell in cells
        )
        self._coefficients = regression.fit(
            [cell.terms for cell in cells],
            times,
            weights,
            with_length=with_length,
            suspect_padding=suspect_padding,
        )
        self.length_matters = any(self._coefficients[regression.TOTAL :])
        self._correct()

    def _curve_s(self, cell: _Cell) -> float:
        a, b, c, d, e = self._coefficients
        _, rows, total, padded, squared = cell.terms
        return a + b * rows + c * total + d * padded + e * squared

    def _correct(self) -> None:
        """Give each size that lies clearly off the curve a factor of its own."""
        if self.length_matters and not self.buckets:  # too few timings of each size to tell
            self._corrections, self.notable_sizes = {}, ()
            return
        tallies: dict[int, tuple[int, float]] = {}
        for (size, _), cell in self._cells.items():
            if cell.count:
                count, ratios = tallies.get(size, (0, 0.0))
                ratio = cell.time_s / max(self._curve_s(cell), _SHORTEST_S)
                tallies[size] = (count + cell.count, ratios + cell.count * ratio)
        self._corrections = {
            size: ratios / count
            for size, (count, ratios) in tallies.items()
            if count >= 2 and abs(ratios / count - 1) > 0.03 + 4 * self._noise / math.sqrt(count)
        }
        if self.buckets:
            return
        fixed, row = self._coefficients[: regression.TOTAL]
        known = {size for size, (count, _) in tallies.items() if count >= 2}
        for size, factor in list(self._corrections.items()):
            # A cheap size may lie on a step. Hoping that the next costs no more gets it tried.
            if factor < 1 and size < min(64, self.largest_rows) and size + 1 not in known:
                self._corrections[size + 1] = (
                    factor * (fixed + row * size) / (fixed + row * (size + 1))
                )
                known.add(size + 1)
        self.notable_sizes = tuple(sorted(known)) if self._corrections else ()
