"""The dispatcher under simulated load. On a virtual clock, no result depends on the machine."""

from dataclasses import replace

import pytest

from corkserve.dispatcher import BatchPolicy
from corkserve.tuning import (
    Bursts,
    Callers,
    Fixed,
    Mix,
    Poisson,
    Scenario,
    SimulatedModel,
    simulate,
)

CAPACITY_PER_S = 32 / 0.052


def accel(traffic, duration_s=8, scale=1, target_ms=150, **more):
    """20 ms + 1 ms a row, with every time multiplied by `scale`."""
    model = SimulatedModel(fixed_s=0.020 * scale, per_row_s=0.001 * scale)
    policy = BatchPolicy(max_batch_size=32, max_latency_ms=target_ms * scale)
    return Scenario(model, traffic, policy, duration_s * scale, **more)


def test_one_caller_loses_no_time():
    scenario = accel(Callers(1))
    assert simulate(scenario).latencies_s == simulate(scenario, Fixed(1)).latencies_s


@pytest.mark.parametrize("scale", [1, 40])
@pytest.mark.parametrize("callers", [2, 8, 24])
def test_returning_callers_share_one_batch(callers, scale):
    scenario = accel(Callers(callers), 6, scale)
    outcome = simulate(scenario)
    settled = outcome.batch_rows[10:-2]
    assert settled.count(callers) >= 0.95 * len(settled)
    ideal = simulate(scenario, Fixed(callers, window_s=0.1 * scale))
    assert outcome.goodput_per_s >= 0.98 * ideal.goodput_per_s


@pytest.mark.parametrize("load", [0.1, 0.5, 0.9])
def test_below_capacity_all_is_good_and_as_quick_as_eager(load):
    scenario = accel(Poisson(load * CAPACITY_PER_S), duration_s=20)
    outcome = simulate(scenario)
    assert outcome.good >= 0.995 * outcome.sent
    assert outcome.latency_s() <= 1.02 * simulate(scenario, Fixed(32)).latency_s()


@pytest.mark.parametrize("scale", [1, 40])
@pytest.mark.parametrize("load", [1.1, 1.5, 3])
def test_above_capacity_batches_stay_full_and_on_time(load, scale):
    outcome = simulate(accel(Poisson(load * CAPACITY_PER_S / scale), scale=scale))
    assert outcome.goodput_per_s * scale >= 0.95 * CAPACITY_PER_S
    assert outcome.late_share < 0.01


def test_batches_shrink_to_hold_the_target_when_the_cost_triples():
    scenario = accel(Poisson(0.9 * CAPACITY_PER_S), duration_s=16)
    outcome = simulate(replace(scenario, model=replace(scenario.model, change_at_s=4, change_by=3)))
    assert max(outcome.batch_rows[:80]) == 32
    assert 15 <= sum(outcome.batch_rows[-60:]) / 60 <= 24  # 30 rows alone would take 150 ms
    assert outcome.late <= 3 * 32


def test_a_repeated_burst_is_awaited():
    outcome = simulate(accel(Bursts(20, every_s=0.5, spread_s=0.002)))
    assert outcome.batch_rows[-8:] == [20] * 8


def test_good_requests_are_answered_beside_bad_ones():
    traffic = Poisson(0.3 * CAPACITY_PER_S)
    outcome = simulate(accel(traffic, 60, target_ms=60_000, mix=Mix(bad_share=0.01)))
    assert outcome.failed == outcome.bad_inputs > 50
    assert outcome.good == outcome.sent - outcome.bad_inputs


def test_mixed_length_text_beats_no_batching_and_nobody_starves():
    model = SimulatedModel(fixed_s=0.0055, per_padded_s=0.00029, attention_length=1000, noise=0.1)
    policy = BatchPolicy(max_batch_size=32, max_latency_ms=60_000)
    scenario = Scenario(model, Callers(64), policy, 90, Mix(median_length=16))
    outcome = simulate(scenario)
    assert outcome.goodput_per_s >= 1.25 * simulate(scenario, Fixed(1)).goodput_per_s
    assert max(outcome.latencies_s[200:]) < 3 * outcome.latency_s()


@pytest.mark.parametrize(("slowness", "api_servers"), [((1, 1, 1, 3), 1), ((1,) * 12, 4)])
def test_workers_add_up(slowness, api_servers):
    capacity_per_s = CAPACITY_PER_S * sum(1 / factor for factor in slowness)
    traffic = Poisson(1.2 * capacity_per_s)
    outcome = simulate(accel(traffic, 3, slowness=slowness, api_servers=api_servers))
    assert outcome.goodput_per_s >= 0.9 * capacity_per_s
