import random

import pytest

from corkserve.dispatcher.canary import CanaryShare, ErrorBound


@pytest.mark.parametrize("share", [0, 0.01, 0.1, 0.5, 0.99, 1])
def test_the_share_holds_for_each_of_two_callers_who_take_turns(share):
    picker = CanaryShare()
    picks = [picker.picks_next(share) for _ in range(2000)]
    for own in (picks[::2], picks[1::2]):
        assert abs(sum(own) - share * 1000) <= 3 * (0 < share < 1)


def errors_until_exceeded(bound):
    for count in range(1, 10_000):
        bound.count(True, True)
        if bound.is_exceeded:
            return count
    return None


def test_a_broken_canary_exceeds_the_bound_with_its_sixth_error():
    assert errors_until_exceeded(ErrorBound(0.05)) == 6
    assert errors_until_exceeded(ErrorBound(0)) == 1
    assert errors_until_exceeded(ErrorBound(1)) is None


def test_a_long_good_run_does_not_hide_a_breakdown():
    bound = ErrorBound(0.05)
    for _ in range(50_500):
        bound.count(True, False)
    assert errors_until_exceeded(bound) <= 106


def test_a_canary_may_fail_as_often_as_the_stable_version():
    bound = ErrorBound(0.05)
    for number in range(5000):
        for is_canary in (False, True):
            bound.count(is_canary, number % 3 == 0)
        assert not bound.is_exceeded


def rollbacks_in_100(stable_rate, canary_rate):
    def is_rolled_back(rng):
        bound = ErrorBound(0.05)
        for number in range(1000):
            is_canary = number % 4 == 3
            bound.count(is_canary, rng.random() < (canary_rate if is_canary else stable_rate))
            if is_canary and bound.is_exceeded:
                return True
        return False

    return sum(is_rolled_back(random.Random(seed)) for seed in range(100))


def test_chance_rolls_back_no_canary_where_both_sides_often_fail():
    assert rollbacks_in_100(0.3, 0.3) <= 2
    assert rollbacks_in_100(0.3, 0.6) == 100
