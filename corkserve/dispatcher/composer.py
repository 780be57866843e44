"""Which of the waiting rows make up a batch, once a strategy has said that one should leave."""

from __future__ import annotations

import math
from itertools import islice

from corkserve.dispatcher.cost import CostModel
from corkserve.dispatcher.forecast import Forecast
from corkserve.dispatcher.lengths import similar_lengths
from corkserve.dispatcher.pieces import count_rows, cut, fill, measure, rows_that_fit
from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.queue import Lineup, level_of
from corkserve.dispatcher.records import NOTICEABLE_S, Piece, ReleaseReason, Request

_CLEARLY_CHEAPER = 0.95
_EXPLORING_SHARE = 0.005  # of the model's time, at most
_BATCHES_BETWEEN_EXPLORING = 8


class Composer:
    def __init__(
        self, policy: BatchPolicy, cost: CostModel, forecast: Forecast, rearranges: bool
    ) -> None:
        self._cost = cost
        self._forecast = forecast
        self._split = policy.split_requests
        self._whole_rows = policy.max_batch_size if policy.splits_only_oversize else 0
        self._cap = policy.max_batch_cost or math.inf
        self._rearranges = rearranges
        self._may_probe = rearranges  # once
        self._backlogged = 0  # batches that left rows behind, since the last exploration
        self._exploring_credit_s = 0.0

    def compose(
        self, lineup: Lineup, size: int, reason: ReleaseReason, now_s: float, keep_time: bool
    ) -> tuple[list[Piece], int, ReleaseReason]:
        """At most `size` rows, how many they are, and the reason for that.

        With `keep_time`, the batch is cut so that its first request is answered on time.
        """
        cost, forecast, head = self._cost, self._forecast, lineup.head
        wanted = min(size, lineup.rows)
        by_length = cost.length_matters and cost.trusted and head.lengths is not None
        split, is_in_order = self._split, False
        if self._whole_rows:  # Only the head is ever cut, so nothing may overtake it.
            split, is_in_order = split and head._left > self._whole_rows, True
        if cost.needs_small_timing and self._may_probe and wanted > 1:
            self._may_probe = False
            shortest = min(islice(lineup.live(), wanted), key=lambda r: max(r.lengths or [0]))
            pieces, rows = fill([head if is_in_order else shortest], 1, split)
            keep_time = False
            reason = ReleaseReason.EXPLORING
        elif by_length and self._rearranges and wanted > 1 and not is_in_order:
            pieces = similar_lengths(lineup, size, cost, forecast.overhead_s, split, self._cap)
            rows = count_rows(pieces)
            if rows < wanted:
                reason = ReleaseReason.SIMILAR_LENGTHS
        else:
            if self._rearranges and forecast.full_s > 2 * NOTICEABLE_S:
                wanted, reason = self._resize(lineup, wanted, reason)
            pieces, rows = fill(lineup, wanted, split)

        limit = rows
        if self._cap < math.inf:
            limit = rows_that_fit(pieces, self._is_within_cap)
            if limit < rows:
                reason = ReleaseReason.COST_LIMIT
        if keep_time and limit > 1 and (by_length or self._is_tight(head, now_s, limit)):
            time_s = self._time_left_s(head, now_s)
            if by_length:
                timely = limit
                if forecast.call_s(rows, *measure(pieces)) > time_s:
                    timely = rows_that_fit(pieces, lambda *shape: forecast.call_s(*shape) <= time_s)
            else:
                timely = self._rows_within(time_s, limit)
            timely = max(timely, head._left)  # cutting into the head would only delay it
            if timely < limit:
                limit, reason = timely, ReleaseReason.DEADLINE
        if limit < rows:
            pieces = cut(pieces, limit, split)[0]
            rows = count_rows(pieces)
        return pieces, rows, reason

    def _is_within_cap(self, rows: int, longest: int, total: int) -> bool:
        return self._cost.padded_rows(rows) * max(longest, 1) <= self._cap

    def _is_tight(self, head: Request, now_s: float, rows: int) -> bool:
        return now_s + self._forecast.safe_s > head._due_s or rows > 2 * self._cost.largest_rows

    def _time_left_s(self, request: Request, now_s: float) -> float:
        """How long a batch may be predicted to take, and still answer `request` on time."""
        forecast = self._forecast
        left_s = request._due_s - now_s - forecast.reply_s(request)
        return left_s / (1 + self._cost.error * (0.5 + forecast.strain))

    def _rows_within(self, time_s: float, most: int) -> int:
        """The largest batch of at most `most` rows that takes no longer than `time_s`."""
        call_s = self._forecast.call_s
        largest = self._cost.largest_rows
        if most > 2 * largest and self._cost.trusted:
            # Far beyond what has been timed, allow for a cost that is all per row.
            most = int(min(most, max(2 * largest, largest * time_s / call_s(largest))))
        if call_s(most) <= time_s:
            return most
        fits, too_many = 0, most
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            if call_s(middle) <= time_s:
                fits = middle
            else:
                too_many = middle
        return fits

    def laggards(self, lineup: Lineup, size: int, now_s: float) -> list[Request]:
        """The requests at the front that are better refused than served.

        A head that is short of time forces a small batch, which leaves the next head shorter of
        time still. That spiral is broken here, unless the queue can afford the small batch.
        """
        forecast, head = self._forecast, lineup.head
        most = min(size, lineup.rows, forecast.batch_rows)
        if now_s + forecast.safe_s <= head._due_s or self._cost.length_matters:
            return []
        best = self._rows_within(self._time_left_s(head, now_s), most)
        if best >= most or head._left >= most:
            return []
        rest_s = forecast.call_s(best) + forecast.drain_s(lineup.rows - best)
        if forecast.strain < 0.5 and now_s + rest_s <= lineup.latest_due_s():
            return []
        front = list(islice(lineup.live(), most))
        skip = skipped_rows = 0
        for index, request in enumerate(front):
            if request.priority != head.priority or lineup.rows - skipped_rows <= best:
                break
            time_s = self._time_left_s(request, now_s)
            rows = self._rows_within(time_s, min(most, lineup.rows - skipped_rows))
            if rows > best:
                best, skip = rows, index
            skipped_rows += request._left
        return front[:skip]

    def overtaken(self, lineup: Lineup, size: int, now_s: float) -> list[Request]:
        """Requests of other levels that would be late in this batch, if others can fill it.

        More urgent arrivals use up their time, and a batch is cut short only for its head.
        """
        forecast = self._forecast
        room = min(size, forecast.batch_rows)
        spare = lineup.rows - room
        if spare <= 0 or self._cost.length_matters:
            return []
        if now_s + forecast.safe_s <= lineup.earliest_due_s():
            return []
        run_s = forecast.call_s(room)
        late = []
        for request in lineup.live():
            may_go = request._left <= spare and level_of(request.priority) != lineup.priority
            if may_go and self._time_left_s(request, now_s) < run_s:
                late.append(request)
                spare -= request._left
            else:
                room -= request._left
                if room <= 0:
                    break
        return late

    def _resize(
        self, lineup: Lineup, rows: int, reason: ReleaseReason
    ) -> tuple[int, ReleaseReason]:
        """A smaller size than `rows`, if that is clearly cheaper or is worth a try."""
        if lineup.rows > rows:
            trial = self._size_to_explore(rows)
            if trial:
                return trial, ReleaseReason.EXPLORING
        if not self._cost.notable_sizes:
            return rows, reason
        call_s = self._forecast.call_s
        # Rows left behind ride with later arrivals if there will be any, else they need a call.
        flowing = lineup.rows > rows or (self._forecast.busy_share > 0.8 and lineup.count > 2)
        whole_s = call_s(rows)
        best, best_s = rows, min(whole_s * _CLEARLY_CHEAPER, whole_s - NOTICEABLE_S)
        for size in self._cost.notable_sizes:
            if size >= rows:
                break
            calls, rest = divmod(rows, size)
            if flowing or not rest:
                time_s = call_s(size) * rows / size
            else:
                time_s = call_s(size) * calls + call_s(rest)
            if time_s <= best_s:
                best, best_s = size, time_s
        return best, reason if best == rows else ReleaseReason.CHEAPER_SIZE

    def _size_to_explore(self, rows: int) -> int | None:
        """Under a backlog all batches are alike, which hides the rest of the curve."""
        call_s = self._forecast.call_s
        self._backlogged += 1
        self._exploring_credit_s += _EXPLORING_SHARE * call_s(rows)
        if self._backlogged % _BATCHES_BETWEEN_EXPLORING:
            return None
        self._exploring_credit_s = min(self._exploring_credit_s, call_s(rows))
        # Hardware likes round sizes: the power of two below, then the eighths above it.
        power = 1 << (rows - 1).bit_length() >> 1
        sizes = self._cost.buckets[::-1] or (power, power + power // 2, power // 2)
        for size in sizes:
            if rows <= 4 * size < 4 * rows and not self._cost.has_timed(size):
                loss_s = max(0.0, call_s(size) - call_s(rows) * size / rows)
                if loss_s > self._exploring_credit_s:
                    return None
                self._exploring_credit_s -= loss_s
                return size
        return None
