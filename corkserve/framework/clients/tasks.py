"""Tasks, as the clients offer them. The names that BentoML's clients have mean the same here."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import anyio

_FIRST_POLL_S, _LONGEST_POLL_S = 0.02, 1.0


class TaskStatus(str, Enum):
    """Where a task is. It equals its text."""

    PENDING = "pending"
    IN_PROGRESS = "in_progress"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELED = "canceled"

    def __str__(self) -> str:
        return self.value


_UNENDED = TaskStatus.PENDING, TaskStatus.IN_PROGRESS


@dataclass(frozen=True)
class Task:
    """A task on a server. `client.method.task(id)` gives it again, in any process."""

    id: str
    _ask: Callable[[str, str], Any] = field(repr=False, compare=False)  # An action, and the id.

    def get_status(self) -> TaskStatus:
        return TaskStatus(self._ask("status", self.id)["status"])

    def get(self) -> Any:
        """The method's result. This raises its error, or `InvalidArgument` if it has not ended."""
        return self._ask("get", self.id)

    def wait(self, timeout: float | None = None) -> Any:
        """`get`, once the task has ended. After `timeout` seconds this raises `TimeoutError`."""
        pauses_s = _pauses_s(self.id, timeout)
        while self.get_status() in _UNENDED:
            time.sleep(next(pauses_s))
        return self.get()

    def cancel(self) -> None:
        self._ask("cancel", self.id)

    def retry(self) -> Task:
        """A new task with the same request. This one must have ended."""
        return Task(self._ask("retry", self.id)["task_id"], self._ask)


@dataclass(frozen=True)
class AsyncTask:
    """As `Task`, for `AsyncHTTPClient`."""

    id: str
    _ask: Callable[[str, str], Any] = field(repr=False, compare=False)

    async def get_status(self) -> TaskStatus:
        return TaskStatus((await self._ask("status", self.id))["status"])

    async def get(self) -> Any:
        return await self._ask("get", self.id)

    async def wait(self, timeout: float | None = None) -> Any:
        pauses_s = _pauses_s(self.id, timeout)
        while await self.get_status() in _UNENDED:
            await anyio.sleep(next(pauses_s))
        return await self.get()

    async def cancel(self) -> None:
        await self._ask("cancel", self.id)

    async def retry(self) -> AsyncTask:
        return AsyncTask((await self._ask("retry", self.id))["task_id"], self._ask)


@dataclass(frozen=True)
class TaskCalls:
    """What a method that is a task has as attributes. All but `submit` take a task's id."""

    submit: Callable[..., Any]
    task: Callable[[str], Task | AsyncTask]

    def get_status(self, task_id: str) -> Any:
        return self.task(task_id).get_status()

    def get(self, task_id: str) -> Any:
        return self.task(task_id).get()

    def cancel(self, task_id: str) -> Any:
        return self.task(task_id).cancel()

    def retry(self, task_id: str) -> Any:
        return self.task(task_id).retry()


def _pauses_s(task_id: str, timeout_s: float | None) -> Iterator[float]:
    end_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    pause_s = _FIRST_POLL_S
    while (left_s := end_s - time.monotonic()) > 0:
        yield min(pause_s, left_s)
        pause_s = min(1.5 * pause_s, _LONGEST_POLL_S)
    raise TimeoutError(f"The task {task_id} has not ended after {timeout_s:g} s. It goes on.")
