"""Every simulated scenario: the default dispatcher against baselines tuned for that scenario.

    python benchmarks/simulated.py [WORD ...]

Prints a markdown table. Without words, which pick scenarios by name, it also writes
results/simulated.json. The models are simulated and the clock is virtual, so the figures are the
same on any machine.
"""

from __future__ import annotations

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from corkserve.dispatcher import BatchPolicy
from corkserve.tuning import (
    Bursts,
    Callers,
    Mix,
    Poisson,
    Ramp,
    Scenario,
    SimulatedModel,
    best_baselines,
    simulate,
)

RESULTS = Path(__file__).parent / "results" / "simulated.json"

ACCEL = SimulatedModel(fixed_s=0.020, per_row_s=0.001)
TEXT = SimulatedModel(fixed_s=0.0055, per_padded_s=0.00029, attention_length=1000, noise=0.05)
WORDS = Mix(median_length=16)


def scenario(
    model: SimulatedModel,
    load: float | Any,
    target_ms: float = 150,
    batches: int = 120,
    size: int = 32,
    buckets: tuple[int, ...] = (),
    **more: Any,
) -> Scenario:
    """A number as `load` is Poisson traffic at that share of capacity with full batches."""
    full_s = model.mean_s(size)
    policy = BatchPolicy(max_batch_size=size, max_latency_ms=target_ms, buckets=buckets)
    made = Scenario(model, load, policy, **{"duration_s": batches * full_s, **more})
    if isinstance(load, (int, float)):
        rows = sum(made.mix.rows) / len(made.mix.rows)
        speed = sum(1 / slowness for slowness in made.slowness)
        made = replace(made, traffic=Poisson(load * speed * size / full_s / rows))
    return made


def scenarios() -> dict[str, Scenario]:
    flat = SimulatedModel(fixed_s=0.030)
    per_row = SimulatedModel(per_row_s=0.004)
    stepped = SimulatedModel(fixed_s=0.010, per_row_s=0.002, step_rows=8)
    noisy = replace(ACCEL, noise=0.2)
    tripling = replace(ACCEL, change_at_s=4, change_by=3)
    quick = SimulatedModel(fixed_s=0.0007, per_row_s=0.00001)
    slow = SimulatedModel(fixed_s=0.8, per_row_s=0.0375)
    four, uneven = (1.0,) * 4, (1.0, 1.0, 1.0, 3.0)
    return {
        **{f"linear, {x}x": scenario(ACCEL, x) for x in (0.5, 0.9, 1.1, 1.5, 3)},
        **{f"linear, {n} callers": scenario(ACCEL, Callers(n), batches=80) for n in (1, 8, 24, 40)},
        "linear, 200 callers": scenario(ACCEL, Callers(200, 0.05), batches=80),
        "linear, 16 thinking callers": scenario(ACCEL, Callers(16, 0.02), batches=80),
        "linear, sharp bursts": scenario(ACCEL, Bursts(100, 0.3, 0.003), duration_s=15),
        "linear, long bursts": scenario(ACCEL, Bursts(600, 1, 0.5), duration_s=8),
        "linear, ramp to 2x": scenario(ACCEL, Ramp(60, 1230)),
        "linear, tight target, 1.5x": scenario(ACCEL, 1.5, target_ms=70),
        "linear, 1 to 8 rows, 1.5x": scenario(ACCEL, 1.5, mix=Mix(rows=(1, 2, 4, 8))),
        "linear, 3 option groups, 1.5x": scenario(ACCEL, 1.5, 250, mix=Mix(groups=3)),
        **{f"flat, {x}x": scenario(flat, x, 100) for x in (0.9, 2)},
        **{f"per row, {x}x": scenario(per_row, x, 100, 60) for x in (0.9, 2)},
        "per row, 8 callers": scenario(per_row, Callers(8), 100, 30),
        "stepped, 1.5x": scenario(stepped, 1.5, 200, 300, size=20),
        "stepped, 9 callers": scenario(stepped, Callers(9), 200),
        "buckets, 0.8x": scenario(ACCEL, 0.8, buckets=(1, 4, 8, 16, 32)),
        **{f"noisy, {x}x": scenario(noisy, x) for x in (0.9, 1.5)},
        "noisy, 24 callers": scenario(noisy, Callers(24), batches=80),
        "tripling, 0.7x": scenario(tripling, 0.7, duration_s=12),
        "padded text, 64 callers": scenario(TEXT, Callers(64), 60_000, mix=WORDS, duration_s=40),
        "padded text, 90/s": scenario(TEXT, Poisson(90), 1000, mix=WORDS, duration_s=40),
        **{f"1 ms batches, {x}x": scenario(quick, x, 10, 200) for x in (0.7, 1.5)},
        "1 ms batches, 32 callers": scenario(quick, Callers(32), 10, 400),
        **{f"2 s batches, {x}x": scenario(slow, x, 6000) for x in (0.9, 1.5)},
        "2 s batches, 8 callers": scenario(slow, Callers(8), 6000),
        **{f"4 workers, {x}x": scenario(ACCEL, x, batches=50, slowness=four) for x in (0.9, 1.5)},
        "4 workers, 32 callers": scenario(ACCEL, Callers(32), batches=300, slowness=four),
        "4 workers, one slow, 1.2x": scenario(ACCEL, 1.2, 400, 80, slowness=uneven),
        "4 workers, 4 API servers, 0.9x": scenario(
            ACCEL, 0.9, batches=50, slowness=four, api_servers=4
        ),
    }


def measure(name: str, case: Scenario) -> dict[str, Any]:
    ours = simulate(case)
    baselines = {
        kind: {"settings": repr(settings), "goodput_per_s": round(outcome.goodput_per_s, 1)}
        for kind, (settings, outcome) in best_baselines(case).items()
    }
    best = max(baseline["goodput_per_s"] for baseline in baselines.values())
    return {
        "scenario": name,
        "goodput_per_s": round(ours.goodput_per_s, 1),
        "share_of_best": round(ours.goodput_per_s / best, 3),
        "late_share": round(ours.late_share, 4),
        "median_ms": round(ours.latency_s() * 1000, 1),
        "baselines": baselines,
    }


def main(words: list[str]) -> None:
    print("| Scenario | corkserve | Eager | AIMD | Fixed | Share of best | Late |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    rows = []
    for name, case in scenarios().items():
        if all(word in name for word in words):
            row = measure(name, case)
            rows.append(row)
            rates = [row, *row["baselines"].values()]
            cells = " | ".join(f"{rate['goodput_per_s']:,.1f}" for rate in rates)
            shares = f"{row['share_of_best']:.1%} | {row['late_share']:.1%}"
            print(f"| {name} | {cells} | {shares} |", flush=True)
    if not words:
        RESULTS.parent.mkdir(exist_ok=True)
        RESULTS.write_text(json.dumps({"simulated": True, "scenarios": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
