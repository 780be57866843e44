"""wrk as the benchmarks run it, and its agreement with `corkserve bench`."""

import shutil

import pytest

from benchmarks import agreement, wrk
from corkserve.tuning.load import Payload
from tests.support.plain_server import plain_server

pytestmark = pytest.mark.skipif(not shutil.which("wrk"), reason="needs wrk")


def test_wrk_counts_no_refusal_as_throughput():
    with plain_server() as address:
        figures = wrk.run(address.port, Payload("/refuse", b"x"), connections=1, seconds=1)
    assert figures["per_s"] == 0
    assert figures["errors"] > 0


@pytest.mark.full
def test_bench_agrees_with_wrk_on_a_model_bound_service():
    for row in agreement.measure():
        assert row["bench"] == pytest.approx(row["wrk"], rel=0.1), row
