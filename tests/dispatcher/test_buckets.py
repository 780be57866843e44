import pytest

from corkserve.dispatcher import plan_buckets
from corkserve.exceptions import ConfigurationError


@pytest.mark.parametrize(
    ("spec", "largest", "buckets"),
    [
        ([], 12, ()),
        ([6, 2], 12, (2, 6, 12)),
        ({}, 32, (32,)),
        ({"limit": 8}, 24, (1, 3, 6, 12, 24)),
        ({"strategy": "EXP", "min": 4, "step": 3, "limit": 10}, 100, (11, 33, 100)),
        ({"step": 4, "limit": 2}, 64, (16, 64)),
        ({"strategy": "linear", "step": 3, "limit": 8}, 10, (1, 4, 7, 10)),
        ({"strategy": "linear", "min": 6, "step": 5, "limit": 8}, 20, (10, 15, 20)),
        ({"strategy": "manual", "manual_buckets": [12, 2, 6], "step": 0}, 12, (2, 6, 12)),
    ],
)
def test_buckets_are_planned(spec, largest, buckets):
    assert plan_buckets(spec, largest) == buckets


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ([4, 16], "holds 16"),
        ([0], "at least 1"),
        ("1,2", "list of sizes"),
        ({"strategy": "cubic"}, "exponential, linear or manual"),
        ({"limit": 0}, "buckets.limit"),
        ({"min": 13}, "buckets.min"),
        ({"step": 1}, "buckets.step.*at least 2"),
        ({"steps": 2}, "buckets.steps is not a setting"),
        ({"strategy": "manual"}, "Add 12"),
        ({"strategy": "manual", "manual_buckets": [2, 6]}, "Add 12"),
        ({"strategy": "manual", "manual_buckets": [2, 2, 12]}, "repeats"),
    ],
)
def test_bad_buckets_are_explained(spec, message):
    with pytest.raises(ConfigurationError, match=message):
        plan_buckets(spec, 12)
