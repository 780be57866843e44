"""What goes into a dispatcher and what comes out. Times are seconds on one monotonic clock."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from enum import Enum
from typing import Any, NamedTuple

DEFAULT_PRIORITY = 5
"""The level of a request that gives none. 1 is the most urgent."""


class Request:
    """One caller's rows. Submit it once, to one dispatcher."""

    __slots__ = (
        "_taken",
        "arrived_s",
        "deadline_s",
        "group",
        "lengths",
        "payload",
        "priority",
        "rows",
    )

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
        self.rows = rows
        self.arrived_s = arrived_s
        self.deadline_s = deadline_s
        self.priority = priority
        self.group = group
        self.lengths = lengths
        self.payload = payload
        self._taken = 0


class ReleaseReason(str, Enum):
    """Why a batch left when it did."""

    FULL = "full"
    NO_GAIN = "no_gain"


class RefusalReason(str, Enum):
    """Why a request will not run."""

    QUEUE_FULL = "queue_full"
    DEADLINE = "deadline"


class Batch:
    """One model call: `pieces` are (request, start_row, stop_row), in the order to concatenate."""

    __slots__ = ("group", "padded_rows", "pieces", "predicted_s", "reason", "rows")

    def __init__(
        self,
        pieces: list[tuple[Request, int, int]],
        rows: int,
        padded_rows: int,
        group: Hashable,
        reason: ReleaseReason,
        predicted_s: float,
    ) -> None:
        self.pieces = pieces
        self.rows = rows
        self.padded_rows = padded_rows
        self.group = group
        self.reason = reason
        self.predicted_s = predicted_s


class Refusal(NamedTuple):
    request: Request
    reason: RefusalReason
    retry_after_s: float
    detail: str


class Decision(NamedTuple):
    batch: Batch | None
    refusals: Sequence[Refusal]
    wake_at_s: float | None


class Load(NamedTuple):
    """A worker's report to the routers. Add sibling methods' work to `backlog_s`."""

    backlog_s: float
    rows: int
    fixed_s: float
    per_row_s: float
