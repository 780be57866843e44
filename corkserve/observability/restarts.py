"""Counts the processes that were started in place of one that died."""

from __future__ import annotations

import time
from collections.abc import Mapping

from corkserve.observability.registry import MmapRegistry, Series

_METRIC = "corkserve_worker_restarts_total"
_RESTARTED_AT = "When a process was last started in place of one that died"


class RestartMetrics:
    """How often one process was replaced, and when last."""

    def __init__(self, registry: MmapRegistry, labels: Mapping[str, str]) -> None:
        text = "Processes started in place of one that died"
        self._total = registry.series(_METRIC, "counter", text, labels)
        self._at = registry.series((), "latest", _RESTARTED_AT, labels)

    def count(self) -> None:
        self._at[0] = time.time()
        self._total[0] += 1


def read_restarts(totals: Mapping[Series, list[float]]) -> dict[str, tuple[int, float | None]]:
    """By a process's name, such as "Model:1", its restarts and the Unix time of the last."""
    times = {each.labels: cells[0] for each, cells in totals.items() if each.help == _RESTARTED_AT}
    return {
        _process_name(dict(series.labels)): (int(cells[0]), times.get(series.labels))
        for series, cells in totals.items()
        if _METRIC in series.names and cells[0]
    }


def _process_name(labels: Mapping[str, str]) -> str:
    name = "{runner_name}:{worker_index}".format_map(labels)
    return f"{name}@{labels['rollout']}" if "rollout" in labels else name
