"""Counters that cost one addition to update, and that any process of the server can read.

Each process writes doubles into a memory-mapped file of its own, and names them in an index beside
it. A scrape reads every file, so it asks nothing of a busy worker, and a dead worker's counts stay.
A process holds a lock on its file. A new one takes over the first unlocked file and counts on from
there, so restarts add no files. One thread writes each series.
"""

from __future__ import annotations

import fcntl
import itertools
import json
import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

# A "gauge" is summed over live processes; a "latest" is the largest value that any ever wrote.
Kind = Literal["counter", "gauge", "latest", "histogram"]

_PAGE_BYTES = 64 * 1024
_CELL_BYTES = 8


class Series(NamedTuple):
    names: tuple[str, ...]  # Every name under which it is exposed. With none, it is private.
    kind: Kind
    help: str
    labels: tuple[tuple[str, str], ...]
    bounds: tuple[float, ...]

    @property
    def cell_count(self) -> int:
        # A histogram has a count for each bound, one for what is above them all, and the sum.
        return len(self.bounds) + 2 if self.kind == "histogram" else 1


class Ledger:
    def __init__(self, folder: Path) -> None:
        for slot in itertools.count():
            self._file = os.open(folder / f"{slot}.values", os.O_RDWR | os.O_CREAT, 0o600)
            if _try_lock(self._file, fcntl.LOCK_EX):
                break
            os.close(self._file)
        self._index_path = folder / f"{slot}.index"
        self._offsets = dict(_read_index(self._index_path))
        self._pages: dict[int, memoryview[int]] = {}
        self._end = max(
            (o + s.cell_count * _CELL_BYTES for s, o in self._offsets.items()), default=0
        )
        for series in self._offsets:
            if series.kind == "gauge":
                self._cells(series)[0] = 0

    def series(
        self,
        names: str | tuple[str, ...],
        kind: Kind,
        help: str,
        labels: Mapping[str, str],
        bounds: Sequence[float] = (),
    ) -> memoryview[float]:
        """The cells of one series, to be updated in place."""
        names = (names,) if isinstance(names, str) else names
        series = Series(names, kind, help, tuple(labels.items()), tuple(bounds))
        if series not in self._offsets:
            size = series.cell_count * _CELL_BYTES
            if self._end % _PAGE_BYTES + size > _PAGE_BYTES:
                self._end += -self._end % _PAGE_BYTES
            self._offsets[series], self._end = self._end, self._end + size
            self._cells(series)  # The cells exist before a reader can learn of them.
            with self._index_path.open("a") as index:
                index.write(json.dumps([self._offsets[series], *series]) + "\n")
        return self._cells(series)

    def close(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)  # The maps hold the file open.
        os.close(self._file)

    def _cells(self, series: Series) -> memoryview[float]:
        page, start = divmod(self._offsets[series], _PAGE_BYTES)
        if page not in self._pages:
            if os.fstat(self._file).st_size < (page + 1) * _PAGE_BYTES:
                # Written, not truncated, so that a full disk is an error here and not SIGBUS later.
                os.pwrite(self._file, bytes(_PAGE_BYTES), page * _PAGE_BYTES)
            self._pages[page] = memoryview(
                mmap.mmap(self._file, _PAGE_BYTES, offset=page * _PAGE_BYTES)
            )
        return self._pages[page][start : start + series.cell_count * _CELL_BYTES].cast("d")


def read_ledgers(folder: Path, *, with_unnamed: bool = False) -> dict[Series, list[float]]:
    """Every series, combined over all processes."""
    totals: dict[Series, list[float]] = {}
    for index_path in sorted(folder.glob("*.index")):
        index = [each for each in _read_index(index_path) if each[0].names or with_unnamed]
        with index_path.with_suffix(".values").open("rb") as file:
            is_live = not _try_lock(file.fileno(), fcntl.LOCK_SH)
            cells = memoryview(file.read()).cast("d")
        for series, offset in index:
            if series.kind == "gauge" and not is_live:
                continue
            total = totals.setdefault(series, [0.0] * series.cell_count)
            for position in range(series.cell_count):
                pair = total[position], cells[offset // _CELL_BYTES + position]
                total[position] = max(pair) if series.kind == "latest" else sum(pair)
    return totals


def _read_index(path: Path) -> Iterator[tuple[Series, int]]:
    # The last line is empty, or still being written.
    for line in path.read_text().split("\n")[:-1] if path.exists() else ():
        offset, names, kind, help, labels, bounds = json.loads(line)
        yield Series(tuple(names), kind, help, tuple(map(tuple, labels)), tuple(bounds)), offset


def _try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
