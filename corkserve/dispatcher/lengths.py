"""Choosing rows of similar length, for a model that pays for padding.

The rows at the front of the queue are sorted by length and cut into the batches with the least
predicted total time. Only the batch that holds the most urgent row runs; the rest are planned again
next time, with whatever has come since.
"""

from __future__ import annotations

from operator import itemgetter

from corkserve.dispatcher.cost import CostModel
from corkserve.dispatcher.pieces import runs, waiting_rows
from corkserve.dispatcher.queue import Lineup
from corkserve.dispatcher.records import NOTICEABLE_S, Piece, Request

_MOST_ROWS_PLANNED = 256

# Rows that stay together: their length, their place in the queue, their request, their numbers.
_Item = tuple[int, int, Request, range]


def similar_lengths(
    lineup: Lineup, size: int, cost: CostModel, overhead_s: float, split: bool, cap: float
) -> list[Piece]:
    """The batch of the head's first row: at most `size` rows, and `cap` rows x longest."""
    window = max(size, min(max(4 * size, 64), _MOST_ROWS_PLANNED))
    items = sorted(_front(lineup, window, split))
    call_s = max(cost.fixed_s + overhead_s, NOTICEABLE_S)
    starts = _cheapest_cuts(items, size, cost, call_s, cap)

    head = min(range(len(items)), key=lambda index: items[index][1])
    stop = len(items)
    while starts[stop] > head:
        stop = starts[stop]
    chosen: dict[Request, list[int]] = {}
    for _, _, request, rows in sorted(items[starts[stop] : stop], key=itemgetter(1)):
        chosen.setdefault(request, []).extend(rows)
    return [piece for request, rows in chosen.items() for piece in runs(request, rows)]


def _front(lineup: Lineup, window: int, split: bool) -> list[_Item]:
    items: list[_Item] = []
    for request in lineup.live():
        lengths = request.lengths
        if split:
            for row in waiting_rows(request, window):
                items.append(
                    (lengths[row] if lengths else 0, len(items), request, range(row, row + 1))
                )
        else:
            items.append((max(lengths or [0]), len(items), request, range(request.rows)))
        window -= request._left
        if window <= 0:
            break
    return items


def _cheapest_cuts(
    items: list[_Item], size: int, cost: CostModel, call_s: float, cap: float
) -> list[int]:
    """For each `stop`, where the last batch starts in the cheapest cutting of `items[:stop]`."""
    row_s = [cost.padded_row_s(item[0]) for item in items]
    counts = [len(item[3]) for item in items]
    padded_rows = cost.padded_rows if cost.buckets else None
    best_s = [0.0]
    starts = [0]
    for last, (longest, _, _, _) in enumerate(items):
        each_s = row_s[last]
        rows = 0
        least_s, least_start = float("inf"), last
        for start in range(last, -1, -1):
            inside = rows
            rows += counts[start]
            padded = padded_rows(rows) if padded_rows else rows
            if inside and (rows > size or padded * longest > cap):
                break
            total_s = best_s[start] + call_s + padded * each_s
            if total_s <= least_s:
                least_s, least_start = total_s, start
            elif not padded_rows and total_s > least_s + call_s:
                break  # shorter rows only waste more: they are better off in a call of their own
        best_s.append(least_s)
        starts.append(least_start)
    return starts
