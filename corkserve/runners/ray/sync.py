"""Syncs between the server and Ray's nodes what the processes of one host share through files.

Nodes get the workers' addresses, the changed settings and the pins of `latest`. They send metrics.
"""

from __future__ import annotations

import contextlib
import zlib
from pathlib import Path
from typing import NamedTuple

from corkserve.observability.metrics import LOAD_METRIC
from corkserve.observability.registry import MmapRegistry, Series, read_registries
from corkserve.runners import discovery
from corkserve.runners.deployment import METRICS_FOLDER
from corkserve.runners.files import write_atomically
from corkserve.runners.processes.plan import LIVE_CHANGES_FILE, USER_METRICS_FOLDER


def read_files(folder: Path) -> dict[str, bytes]:
    paths = (folder / name for name in (discovery.FILE, LIVE_CHANGES_FILE))
    return {path.name: path.read_bytes() for path in paths if path.exists()}


class Metrics(NamedTuple):
    """A copy of the metrics in an actor's folder."""

    series: dict[Series, list[float]]
    users: dict[str, bytes]  # `prometheus_client`'s files, which are mostly zeros, compressed.

    @classmethod
    def read(cls, folder: Path) -> Metrics:
        users = {}
        for path in (folder / USER_METRICS_FOLDER).glob("*.db"):
            with contextlib.suppress(FileNotFoundError):
                if (data := path.read_bytes()).strip(b"\0"):  # If all zeros, it is being made.
                    users[path.stem] = zlib.compress(data, 1)
        return cls(read_registries(folder / METRICS_FOLDER, with_unnamed=True), users)

    @property
    def load(self) -> float:
        return sum(cells[0] for series, cells in self.series.items() if LOAD_METRIC in series.names)


class MetricsSync:
    """One actor's metrics, kept in the server's folder as a worker on this host would keep them."""

    def __init__(self, folder: Path, users_folder: Path, actor_id: str) -> None:
        self._registry = MmapRegistry(folder / METRICS_FOLDER)
        self._users_folder = users_folder
        self._actor_id = actor_id
        self._last = Metrics({}, {})

    def update(self, metrics: Metrics) -> None:
        for series in self._last.series.keys() | metrics.series.keys():
            names, kind, text, labels, bounds = series
            cells = self._registry.series(names, kind, text, dict(labels), bounds)
            zeros = [0.0] * len(cells)
            before, now = self._last.series.get(series, zeros), metrics.series.get(series, zeros)
            for position, value in enumerate(now):
                if kind == "gauge":
                    cells[position] = value
                elif kind == "latest":
                    cells[position] = max(cells[position], value)
                else:  # Add the change, since the cell may hold the counts of an earlier actor.
                    cells[position] += value - before[position]
        for stem in self._last.users.keys() - metrics.users.keys():
            self._users_path(stem).unlink(missing_ok=True)
        for stem, data in metrics.users.items() - self._last.users.items():
            write_atomically(self._users_path(stem), zlib.decompress(data))
        self._last = metrics

    def forget_gauges(self) -> None:
        """Drop the gauges that count only while their process lives."""
        series = {key: cells for key, cells in self._last.series.items() if key.kind != "gauge"}
        users = {k: data for k, data in self._last.users.items() if not k.startswith("gauge_live")}
        self.update(Metrics(series, users))

    def close(self) -> None:
        self.forget_gauges()
        self._registry.close()

    def _users_path(self, stem: str) -> Path:
        return self._users_folder / f"{stem}-{self._actor_id}.db"  # Nodes share process ids.
