"""What goes into a dispatcher and what comes out. Times are seconds on one monotonic clock."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from enum import Enum
from typing import Any, NamedTuple

DEFAULT_PRIORITY = 5
"""The level of a request that gives none. 1 is the most urgent."""

LAST_PRIORITY = 100
"""Larger numbers count as this one, so that callers cannot create levels without end."""

NOTICEABLE_S = 0.0005
"""Less than this is not worth a timer or an extra model call, whatever the model.

It is a fact about event loops, whose timers tick in milliseconds, and not about any workload.
"""

TIMER_SLACK_S = 0.002
"""How late a wake-up may come."""


class Request:
    """One caller's rows. Submit it once, to one dispatcher.

    Only requests of equal `group` share a batch. `lengths` has one number for each row, in any
    unit. `payload` is the driver's own. Names with an underscore belong to the dispatcher.
    """

    __slots__ = (
        "_dropped",
        "_due_s",
        "_left",
        "_scattered",
        "arrived_s",
        "deadline_s",
        "group",
        "lengths",
        "payload",
        "priority",
        "queue_timeout_s",
        "rows",
    )

    _due_s: float  # the earlier of the deadline and the target
    _scattered: list[int] | None  # the rows that wait, once they are not simply the last `_left`

    def __init__(
        self,
        rows: int,
        arrived_s: float,
        deadline_s: float = math.inf,
        priority: int = 0,
        group: Hashable = None,
        lengths: Sequence[int] | None = None,
        payload: Any = None,
    ) -> None:
        if rows < 1:
            raise ValueError(f"A request needs at least one row, not {rows}.")
        self.rows = rows
        self.arrived_s = arrived_s
        self.deadline_s = deadline_s
        self.priority = priority
        self.group = group
        self.lengths = lengths
        self.payload = payload
        self.queue_timeout_s = 0.0  # its caller's wish, which only a strict queue may grant
        self._left = 0  # how many rows wait in the queue
        self._dropped = False  # cancelled, refused or failed: no more of it may run


Piece = tuple[Request, int, int]
"""A request, and the start and stop of some of its rows."""


class ReleaseReason(str, Enum):
    """Why a batch left when it did, at the size that it had."""

    FULL = "full"
    NO_GAIN = "no_gain"
    DEADLINE = "deadline"
    PRIORITY = "priority"
    WINDOW = "window"
    PREFERRED_SIZE = "preferred_size"
    CHEAPER_SIZE = "cheaper_size"
    SIMILAR_LENGTHS = "similar_lengths"
    COST_LIMIT = "cost_limit"
    EXPLORING = "exploring"
    RETRY = "retry"
    UNBATCHED = "unbatched"

    def __str__(self) -> str:
        return self.value


class RefusalReason(str, Enum):
    """Why a request will not run."""

    QUEUE_FULL = "queue_full"
    PREDICTED_LATE = "predicted_late"
    SHED = "shed"
    DISPLACED = "displaced"
    TIMED_OUT = "timed_out"

    def __str__(self) -> str:
        return self.value


class Batch:
    """One model call. `pieces` are in the order to concatenate; a request may have several."""

    __slots__ = ("_started_s", "group", "padded_rows", "pieces", "predicted_s", "reason", "rows")

    def __init__(
        self,
        pieces: list[Piece],
        rows: int,
        padded_rows: int,
        reason: ReleaseReason,
        predicted_s: float,
        started_s: float,
    ) -> None:
        self.pieces = pieces
        self.rows = rows
        self.padded_rows = padded_rows
        self.group = pieces[0][0].group
        self.reason = reason
        self.predicted_s = predicted_s
        self._started_s = started_s


class Refusal(NamedTuple):
    """A request that will not run, or run further. `retry_after_s` is the predicted backlog."""

    request: Request
    reason: RefusalReason
    retry_after_s: float

    @property
    def detail(self) -> str:
        """A sentence for the caller, which names the setting behind the refusal."""
        request = self.request
        if self.reason is RefusalReason.QUEUE_FULL:
            return "The queue is full (max_queue_size)."
        if self.reason is RefusalReason.DISPLACED:
            return "The queue is full (max_queue_size), and a more urgent request took this place."
        if self.reason is RefusalReason.TIMED_OUT:
            return "Request timeout expired: it waited longer than its queue policy allows."
        budget_ms = max(0.0, request._due_s - request.arrived_s) * 1000
        setting = (
            "max_latency_ms"
            if request._due_s < request.deadline_s
            else "its deadline (X-Deadline-Ms or traffic.timeout)"
        )
        verb = "can no longer" if self.reason is RefusalReason.SHED else "is not expected to"
        return f"The request {verb} finish within the {budget_ms:.0f} ms allowed by {setting}."


class Decision(NamedTuple):
    """Run `batch` if there is one, answer `refusals`, and ask again by `wake_at_s` if it is set."""

    batch: Batch | None
    refusals: Sequence[Refusal]
    wake_at_s: float | None


class Load(NamedTuple):
    """A worker's report to the routers."""

    backlog_s: float
    """The predicted time to finish what runs and waits. Add sibling methods' work to it."""
    rows: int
    """The rows that run and wait."""
    open_rows: int
    """How many rows wait in a batch that has room for more."""
    batch_rows: int
    """The size of a full batch."""
    fixed_s: float
    per_row_s: float
    gather_s: float
    """How long a free worker is expected to hold its next batch open."""
