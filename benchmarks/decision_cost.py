"""What the dispatcher itself costs, with 100 to 10,000 requests waiting.

    python benchmarks/decision_cost.py

The queue is held at each depth: every batch that leaves is replaced by as many new requests. The
model is simulated and takes no real time. Prints a markdown table and writes
results/decision_cost.json.
"""

from __future__ import annotations

import json
import platform
import statistics
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any

from corkserve.dispatcher import BatchPolicy, CorkDispatcher, Request
from corkserve.tuning import Mix, SimulatedModel

RESULTS = Path(__file__).parent / "results" / "decision_cost.json"
DEPTHS = (100, 1000, 10_000)
WARM_UP_BATCHES = 100
BATCHES = 400
REPEATS = 5

QUICK = SimulatedModel(fixed_s=20e-6, per_row_s=1e-6)
ACCEL = SimulatedModel(fixed_s=0.020, per_row_s=0.001)
TEXT = SimulatedModel(fixed_s=0.0055, per_padded_s=0.00029)
WORKLOADS = {
    "microsecond model, strings": (QUICK, Mix(median_length=16)),
    "20 ms model": (ACCEL, Mix()),
    "20 ms model, 3 priorities, 4 groups": (ACCEL, Mix(priorities=(1, 0, 9), groups=4)),
    "padded text, grouped by length": (TEXT, Mix(median_length=16)),
}


def run(model: SimulatedModel, mix: Mix, depth: int) -> tuple[float, float]:
    """Mean microseconds to submit one request, and to decide on and finish one batch."""
    random = Random(0)
    dispatcher = CorkDispatcher(BatchPolicy(max_batch_size=32, max_latency_ms=3_600_000))
    now_s = submitting_s = deciding_s = 0.0
    submitted = 0
    for number in range(WARM_UP_BATCHES + BATCHES):
        if number == WARM_UP_BATCHES:
            submitting_s = deciding_s = submitted = 0
        contents = [
            (
                random.choice(mix.priorities),
                random.randrange(mix.groups),
                mix.true_lengths(1, random),
            )
            for _ in range(depth - dispatcher.queued)
        ]
        submitted += len(contents)
        started_s = perf_counter()
        for priority, group, lengths in contents:
            dispatcher.submit(Request(1, now_s, now_s + 3600, priority, group, lengths), now_s)
        queued_s = perf_counter()
        batch = dispatcher.decide(now_s).batch
        decided_s = perf_counter()
        if batch is None or dispatcher.queued + batch.rows != depth:
            raise RuntimeError("The queue did not stay at its depth, so the timing means nothing.")
        longest = max((request.lengths or [0])[0] for request, _, _ in batch.pieces)
        elapsed_s = model.mean_s(batch.rows, longest)
        now_s += elapsed_s
        finishing_s = perf_counter()
        dispatcher.finish(batch, now_s, elapsed_s)
        deciding_s += perf_counter() - finishing_s + decided_s - queued_s
        submitting_s += queued_s - started_s
    return submitting_s / submitted * 1e6, deciding_s / BATCHES * 1e6


def main() -> None:
    rows: list[dict[str, Any]] = []
    print("| Workload | Waiting | Submit, us a request | Decide and finish, us a batch |")
    print("|---|--:|--:|--:|")
    for name, (model, mix) in WORKLOADS.items():
        repeats = [[run(model, mix, depth) for depth in DEPTHS] for _ in range(REPEATS)]
        for depth, timings in zip(DEPTHS, zip(*repeats, strict=True), strict=True):
            submit_us, batch_us = (
                round(statistics.median(t), 2) for t in zip(*timings, strict=True)
            )
            rows.append(
                {"workload": name, "queued": depth, "submit_us": submit_us, "batch_us": batch_us}
            )
            print(f"| {name} | {depth:,} | {submit_us:.1f} | {batch_us:.0f} |", flush=True)
    RESULTS.parent.mkdir(exist_ok=True)
    machine = {"python": platform.python_version(), "processor": platform.machine()}
    RESULTS.write_text(json.dumps({**machine, "repeats": REPEATS, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
