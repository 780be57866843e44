"""Chooses a worker for each call."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

from corkserve.dispatcher.policy import BatchPolicy
from corkserve.dispatcher.records import Load

Worker = TypeVar("Worker", bound=Hashable)


class Router(Generic[Worker]):
    def __init__(self, policy: BatchPolicy) -> None:
        self._rows: dict[Worker, int] = {}
        self._loads: dict[Worker, Load] = {}

    def add(self, worker: Worker) -> None:
        self._rows.setdefault(worker, 0)

    def remove(self, worker: Worker) -> None:
        self._rows.pop(worker, None)
        self._loads.pop(worker, None)

    def pick(self, rows: int, now_s: float) -> Worker:
        worker = min(self._rows, key=self._rows.__getitem__)
        self._rows[worker] += rows
        return worker

    def done(self, worker: Worker, rows: int) -> None:
        if worker in self._rows:
            self._rows[worker] -= rows

    def report(self, worker: Worker, load: Load, now_s: float) -> None:
        self._loads[worker] = load
