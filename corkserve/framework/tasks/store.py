"""Every change to a task, each as one transaction. The methods block, so threads call them.

    pending ──claim──▶ in_progress ──settle──▶ completed or failed ──expire──▶ deleted
       ▲                   │
       └───────────────────┘  it was refused, its worker died, or its lease ran out

`cancel` ends a task in either of the first two states. An API server holds a lease on each task
that it has claimed, and only the holder can settle it. So a task may run twice, but has one result.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql

from corkserve.configuration.settings import TaskSettings
from corkserve.exceptions import InvalidArgument
from corkserve.framework.tasks.database import (
    LARGEST_BODY_BYTES,
    Database,
    requests,
    responses,
    tasks,
)
from corkserve.framework.tasks.records import Message

PENDING, IN_PROGRESS = "pending", "in_progress"
COMPLETED, FAILED, CANCELED = "completed", "failed", "canceled"
UNENDED = PENDING, IN_PROGRESS

# A server may be killed for any reason. After this many, a task is taken to be a possible cause.
_BLAMELESS_LOST_LEASES = 2
_MOST_EXPIRED = 5000  # In one transaction, which keeps every other writer waiting.

_task = tasks.c


class NewTask(NamedTuple):
    """A task that is to be stored."""

    id: str
    owner: str
    request: Message

    @classmethod
    def of(cls, owner: str, request: Message) -> NewTask:
        if len(request.body) > LARGEST_BODY_BYTES:
            text = f"The body is larger than a task can keep, {LARGEST_BODY_BYTES} bytes."
            raise InvalidArgument(text, error_code=413)
        return cls(secrets.token_hex(16), owner, request)


class Task(NamedTuple):
    """What a caller may know of its task."""

    status: str
    created_s: float
    started_s: float | None


class Claimed(NamedTuple):
    """A task that this server is to run."""

    id: str
    crashes: int
    request: Message


class Outcome(NamedTuple):
    """How a run ended. With `PENDING` it runs again: in its old place, or last after `delay_s`."""

    id: str
    status: str
    response: Message | None = None
    crashes: int = 0
    delay_s: float = 0.0

    @property
    def size_bytes(self) -> int:
        return len(self.response.body) if self.response else 0


class TaskStore:
    """One service's tasks, as one API server sees them. A method is named "Service.method"."""

    def __init__(self, database: Database, settings: TaskSettings, methods: Sequence[str]) -> None:
        self.database = database
        self._settings = settings
        self._now_s = database.now_s
        self._holder = secrets.token_hex(8)
        self._is_running = _task.method.in_(methods) & (_task.status == IN_PROGRESS)
        self._is_held = (_task.status == IN_PROGRESS) & (_task.holder == self._holder)

    def add(self, method: str, new: Sequence[NewTask]) -> list[bool]:
        """Returns whether there was room for each."""
        with self.database.writing() as connection:
            room = self._settings.max_pending - _count(connection, method, PENDING)
            if kept := new[: max(0, room)]:
                times = {"created_s": self._now_s, "held_until_s": self._now_s}
                connection.execute(
                    tasks.insert().values(method=method, status=PENDING, **times),
                    [
                        {"id": t.id, "owner": t.owner, "size_bytes": len(t.request.body)}
                        for t in kept
                    ],
                )
                bodies = [{"id": task.id, **task.request._asdict()} for task in kept]
                connection.execute(requests.insert(), bodies)
        return [place < room for place in range(len(new))]

    def find(self, method: str, owner: str, task_id: str) -> Task | None:
        query = sql.select(_task.status, _task.created_s, _task.started_s)
        with self.database.reading() as connection:
            row = connection.execute(query.where(self._is(method, owner, task_id))).first()
        return None if row is None else Task(*row)

    def request_of(self, method: str, owner: str, task_id: str) -> Message | None:
        return self._read(requests, self._is(method, owner, task_id))

    def response_of(self, method: str, owner: str, task_id: str) -> Message | None:
        return self._read(responses, self._is(method, owner, task_id))

    def cancel(self, method: str, owner: str, task_id: str) -> bool:
        """False if there is no such task that has not ended."""
        update = tasks.update().where(self._is(method, owner, task_id), _task.status.in_(UNENDED))
        expires_s = self._now_s + self._settings.keep_s
        with self.database.writing() as connection:
            return (
                connection.execute(update.values(status=CANCELED, expires_s=expires_s)).rowcount > 0
            )

    def claim(self, method: str, most: int, most_bytes: float) -> list[Claimed]:
        """Take the tasks that have waited longest. The last may go beyond `most_bytes`."""
        waiting = (
            sql.select(_task.id, _task.crashes, _task.size_bytes)
            .where(_task.method == method, _task.status == PENDING)
            .where(_task.held_until_s <= self._now_s)
            .order_by(_task.crashes, _task.held_until_s, _task.number)
            .with_for_update(skip_locked=True)
        )
        with self.database.writing() as connection:
            rows: list[Any] = []
            # Those that have seen a crash run one at a time, so that a second has one suspect.
            if not connection.scalar(
                sql.select(sql.exists().where(self._is_running, _task.crashes > 0))
            ):
                rows += connection.execute(waiting.where(_task.crashes > 0).limit(1)).all()
            rows += connection.execute(
                waiting.where(_task.crashes == 0).limit(most - len(rows))
            ).all()
            crashes = {}
            for task_id, count, size_bytes in rows:
                if most_bytes > 0:
                    crashes[task_id], most_bytes = count, most_bytes - size_bytes
            if not crashes:
                return []
            claim = tasks.update().where(_task.id.in_(crashes))
            connection.execute(
                claim.values(
                    status=IN_PROGRESS,
                    holder=self._holder,
                    held_until_s=self._now_s + self._settings.lease_s,
                    started_s=self._now_s,
                )
            )
            found = connection.execute(requests.select().where(requests.c.id.in_(crashes)))
            messages = {row.id: Message(row.head, row.body) for row in found}
        return [Claimed(task_id, count, messages[task_id]) for task_id, count in crashes.items()]

    def settle(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Returns those that count, which are of the tasks that this server still held."""
        with self.database.writing() as connection:
            query = sql.select(_task.id).where(_task.id.in_([each.id for each in outcomes]))
            held = set(connection.scalars(query.where(self._is_held).with_for_update()))
            counted = list({each.id: each for each in outcomes if each.id in held}.values())
            for status in (COMPLETED, FAILED):
                if ids := [each.id for each in counted if each.status == status]:
                    update = tasks.update().where(_task.id.in_(ids))
                    expires_s = self._now_s + self._settings.keep_s
                    connection.execute(update.values(status=status, expires_s=expires_s))
            if ended := [{"id": o.id, **o.response._asdict()} for o in counted if o.response]:
                connection.execute(responses.insert(), ended)
            for each in counted:
                if each.status == PENDING:
                    # In its old place, a task that is always refused would hold up all the rest.
                    place_s = self._now_s + each.delay_s if each.delay_s else _task.created_s
                    connection.execute(
                        tasks.update()
                        .where(_task.id == each.id)
                        .values(
                            status=PENDING,
                            held_until_s=place_s,
                            crashes=_task.crashes + each.crashes,
                        )
                    )
        return counted

    def renew(self, task_ids: Collection[str]) -> set[str]:
        """Extend the leases of these tasks, and return the ones that this server still holds."""
        is_own = self._is_held & _task.id.in_(task_ids)
        with self.database.writing() as connection:
            until_s = self._now_s + self._settings.lease_s
            connection.execute(tasks.update().where(is_own).values(held_until_s=until_s))
            return set(connection.scalars(sql.select(_task.id).where(is_own)))

    def free_abandoned(self) -> int:
        """Make the tasks whose leases have run out pending again. Returns how many there were."""
        is_suspect = sql.case((_task.lost_leases >= _BLAMELESS_LOST_LEASES, 1), else_=0)
        update = tasks.update().where(self._is_running, _task.held_until_s < self._now_s)
        update = update.values(
            status=PENDING,
            held_until_s=_task.created_s,
            lost_leases=_task.lost_leases + 1,
            crashes=_task.crashes + is_suspect,
        )
        with self.database.writing() as connection:
            return connection.execute(update).rowcount

    def expire(self) -> None:
        expired = sql.select(_task.number).where(_task.expires_s < self._now_s).limit(_MOST_EXPIRED)
        with self.database.writing() as connection:
            connection.execute(tasks.delete().where(_task.number.in_(expired)))

    def count(self, method: str, status: str) -> int:
        with self.database.reading() as connection:
            return _count(connection, method, status)

    def _is(self, method: str, owner: str, task_id: str) -> sql.ColumnElement[bool]:
        is_kept = _task.expires_s.is_(None) | (_task.expires_s >= self._now_s)
        return (_task.id == task_id) & (_task.method == method) & (_task.owner == owner) & is_kept

    def _read(self, table: sql.Table, which: sql.ColumnElement[bool]) -> Message | None:
        query = sql.select(table.c.head, table.c.body).join_from(tasks, table).where(which)
        with self.database.reading() as connection:
            row = connection.execute(query).first()
        return None if row is None else Message(*row)


def count_unended(database: Database) -> dict[str, int]:
    """By method, whichever service it belongs to."""
    query = sql.select(_task.method, sql.func.count()).where(_task.expires_s.is_(None))
    with database.reading() as connection:
        return {row[0]: row[1] for row in connection.execute(query.group_by(_task.method))}


def _count(connection: sql.Connection, method: str, status: str) -> int:
    query = sql.select(sql.func.count()).where(_task.method == method, _task.status == status)
    return connection.scalar(query) or 0
