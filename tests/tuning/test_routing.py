"""Many routers before many workers. On a virtual clock, no result depends on the machine."""

import math

import pytest

from corkserve.dispatcher import BatchPolicy
from corkserve.tuning import Callers, Plumbing, Poisson, Scenario, SimulatedModel, simulate
from corkserve.tuning.scenario import Outage

ACCEL = SimulatedModel(fixed_s=0.020, per_row_s=0.001)
CAPACITY_PER_S = 32 / 0.052
POLICY = BatchPolicy(max_batch_size=32, max_latency_ms=150)


def run(load, slowness=(1,) * 12, **more):
    """A number as `load` is that share of all the workers' capacity."""
    if isinstance(load, float):
        load = Poisson(load * CAPACITY_PER_S * sum(1 / factor for factor in slowness))
    more = {"api_servers": 16, "warm_up_s": 0.6, **more}
    return simulate(Scenario(ACCEL, load, POLICY, 1.4, slowness=slowness, **more))


def test_256_workers_add_up_behind_16_api_servers():
    # Batches of 4, to make it an eighth of the work.
    model = SimulatedModel(fixed_s=0.080, per_row_s=0.032)
    policy = BatchPolicy(max_batch_size=4, max_latency_ms=600)
    per_s = 0.9 * 256 * 4 / model.mean_s(4)
    scenario = Scenario(
        model, Poisson(per_s), policy, 5, slowness=(1,) * 256, api_servers=16, warm_up_s=2
    )
    outcome = simulate(scenario)
    assert outcome.goodput_per_s >= 0.98 * per_s
    assert outcome.refused + outcome.late <= 0.002 * outcome.sent


@pytest.mark.parametrize(
    "more", [{}, {"slowness": (1, 1, 1, 3) * 3}, {"plumbing": Plumbing(network_s=0.002)}]
)
def test_routers_do_not_rush_one_worker_while_others_have_room(more):
    outcome = run(0.9, **more)
    assert outcome.refused + outcome.late <= 0.002 * outcome.sent


def test_routers_do_not_all_pick_the_same_idle_worker():
    assert run(0.02, (1,) * 8).latency_s(0.8) < 0.025


def test_network_delay_counts_both_ways():
    near, far = (run(Callers(1), plumbing=Plumbing(network_s=s)).latency_s() for s in (0, 0.005))
    assert far - near == pytest.approx(0.010, abs=0.001)


def test_a_silent_worker_is_avoided_long_before_it_is_given_up():
    outcome = run(0.7, outages=(Outage(range(1), 0.6, silent_s=10),))
    assert 0 < outcome.lost < 0.15 * outcome.sent / 12
    assert outcome.refused == 0


@pytest.mark.parametrize(("start_s", "end_s", "present"), [(0, 0.3, 4), (0.3, math.inf, 2)])
def test_goodput_follows_the_workers_that_are_there(start_s, end_s, present):
    outcome = run(1.2, (1,) * 4, outages=(Outage(range(2), start_s, end_s),))
    assert outcome.goodput_per_s == pytest.approx(present * CAPACITY_PER_S, rel=0.1)
    assert outcome.lost == 0


def test_a_quick_model_does_not_report_every_batch_to_every_router():
    model = SimulatedModel(fixed_s=0.0005)
    outcome = simulate(Scenario(model, Callers(16), POLICY, 0.3, slowness=(1, 1), api_servers=16))
    assert outcome.load_reports < 4 * len(outcome.batch_rows)
