"""Which requests go to a canary, and when it has failed too many."""

from __future__ import annotations

import math
from dataclasses import dataclass

# Its multiples spread evenly and never repeat, so callers who take turns all meet the canary.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_FEWEST_REQUESTS = 100  # Fewer count as this many, so that one early error is not a high rate.
_WINDOW_REQUESTS = 1000
_DEVIATIONS = 2  # With none, a third of good canaries go back where both sides fail 30%.


class CanaryShare:
    """Picks a share of one method's requests, to within a few requests at any time."""

    def __init__(self) -> None:
        self._position = 0.0

    def picks_next(self, share: float) -> bool:
        self._position = (self._position + _GOLDEN_RATIO) % 1
        return self._position < share


@dataclass
class Tally:
    """The requests that one version has ended, and the errors among them."""

    requests: int = 0
    errors: int = 0


class ErrorBound:
    """Compares a canary's errors with the old version's, since bad inputs and overload hit both.

    It judges by the canary's last one or two thousand requests, so a good day hides no bad minute.
    """

    def __init__(self, max_error_rate: float) -> None:
        self._max_error_rate = max_error_rate
        self.stable, self.canary = Tally(), Tally()
        self._next = Tally(), Tally()  # They start later, and take the place of those two.

    def count(self, is_canary: bool, is_error: bool) -> None:
        for tally in (self.canary if is_canary else self.stable, self._next[is_canary]):
            tally.requests += 1
            tally.errors += is_error
        if self._next[True].requests >= _WINDOW_REQUESTS:
            (self.stable, self.canary), self._next = self._next, (Tally(), Tally())

    @property
    def is_exceeded(self) -> bool:
        """By more than chance explains, which is nothing if the stable side has no errors."""
        count, stable_count = self.canary.requests, max(self.stable.requests, 1)
        rate = self.stable.errors / stable_count
        variance = count * rate * (1 - rate) * (1 + count / stable_count)
        allowed = self._max_error_rate * max(count, _FEWEST_REQUESTS)
        return self.canary.errors > count * rate + _DEVIATIONS * math.sqrt(variance) + allowed
