"""corkserve in split processes: how runner servers add up, and what their links cost."""

import functools

from benchmarks.rows import Extra, Row
from benchmarks.servers import Settings
from benchmarks.suites import accel, overhead

BUSY, OVERLOAD = "workers_0.9", "workers_1.2"
EVEN = {f"{count} workers": [1] * count for count in (2, 4, 8)}
UNEVEN = "4 workers, one 3x slower"
LINKS = {"TCP": "tcp", "TLS": "tls"}


def _over_tcp(slowness: list[int]) -> Settings:
    return {"max_latency_ms": accel.TARGET_MS, "link": "tcp", "slowness": slowness}


WORKER_ROWS = [
    Row(
        name,
        "accel",
        functools.partial(accel.under_poisson, share=share, seconds=seconds),
        lambda figures: figures["goodput"],
        candidates={},
        corkserve=_over_tcp([1]),
        extras=[
            Extra(label, "corkserve", _over_tcp(slowness))
            for label, slowness in (EVEN | {UNEVEN: [1, 1, 1, 3]}).items()
        ],
        repeats=3,
    )
    for name, share, seconds in [(BUSY, 0.9, 1.5), (OVERLOAD, 1.2, 3)]
]

LINK_ROWS = [
    Row(
        f"link_{model}_{connections}",
        model,
        functools.partial(overhead.under_wrk, connections=connections, seconds=1),
        lambda figures: figures["per_s"],
        candidates={},
        extras=[Extra(label, "corkserve", {"link": link}) for label, link in LINKS.items()],
    )
    for model, connections in [("echo", 1), ("echo", 64), ("tensor", 16)]
]
