"""Finds the worker whose code is running. It imports none of the worker's modules at run time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from corkserve.runners.deployment import Deployment
    from corkserve.runners.description import RunnerDescription
    from corkserve.runners.worker.downstream import Downstream
    from corkserve.runners.worker.steps import Steps


class CurrentWorker(Protocol):
    """What the user's code may know of its worker."""

    runner: RunnerDescription
    index: int  # From 1.
    deployment: Deployment
    instance: Any  # None until `__init__` has returned.
    state: dict[str, Any]  # For the user's code, for as long as the worker lives.
    is_serving: bool
    steps: Steps | None  # None until the start-up hooks have run.

    def downstream(self, runner_name: str) -> Downstream | None:
        """The way to call a dependency, or this very worker."""


_of_context: ContextVar[CurrentWorker | None] = ContextVar("worker", default=None)
_of_process: CurrentWorker | None = None
is_warming_up = ContextVar("is_warming_up", default=False)  # The arguments are no caller's.


def current_worker() -> CurrentWorker | None:
    """None outside a server."""
    return _of_context.get() or _of_process


@contextlib.contextmanager
def as_current(worker: CurrentWorker, owns_process: bool) -> Iterator[None]:
    """A worker that owns its process is also current in threads that the user's code starts."""
    global _of_process
    if owns_process:
        _of_process = worker
    token = _of_context.set(worker)
    try:
        yield
    finally:
        _of_context.reset(token)
