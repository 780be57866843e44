"""A batch's times are counted by the bucket, which must give what counting each would."""

import random
from bisect import bisect_left

import pytest

from corkserve.observability.metrics import TIME_BOUNDS_S
from corkserve.runners.worker.stats import observe


def test_each_time_is_counted_in_its_own_bucket():
    choose = random.Random(0)
    for _ in range(500):
        added_s = choose.choice([0.0, choose.choice(TIME_BOUNDS_S), choose.random() / 100])
        spread_s = [10 ** choose.uniform(-5, 4) for _ in range(20)]
        on_bounds_s = [bound_s - added_s for bound_s in TIME_BOUNDS_S]
        times_s = sorted(choose.choices(spread_s + on_bounds_s, k=choose.randint(1, 40)))
        cells, counts = [0.0] * (len(TIME_BOUNDS_S) + 2), [0] * (len(TIME_BOUNDS_S) + 1)
        observe(cells, times_s, sum(times_s), added_s)
        for time_s in times_s:
            counts[bisect_left(TIME_BOUNDS_S, time_s + added_s)] += 1
        assert cells == [*counts, pytest.approx(sum(each + added_s for each in times_s))]
