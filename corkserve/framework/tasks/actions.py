"""What a caller may do with a task, by its id. HTTP and a service's own code both go through it."""

from __future__ import annotations

import re
from datetime import datetime, timezone
from typing import Any

from corkserve.configuration.conventions import conventions
from corkserve.exceptions import CorkserveException, InvalidArgument, NotFound, Overloaded
from corkserve.framework.codecs.base import Response
from corkserve.framework.tasks.records import Message
from corkserve.framework.tasks.store import (
    CANCELED,
    IN_PROGRESS,
    PENDING,
    UNENDED,
    NewTask,
    Task,
    TaskStore,
)

_ID = re.compile(r"[0-9a-f]{32}")


class TaskActions:
    """For one method. These block. To any caller but its owner, a task does not exist."""

    def __init__(self, store: TaskStore, method: str) -> None:
        self._store = store
        self._method = method
        self._pending = IN_PROGRESS if conventions().hides_pending_tasks else PENDING

    def submit(self, tasks: list[NewTask]) -> list[bool]:
        return self._store.add(self._method, tasks)

    def submit_one(self, task: NewTask) -> dict[str, Any]:
        return self.receipt(task, *self.submit([task]))

    def receipt(self, task: NewTask, had_room: bool) -> dict[str, Any]:
        if not had_room:
            raise Overloaded(
                f"{self._method} has as many pending tasks as api_server.tasks.max_pending allows. "
                "Try again, or raise that limit.",
                reason="task_queue_full",
            )
        return {"task_id": task.id, "status": self._pending}

    def status(self, owner: str, task_id: str) -> dict[str, Any]:
        task = self._find(owner, task_id)
        return {
            "task_id": task_id,
            "status": self._pending if task.status == PENDING else task.status,
            "created_at": _iso(task.created_s),
            "executed_at": _iso(task.started_s),
        }

    def response(self, owner: str, task_id: str) -> Response:
        if self._find_ended(owner, task_id).status == CANCELED:
            raise InvalidArgument(f"The task {task_id} was canceled, so it has no result.")
        return _unless_expired(self._store.response_of(self._method, owner, task_id)).response()

    def retry(self, owner: str, task_id: str) -> dict[str, Any]:
        self._find_ended(owner, task_id)
        request = _unless_expired(self._store.request_of(self._method, owner, task_id))
        return self.submit_one(NewTask.of(owner, request))

    def cancel(self, owner: str, task_id: str) -> bool:
        """False if it was canceled before."""
        if _ID.fullmatch(task_id) and self._store.cancel(self._method, owner, task_id):
            return True
        if (status := self._find(owner, task_id).status) != CANCELED:
            raise InvalidArgument(f"The task {task_id} has {status}, so it cannot be canceled.")
        return False

    def _find(self, owner: str, task_id: str) -> Task:
        task = self._store.find(self._method, owner, task_id) if _ID.fullmatch(task_id) else None
        if task is None:
            raise _not_found()
        return task

    def _find_ended(self, owner: str, task_id: str) -> Task:
        if (task := self._find(owner, task_id)).status in UNENDED:
            raise InvalidArgument(f"The task {task_id} is not completed yet.")
        return task


def _unless_expired(message: Message | None) -> Message:
    if message is None:
        raise _not_found()
    return message


def _not_found() -> CorkserveException:
    return NotFound("task_id not found")


def _iso(time_s: float | None) -> str | None:
    return None if time_s is None else datetime.fromtimestamp(time_s, timezone.utc).isoformat()
