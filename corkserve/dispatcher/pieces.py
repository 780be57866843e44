"""Lists of pieces: measuring, filling and cutting them. Nothing here changes a request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from corkserve.dispatcher.records import Piece, Request


def count_rows(pieces: Iterable[Piece]) -> int:
    return sum(stop - start for _, start, stop in pieces)


def measure(pieces: Iterable[Piece]) -> tuple[int, int]:
    """The length of the longest row, and of all rows together. Both are 0 without lengths."""
    lengths: list[int] = []
    for request, start, stop in pieces:
        if request.lengths:
            lengths += request.lengths[start:stop]
    return max(lengths, default=0), sum(lengths)


def waiting_rows(request: Request, most: int) -> Sequence[int]:
    """The numbers of the request's first `most` rows that still wait."""
    if request._scattered is not None:
        return request._scattered[:most]
    return range(request.rows - request._left, request.rows)[:most]


def runs(request: Request, rows: Iterable[int]) -> list[Piece]:
    """The fewest pieces that cover some rising row numbers."""
    pieces: list[Piece] = []
    for row in rows:
        if pieces and pieces[-1][2] == row:
            pieces[-1] = (request, pieces[-1][1], row + 1)
        else:
            pieces.append((request, row, row + 1))
    return pieces


def fill(lineup: Iterable[Request], size: int, split: bool) -> tuple[list[Piece], int]:
    """Up to `size` rows from the front of `lineup`, and how many that is.

    Without `split`, the first request is taken whole whatever its size, and none is skipped.
    """
    pieces: list[Piece] = []
    room = size
    for request in lineup:
        left = request._left
        if not left:
            continue
        taken = left
        if left > room:
            if split:
                taken = room
            elif pieces:
                break
        if request._scattered is None:
            start = request.rows - left
            pieces.append((request, start, start + taken))
        else:
            pieces += runs(request, request._scattered[:taken])
        room -= taken
        if room <= 0:
            break
    return pieces, size - room


def cut(pieces: Sequence[Piece], rows: int, split: bool) -> tuple[list[Piece], list[Piece]]:
    """The first `rows` rows and the rest. Without `split`, whole pieces and at least one."""
    for index, (request, start, stop) in enumerate(pieces):
        if stop - start > rows:
            if split and rows:
                middle = start + rows
                return (
                    [*pieces[:index], (request, start, middle)],
                    [(request, middle, stop), *pieces[index + 1 :]],
                )
            return list(pieces[: index or 1]), list(pieces[index or 1 :])
        rows -= stop - start
    return list(pieces), []


def rows_that_fit(pieces: Iterable[Piece], fits: Callable[[int, int, int], bool]) -> int:
    """How many rows from the front satisfy `fits(rows, longest, total)`, but at least one."""
    rows = longest = total = 0
    for request, start, stop in pieces:
        for row in range(start, stop):
            length = request.lengths[row] if request.lengths else 0
            longest = max(longest, length)
            total += length
            if rows and not fits(rows + 1, longest, total):
                return rows
            rows += 1
    return rows
