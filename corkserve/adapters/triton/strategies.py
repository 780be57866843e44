"""Triton's schedulers, as strategies of the dispatcher."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from corkserve.dispatcher import BatchPolicy, Hold, Release, ReleaseReason, Strategy, Waiting
from corkserve.dispatcher.rules import LevelRule, QueueRules
from corkserve.dispatcher.strategies import FixedWindow


class DynamicBatcher(FixedWindow):
    """A fixed window over a strict queue. `levels` holds the fields of each one's `LevelRule`."""

    def __init__(
        self,
        policy: BatchPolicy,
        max_wait_ms: float = 0,
        preferred_batch_sizes: Sequence[int] = (),
        levels: Sequence[Mapping[str, Any]] = ({},),
        default_level: int = 1,
        preserve_ordering: bool = False,
    ) -> None:
        # Another configuration may have lowered max_batch_size below the model's preferences.
        sizes = sorted({min(size, policy.max_batch_size) for size in preferred_batch_sizes})
        super().__init__(policy, max_wait_ms, sizes)
        rules = [LevelRule(**level) for level in levels]
        self.rules = QueueRules(rules, default_level, preserve_ordering)


class OneByOne(Strategy):
    """Each request runs alone, in order of arrival, and in parts if it is too large."""

    rules = QueueRules([LevelRule()])

    def plan(self, waiting: Waiting, now_s: float) -> Release | Hold:
        return Release(next(waiting.sizes()), ReleaseReason.UNBATCHED)
