"""The best settings of each baseline for one scenario, found with hindsight on the same traffic."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import product

from corkserve.tuning.baselines import Aimd, Baseline, Fixed
from corkserve.tuning.scenario import Outcome, Scenario
from corkserve.tuning.simulator import simulate
from corkserve.tuning.traffic import Callers


def best_baselines(scenario: Scenario) -> dict[str, tuple[Baseline, Outcome]]:
    """For "eager", "aimd" and "fixed": the settings on a grid with the most goodput."""
    most, workers = scenario.policy.max_batch_size, len(scenario.slowness)
    target_s = (scenario.policy.max_latency_ms or math.inf) / 1000
    call_s = scenario.model.mean_s(1, round(scenario.mix.median_length or 0))
    sizes = sorted({most, most * 3 // 4 or 1, *(1 << n for n in range(most.bit_length()))})[::-1]
    rows = sum(scenario.mix.rows) / len(scenario.mix.rows)
    callers = scenario.traffic.count if isinstance(scenario.traffic, Callers) else 0
    if 0 < callers * rows < most * workers:  # a batch of all the callers, which never has to wait
        sizes.append(math.ceil(callers * rows / workers))

    def bounds(size: int) -> list[float]:
        if callers and callers / _most_per_s(scenario, most) < target_s / 2:
            return [math.inf]  # so few callers are their own bound
        counts = {math.ceil(batches * size * workers / rows) for batches in (0.5, 1, 1.5, 2, 3, 6)}
        return [*sorted(counts), math.inf]

    eager = _best(scenario, (Fixed(most, 0.0, bound) for bound in bounds(most)))
    budgets_s = [share * min(target_s, 32 * call_s) for share in (0.5, 0.25, 0.75)]
    aimd = _best(scenario, (Aimd(*pair) for pair in product(budgets_s, bounds(most // 2 or 1))))
    windows_s = (0.0, call_s / 16, call_s / 4, call_s)
    grid = (Fixed(n, *rest) for n in sizes for rest in product(windows_s, bounds(n)))
    return {"eager": eager, "aimd": aimd, "fixed": _best(scenario, grid, eager)}


def _best(
    scenario: Scenario, grid: Iterable[Baseline], best: tuple[Baseline, Outcome] | None = None
) -> tuple[Baseline, Outcome]:
    for baseline in grid:
        if best and best[1].good == best[1].sent and not isinstance(scenario.traffic, Callers):
            break  # every request was answered in time, which cannot be beaten
        if (
            best
            and isinstance(baseline, Fixed)
            and _most_per_s(scenario, baseline.size) < best[1].goodput_per_s
        ):
            continue
        outcome = simulate(scenario, baseline, to_beat_per_s=best[1].goodput_per_s if best else 0)
        if best is None or outcome.goodput_per_s > best[1].goodput_per_s:
            best = (baseline, outcome)
    assert best is not None
    return best


def _most_per_s(scenario: Scenario, size: int) -> float:
    """The requests a second that the workers could answer in batches of at most `size`."""
    model, mix = scenario.model, scenario.mix
    length = round(mix.median_length or 0)
    rows_per_s = max(rows / model.mean_s(rows, length) for rows in range(1, size + 1))
    speed = sum(1 / slowness for slowness in scenario.slowness) / min(1, model.change_by)
    return speed * rows_per_s * len(mix.rows) / sum(mix.rows)
