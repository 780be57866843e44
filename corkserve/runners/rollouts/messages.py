"""A rollout's state, and the commands that change it. Each is answered with the new `Rollout`."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from corkserve.observability.registry import Series
from corkserve.observability.rollouts import RolloutStatus, side_status
from corkserve.runners.pin_files import as_tags

SOCKET = "rollout.sock"  # The supervisor's, in the run folder.
Sockets = Mapping[str, tuple[str, ...]]  # Of each runner's workers.


class Start(NamedTuple):
    """Starts a canary."""

    versions: Mapping[str, str]  # By model.
    share: float
    max_error_rate: float
    retries: bool  # What the canary fails is sent to the old version.
    load_timeout_s: float
    drain_timeout_s: float  # For the workers that its end drops.


class SetShare(NamedTuple):
    """Changes the canary's share of the requests."""

    number: int  # Of the rollout that is meant, which may have ended since. So in the next two.
    share: float


class Promote(NamedTuple):
    """Sends all requests to the canary, and stops the workers that it replaces."""

    number: int


class RollBack(NamedTuple):
    """Sends all requests to the old version, and stops the canary."""

    number: int
    reason: str  # For anyone who may see the status, so it holds no text of the user's code.
    detail: str = ""  # For the log, and for whoever has the admin token.


Command = Start | SetShare | Promote | RollBack


@dataclass(frozen=True)
class Rollout:
    """One rollout, under way or ended."""

    number: int  # From 1.
    asked: Start
    old_versions: Mapping[str, str]
    sockets: Sockets  # The canary's own, and those of the runners that it shares.
    dropped: frozenset[str]  # The tags that this rollout or an earlier one rolled back or replaced.
    state: Literal["loading", "serving", "promoted", "rolled back"] = "loading"
    reason: str = ""
    detail: str = ""

    @property
    def is_under_way(self) -> bool:
        return self.state in ("loading", "serving")

    def status(self, totals: Mapping[Series, list[float]]) -> RolloutStatus:
        """`totals` are those of all registries, with the unnamed series."""
        return RolloutStatus(
            self.number,
            self.state,
            self.asked.share,
            self.asked.max_error_rate,
            side_status(totals, self.number, "stable", as_tags(self.old_versions)),
            side_status(totals, self.number, "canary", as_tags(self.asked.versions)),
            self.reason,
        )


@dataclass(frozen=True)
class Revision:
    """Where an API server is to send its requests."""

    sockets: Sockets = field(default_factory=dict)  # Of the stable workers, if they have moved.
    rollout: Rollout | None = None  # The last one.
    started_by: Mapping[str, int] = field(default_factory=dict)  # Those workers' rollout, or 0.


FIRST_REVISION = pickle.dumps(Revision())
