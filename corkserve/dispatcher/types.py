"""What goes into a dispatcher and what comes out. Times are seconds on one monotonic clock."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from enum import Enum
from typing import Any, NamedTuple

DEFAULT_PRIORITY = 5
"""The level of a request that gives none. 1 is the most urgent."""

LAST_PRIORITY = 100
"""Larger numbers count as this one, so that callers cannot create levels without end."""

TASK_PRIORITY = 999_999_999
"""Marks a task, with no deadline. The requests that a task makes have one, and are merely last."""

NOTICEABLE_S = 0.0005
"""Less than this is not worth a timer or an extra model call, whatever the model.

It is a fact about event loops, whose timers tick in milliseconds, and not about any workload.
"""

WORTH_PLANNING_S = 2 * NOTICEABLE_S
"""A model that is quicker than this is not waited for, and its batches are not rearranged."""

MEMORY = 16
"""How many batches a moving mean covers."""

TIMER_SLACK_S = 0.002
"""How late a wake-up may come."""


class RequestStatus(Enum):
    """Where a request is, as far as the dispatcher is concerned."""

    NEW = "not submitted yet"
    WAITING = "some or all of its rows are in the queue"
    DISPATCHED = "all of its rows have left in batches, which may yet be retried"
    DROPPED = "cancelled, refused or failed, so that no more of it may run"


# These are read for every request, and a global is quicker to read than a member of an Enum.
NEW, WAITING, DISPATCHED, DROPPED = RequestStatus


class Request:
    """One caller's rows. Submit it once, to one dispatcher.

    Only requests of equal `group` share a batch. `lengths` has one number for each row, in any
    unit. Under overload each `tenant` gets model time in proportion to its `weight`. `payload` is
    the driver's own. The methods are for the dispatcher to call.
    """

    __slots__ = (
        "_row_numbers",
        "account",
        "arrived_s",
        "deadline_s",
        "due_s",
        "group",
        "is_probe",
        "lengths",
        "level",
        "payload",
        "priority",
        "queue_timeout_s",
        "rows",
        "status",
        "tenant",
        "waiting_rows",
        "weight",
    )

    is_step = False
    """Whether a running sequence sent it. It is then never refused, split or run again."""

    # These are set when it is submitted.
    due_s: float
    """The earliest of its deadline, the latency target and the end of callers' patience."""
    level: int
    """Its priority in the queue, with defaults and limits applied."""
    is_probe: bool
    """Whether it runs even if it is predicted to miss the latency target."""
    waiting_rows: int
    _row_numbers: list[int] | None  # of the waiting rows, unless they are simply the last ones

    def __init__(
        self,
        rows: int,
        arrived_s: float,
        deadline_s: float = math.inf,
        priority: int = 0,
        group: Hashable = None,
        lengths: Sequence[int] | None = None,
        payload: Any = None,
        tenant: str = "",
        weight: float = 1.0,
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
        self.tenant = tenant
        self.weight = weight
        self.account = ""  # whose share its time counts as: usually its tenant's
        self.queue_timeout_s = 0.0  # asked for by the caller; only a strict queue applies it
        self.status = NEW

    @property
    def is_task(self) -> bool:
        return self.priority == TASK_PRIORITY and self.deadline_s == math.inf

    def mark_submitted(self, target_s: float, level: int, is_probe: bool) -> None:
        due_s = self.arrived_s + target_s
        self.due_s = due_s if due_s < self.deadline_s else self.deadline_s
        self.level = level
        self.is_probe = is_probe
        self.waiting_rows = self.rows
        self._row_numbers = None
        self.status = WAITING

    def charge_to(self, account: str) -> None:
        self.account = account

    def mark_due(self, due_s: float) -> None:
        self.due_s = due_s

    def mark_probe(self) -> None:
        self.is_probe = True

    def mark_demoted(self) -> None:
        self.level += 1

    def mark_dropped(self) -> None:
        self.status = DROPPED

    def mark_taken(self, start: int, stop: int) -> None:
        """Note that these rows have left in a batch."""
        waiting, taken = self.waiting_rows, stop - start
        if taken == waiting:
            self.status = DISPATCHED
        elif self._row_numbers is not None or start != self.rows - waiting:
            if self._row_numbers is None:
                self._row_numbers = list(self.next_rows(waiting))
            index = bisect_left(self._row_numbers, start)
            del self._row_numbers[index : index + taken]
        self.waiting_rows = waiting - taken

    def take_whole(self) -> Piece:
        """Take all of its rows for a batch. None has left before."""
        self.waiting_rows = 0
        self.status = DISPATCHED
        return self, 0, self.rows

    def next_rows(self, most: int) -> Sequence[int]:
        """The numbers of its first `most` waiting rows."""
        if self._row_numbers is not None:
            return self._row_numbers[:most]
        return range(self.rows - self.waiting_rows, self.rows)[:most]

    def next_pieces(self, rows: int) -> list[Piece]:
        """The fewest pieces that cover its first `rows` waiting rows."""
        if self._row_numbers is None:
            start = self.rows - self.waiting_rows
            return [(self, start, start + rows)]
        pieces: list[Piece] = []
        for row in self._row_numbers[:rows]:
            start = pieces.pop()[1] if pieces and pieces[-1][2] == row else row
            pieces.append((self, start, row + 1))
        return pieces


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
    OVER_SHARE = "over_share"
    PAST_PATIENCE = "past_patience"

    def __str__(self) -> str:
        return self.value


class Batch:
    """One model call. `pieces` are in the order to concatenate; a request may have several."""

    __slots__ = ("group", "padded_rows", "pieces", "predicted_s", "reason", "rows", "started_s")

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
        self.started_s = started_s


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
        if self.reason is RefusalReason.OVER_SHARE:
            return (
                "The worker is overloaded, and this place went to a tenant, an option or a size of "
                "request that has had less of the model's time."
            )
        budget_ms = max(0.0, request.due_s - request.arrived_s) * 1000
        if self.reason is RefusalReason.PAST_PATIENCE:
            return (
                "The worker is overloaded, and its callers have been hanging up sooner than this "
                "request could finish."
            )
        setting = (
            "max_latency_ms"
            if request.due_s < request.deadline_s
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
