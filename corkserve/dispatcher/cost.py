"""How long a batch takes, learned from the batches that ran.

    curve = fixed + a * rows + b * total_length + rows * (c * longest + d * longest ** 2)
    time = curve * pace * correction[rows]

The curve is fitted now and then to the cells of `Timings`.

- `pace` follows drift from batch to batch, between fits.
- A size whose cell lies clearly off the curve (a bucket, a cliff) gets a correction of its own.
- One timing that is far off is a stall or a compilation, and is ignored. Two in a row mean that
  the model has changed: the curve is scaled at once, and the old cells keep only its shape.
- If a smaller batch at once undoes that, the slow ones may have met a `Cliff`.
"""

from __future__ import annotations

import math
from bisect import bisect_left

from corkserve.dispatcher import regression
from corkserve.dispatcher.cliff import Cliff
from corkserve.dispatcher.records import NOTICEABLE_S
from corkserve.dispatcher.timings import MEMORY, Cell, Key, Timings, size_class

_YOUNG = 16  # timings
_MODEL_TIME_PER_FIT_S = 0.1  # a fit takes about 0.2 ms, which this keeps negligible
_SHORTEST_S = 1e-7


class CostModel:
    """Predicts a batch's time. `fixed_s + per_row_s * rows` is the line at the usual length."""

    def __init__(self, buckets: tuple[int, ...] = ()) -> None:
        self.buckets = buckets
        self.fixed_s = 0.0
        self.per_row_s = 0.0
        self.length_matters = False
        self.error = 0.0
        """The usual error of a prediction, as a share of it."""
        self.trusted = False
        """Whether two timings have agreed. Until then no prediction refuses or holds."""
        self.largest_rows = 0
        """The largest batch that has been timed."""
        self.needs_small_timing = False
        """Whether padding may be costing much, and no small, short batch has been timed to tell."""
        self.notable_sizes: tuple[int, ...] = buckets
        """Where time is not smooth in rows: the sizes that may be cheaper than a larger one."""
        self._timings = Timings()
        self._cliff = Cliff(self._timings)
        self._coefficients = [0.0] * 5
        self._corrections: dict[int, float] = {}
        self._pace = 1.0
        self._noise = 0.0  # like `error`, but against a cell's own mean, so free of misfit
        self._usual_terms = [0.0] * 3  # the three length terms, for each row
        self._agreed = 0  # timings accepted since the model last changed
        self._fit_at = 0
        self._surprise: tuple[Key, float] | None = None

    @property
    def samples(self) -> int:
        """How many timings have been observed."""
        return self._timings.clock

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
        if rows >= self._cliff.rows:
            time_s *= self._cliff.height
        elif self._corrections:
            time_s *= self._corrections.get(size_class(rows), 1.0)
        return time_s

    def padded_row_s(self, longest: int) -> float:
        """What each row adds to a batch whose longest row is `longest`, whatever its own length."""
        _, row, _, padded, squared = self._coefficients
        return self._pace * (row + longest * (padded + longest * squared))

    def has_timed(self, rows: int) -> bool:
        """Whether this size has run often and lately enough to be known, not just inferred."""
        return self._timings.knows(rows)

    def observe(self, rows: int, elapsed_s: float, longest: int = 0, total: int = 0) -> None:
        """Learn from one batch."""
        rows = self.padded_rows(rows)
        elapsed_s = max(elapsed_s, _SHORTEST_S)
        key = (size_class(rows), int(longest).bit_length())
        terms = [1.0, rows, total, rows * longest, rows * longest * longest]
        timings = self._timings
        timings.clock += 1
        if timings.retire_first(rows, elapsed_s):
            self._agreed = max(0, self._agreed - 1)
            self._fit_at = 0
            if timings.cells:  # so that this timing is not judged by the one it replaces
                self._fit()
                self._draw_line()
        if timings.cells:
            predicted_s = max(self.predict_s(rows, longest, total), _SHORTEST_S)
            miss = math.log(elapsed_s / predicted_s)
            if not self._accept(key, terms, elapsed_s, predicted_s, miss):
                return
            if abs(miss) > 0.2 and key not in timings.cells and elapsed_s > NOTICEABLE_S:
                self._fit_at = 0  # new ground, and the curve was wrong about it
        if timings.record(key, terms, elapsed_s):
            self._fit_at = 0
        self._agreed += 1
        self.trusted = self._agreed >= 2
        self.largest_rows = max(self.largest_rows, rows)
        if longest:
            gain = rows / min(self._agreed * rows, MEMORY * max(rows, 8))
            self._usual_terms = [
                usual + gain * (value / rows - usual)
                for usual, value in zip(self._usual_terms, terms[regression.TOTAL :], strict=True)
            ]
        if self._agreed >= self._fit_at:
            self._fit()
            spacing = min(max(8, int(_MODEL_TIME_PER_FIT_S / elapsed_s)), 128)
            self._fit_at = self._agreed + min(1 + self._agreed // 4, spacing)
        self._draw_line()

    def doubt(self) -> None:
        """Weaken the evidence about sizes above any that ran lately.

        A size that is thought too slow is never run, so a wrong belief about it would never end.
        """
        if self._timings.weaken_large_sizes():
            self.largest_rows = max(size for size, _ in self._timings.cells)
            self._fit_at = 0

    def _accept(
        self, key: Key, terms: list[float], elapsed_s: float, predicted_s: float, miss: float
    ) -> bool:
        """Update the errors and the pace, and say whether the timing is to be believed."""
        timings = self._timings
        cell = timings.cells.get(key)
        is_settled = cell is not None and cell.is_settled
        is_new_model = self._agreed <= 2
        tolerance = min(0.4 + 3 * self.error, 2.5)
        if self._cliff.rows < math.inf and self._cliff.is_changed_by(key, miss, tolerance):
            self._surprise, self._fit_at = None, 0
            return True
        gain = 1 / min(self._agreed + 2, MEMORY)
        if (cell and cell.count) or self._agreed >= MEMORY:  # a miss on new ground is not noise
            self.error += gain * (min(abs(miss), tolerance) - self.error)
        previous, self._surprise = self._surprise, None
        if (
            abs(miss) <= tolerance
            or abs(elapsed_s - predicted_s) < NOTICEABLE_S
            or timings.allow(key, terms, elapsed_s, math.exp(tolerance), hints=is_new_model)
        ):
            if cell and is_settled:
                ratio = math.exp(max(-tolerance, min(miss, tolerance)))
                self._pace *= 1 + (ratio - 1) / MEMORY
                self._noise += gain * (min(abs(elapsed_s / cell.time_s - 1), 1) - self._noise)
            return True

        if miss < 0 and is_new_model:  # what little came before was a slow start
            self._cliff.recovered(key[0])
            self._rescale(miss)
            return True
        if previous and previous[1] * miss > 0 and (previous[0] != key or is_settled):
            by_size_alone = miss > 0 and not self.length_matters
            self._cliff.slowed(min(previous[0][0], key[0]) if by_size_alone else 0)
            self._rescale(min(previous[1], miss, key=abs))
            self._agreed = 1
            return True
        self._surprise = (key, miss)
        if not is_settled and (miss < 0 or (cell and cell.surprised)):
            # No stall is quick, and one that comes twice at the same size is a cliff.
            if cell:
                cell.count = 0
            self._fit_at = 0
            return True
        if cell is None:  # remember the surprise in a cell that agrees with the curve
            cell = timings.cells[key] = Cell(terms, predicted_s, timings.clock)
        elif cell.surprised:
            cell.unsettle()
        cell.surprised = True
        return False

    def _rescale(self, miss: float) -> None:
        factor = math.exp(miss) * self._pace
        self._timings.rescale(factor)
        self._coefficients = [value * factor for value in self._coefficients]
        self._pace = 1.0
        self._agreed = self._fit_at = 0

    def _fit(self) -> None:
        timings = self._timings
        timings.forget_old()
        cells = self._cliff.cells_below()
        times = [cell.time_s for cell in cells]
        weights = []
        for cell in cells:
            # Errors are relative, to a blend of cell and curve, so that no outlier rules.
            curve_s = min(max(self._curve_s(cell), cell.time_s / 2), cell.time_s * 2)
            weights.append(timings.weight(cell) / (curve_s * cell.time_s))
        with_length = len({octave for _, octave in timings.cells}) > 1 and (
            sum(cell.count * (cell.time_s - 2 * NOTICEABLE_S) for cell in cells) > 0
        )
        # Padding can make a model many times slower, so it is presumed to until shown otherwise.
        length = timings.wasteful_length()
        suspect_padding = length > 0 and timings.clock <= _YOUNG
        self.needs_small_timing = length > 0 and not timings.has_small_batch(length)
        self._coefficients = regression.fit(
            [cell.terms for cell in cells],
            times,
            weights,
            with_length=with_length,
            suspect_padding=suspect_padding,
            had_padding=self._coefficients[regression.PADDED] > 0,
        )
        self.length_matters = any(self._coefficients[regression.TOTAL :])
        self._correct()
        cliff = self._cliff
        if cliff.rows < math.inf:
            cliff.measure(lambda cell: max(self._curve_s(cell), _SHORTEST_S))
            if cliff.height > 1 and not self.buckets:
                edge = int(cliff.rows) - 1
                self.notable_sizes = (*(size for size in self.notable_sizes if size < edge), edge)

    def _draw_line(self) -> None:
        fixed, row, per_total, per_padded, per_squared = self._coefficients
        usual_total, usual_padded, usual_squared = self._usual_terms
        self.fixed_s = self._pace * fixed
        self.per_row_s = self._pace * (
            row + per_total * usual_total + per_padded * usual_padded + per_squared * usual_squared
        )

    def _curve_s(self, cell: Cell) -> float:
        a, b, c, d, e = self._coefficients
        _, rows, total, padded, squared = cell.terms
        return a + b * rows + c * total + d * padded + e * squared

    def _correct(self) -> None:
        """Give each size that lies clearly off the curve a factor of its own."""
        if self.length_matters and not self.buckets:  # too few timings of each size to tell
            self._corrections, self.notable_sizes = {}, ()
            return
        tallies: dict[int, tuple[int, float]] = {}
        for (size, _), cell in self._timings.cells.items():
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
