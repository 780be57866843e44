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
import operator
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from corkserve.observability import PERIOD_S
from corkserve.observability.logs import log

# A "gauge" is summed over live processes; a "latest" is the largest value that any ever wrote.
# A "shared" is a gauge that outlives its writers, since they all write the same cell.
# A "ring" is a gauge with a cell for each recent second, and a few to spare.
Kind = Literal["counter", "gauge", "latest", "shared", "histogram", "ring"]
RING_CELLS = PERIOD_S + 10

_ENDS_WITH_ITS_WRITER = ("gauge", "ring")
# Each page holds a descriptor. One has room for the rings of about 100 pairs of route and status.
_PAGE_BYTES = 256 * 1024
_CELL_BYTES = 8
_RESTORE_WAIT_S = 2.0


class Series(NamedTuple):
    """One metric with one set of labels. Its values are a few doubles, called cells."""

    names: tuple[str, ...]  # Every name under which it is exposed. With none, it is private.
    kind: Kind
    help: str
    labels: tuple[tuple[str, str], ...]
    bounds: tuple[float, ...]

    @property
    def cell_count(self) -> int:
        if self.kind == "ring":
            return RING_CELLS
        # A histogram has a count for each bound, one for what is above them all, and the sum.
        return len(self.bounds) + 2 if self.kind == "histogram" else 1

    @property
    def size_bytes(self) -> int:
        return self.cell_count * _CELL_BYTES


class MmapRegistry:
    """One process's series. It never raises: if the disk is full, it counts in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Series, int] = {}
        self._pages: dict[int, memoryview[int]] = {}
        self._unshared: dict[Series, memoryview[float]] = {}
        self._file = self._index = -1
        self._end = self._index_end = 0
        self._has_warned = False
        try:
            self._take_over_files()
        except OSError as error:
            self._warn(error)
            self.close()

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
        if series not in self._unshared:
            try:
                if series not in self._offsets:
                    self._add(series)
                return self._cells(self._offsets[series], series)
            except OSError as error:
                self._warn(error)
                self._unshared[series] = memoryview(bytearray(series.size_bytes)).cast("d")
        return self._unshared[series]

    def close(self) -> None:
        if self._file >= 0:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # The maps hold the file open.
            os.close(self._file)
        if self._index >= 0:
            os.close(self._index)
        self._file = self._index = -1

    def _take_over_files(self) -> None:
        wait_for_folder(self._folder)
        for number in itertools.count():
            values_path, index_path = registry_paths(self._folder, number)
            file = os.open(values_path, os.O_RDWR | os.O_CREAT, 0o600)
            if _try_lock(file, fcntl.LOCK_EX):
                break
            os.close(file)
        self._file = file
        self._index = os.open(index_path, os.O_RDWR | os.O_CREAT, 0o600)
        self._read_index(index_path.read_bytes())
        for series, offset in self._offsets.items():
            if series.kind in _ENDS_WITH_ITS_WRITER:
                self._cells(offset, series).cast("B")[:] = bytes(series.size_bytes)

    def _read_index(self, lines: bytes) -> None:
        """Learn of the series that other processes have written behind the known ones."""
        self._index_end += lines.rfind(b"\n") + 1
        for series, offset in _parse_index(lines):
            self._offsets[series] = offset
            self._end = max(self._end, offset + series.size_bytes)

    def _add(self, series: Series) -> None:
        offset = self._end
        if offset % _PAGE_BYTES + series.size_bytes > _PAGE_BYTES:
            offset += -offset % _PAGE_BYTES
        self._cells(offset, series)  # The cells exist before a reader can learn of them.
        line = f"{json.dumps([offset, *series])}\n".encode()
        _write(self._index, line, self._index_end)  # Over any line that was left unfinished.
        self._index_end += len(line)
        self._offsets[series], self._end = offset, offset + series.size_bytes

    def _cells(self, offset: int, series: Series) -> memoryview[float]:
        page, start = divmod(offset, _PAGE_BYTES)
        if page not in self._pages:
            size_bytes = os.fstat(self._file).st_size
            # Written, not truncated, so that a full disk is an error here and not SIGBUS later.
            _write(self._file, bytes(max((page + 1) * _PAGE_BYTES - size_bytes, 0)), size_bytes)
            self._pages[page] = memoryview(
                mmap.mmap(self._file, _PAGE_BYTES, offset=page * _PAGE_BYTES)
            )
        return self._pages[page][start : start + series.size_bytes].cast("d")

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Some of this process's metrics will be missing, since it cannot write to %s: %s. "
                "Give TMPDIR more room.",
                self._folder,
                error.strerror,
            )


def registry_paths(folder: Path, number: int | str) -> tuple[Path, Path]:
    """The paths of one registry's values and of its index."""
    return folder / f"{number}.values", folder / f"{number}.index"


def wait_for_folder(folder: Path) -> None:
    """If the folder has just been deleted, give the supervisor time to restore it."""
    ends_s = time.monotonic() + _RESTORE_WAIT_S
    while not folder.is_dir() and time.monotonic() < ends_s:
        time.sleep(_RESTORE_WAIT_S / 40)


def read_registries(folder: Path, *, with_unnamed: bool = False) -> dict[Series, list[float]]:
    """Every series, combined over all processes."""
    totals: dict[Series, list[float]] = {}
    for index, cells, is_live in _read_files(folder):
        for series, offset in index:
            first, count = offset // _CELL_BYTES, series.cell_count
            has_ended = not is_live and series.kind in _ENDS_WITH_ITS_WRITER
            if has_ended or not (series.names or with_unnamed) or first + count > len(cells):
                continue
            combine = max if series.kind == "latest" else operator.add
            total = totals.get(series) or [0.0] * count
            totals[series] = list(map(combine, total, cells[first : first + count]))
    return totals


def _read_files(folder: Path) -> list[tuple[list[tuple[Series, int]], memoryview[float], bool]]:
    """Each registry's index and cells, and whether its process is alive."""
    found = []
    try:
        for index_path in sorted(folder.glob("*.index")):
            index = list(_parse_index(index_path.read_bytes()))
            used_bytes = max((offset + each.size_bytes for each, offset in index), default=0)
            with index_path.with_suffix(".values").open("rb") as file:
                is_live = bool(index) and not _try_lock(file.fileno(), fcntl.LOCK_SH)
                data = memoryview(file.read(used_bytes))
            found.append((index, data[: len(data) - len(data) % _CELL_BYTES].cast("d"), is_live))
    except FileNotFoundError:  # They are being deleted. Part of a sum would look like a reset.
        return []
    return found


def _parse_index(index: bytes) -> Iterator[tuple[Series, int]]:
    for line in index.split(b"\n")[:-1]:  # The last is empty, or still being written.
        offset, names, kind, help, labels, bounds = json.loads(line)
        yield Series(tuple(names), kind, help, tuple(map(tuple, labels)), tuple(bounds)), offset


def _write(file: int, data: bytes, offset: int) -> None:
    """Write all of `data`. A disk that fills accepts part of one write, and fails the next."""
    while data:
        count = os.pwrite(file, data, offset)
        data, offset = data[count:], offset + count


def _try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
