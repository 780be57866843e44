"""What the checks share: how much evidence is enough, and how figures are worded."""

from __future__ import annotations

import math

from corkserve.observability.snapshot import Activity, MethodStatus, Recent

ENOUGH = 10  # Batches or requests. Fewer say nothing of the traffic.
AIMED_UTILISATION = 0.8
WORTHWHILE_GAIN = 1.15
REFUSED_SHARE = 0.02
_NOTICEABLE_WAIT_S = 0.005
_TARGET_SHARE = 0.8  # Of the callers' patience. It leaves time for the network.


def mostly_waits(activity: Activity | None) -> bool:
    """Whether requests spend far longer in the queue than in the model.

    Waiting for the one batch ahead, which is half of the latency at most, is how batching works.
    """
    if activity is None or (recent := activity.recent).requests < ENOUGH:
        return False
    return recent.wait_s > max(0.7 * recent.latency_s, recent.requests * _NOTICEABLE_WAIT_S)


def is_refusing(recent: Recent) -> bool:
    return recent.refused >= max(ENOUGH, REFUSED_SHARE * (recent.requests + recent.refused))


def target_within_patience_ms(method: MethodStatus, activity: Activity) -> int | None:
    """A lower `max_latency_ms`, if callers hang up before the present one."""
    patience_ms = 1000 * (activity.patience_s or math.inf)
    if method.max_latency_ms is None or method.max_latency_ms <= patience_ms:
        return None
    return math.ceil(_TARGET_SHARE * patience_ms)


def ms(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 10 else f"{value:.2g} ms"


def duration(seconds: float) -> str:
    for unit, length_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds / length_s:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"


def percent(part: int, whole: int) -> str:
    """A small share is not rounded to 0%, nor a large one to 100%."""
    if 0 < part < whole / 100:
        return "under 1%"
    return "over 99%" if 0.99 * whole < part < whole else share(part, whole or 1)


def share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}"
