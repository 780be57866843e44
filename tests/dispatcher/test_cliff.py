import pytest

from corkserve.dispatcher.cost import CostModel


def usual_s(rows):
    return 0.020 + 0.001 * rows


def after(sizes, slow_above, cost=None):
    cost = cost or CostModel()
    for rows in sizes:
        cost.observe(rows, usual_s(rows) * (10 if rows > slow_above else 1))
    return cost


def under_suspicion():
    return after([1, 8, 12, 16] * 4 + [20, 32, 1, 8, 16], slow_above=16)


def test_a_cliff_is_told_from_a_slowdown_and_its_edge_is_found():
    cost = after([24, 17], 16, under_suspicion())
    assert cost.predict_s(16) == pytest.approx(usual_s(16), rel=0.05)
    for rows in (17, 19, 32):
        assert cost.predict_s(rows) == pytest.approx(10 * usual_s(rows), rel=0.05)
    assert cost.notable_sizes[-1] == 16


def test_two_stalls_and_a_later_one_are_no_cliff():
    cost = after([24], 32, under_suspicion())
    after([32], 16, cost)
    assert cost.predict_s(32) == pytest.approx(usual_s(32), rel=0.05)


def test_a_quick_batch_above_a_cliff_ends_it():
    cost = after([24], 32, after([24, 32], 16, under_suspicion()))
    assert cost.predict_s(32) == pytest.approx(usual_s(32), rel=0.05)


def test_a_cliff_is_tested_again_ever_more_rarely():
    cost = after([24], 16, under_suspicion())
    tested_at = []
    for batch in range(1000):
        if cost.predict_s(32) < 2 * usual_s(32):
            tested_at.append(batch)
            after([32], 16, cost)
        after([16], 16, cost)
    assert len(tested_at) == 3
    assert tested_at[2] - tested_at[1] > 1.5 * (tested_at[1] - tested_at[0])
