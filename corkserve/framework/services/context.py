"""`Context`: what a method can know of its request, and say about its response."""

from __future__ import annotations

from typing import Any

from corkserve.runners.worker.run import current_run
from corkserve.runners.worker.worker import current_worker


class Context:
    def __init__(self) -> None:
        self._run = current_run.get()
        worker = current_worker()
        self.state: dict[str, Any] = worker.state if worker else {}


def current_context() -> Context:
    return Context()
