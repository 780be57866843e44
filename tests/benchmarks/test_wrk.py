"""wrk as the benchmarks run it."""

import shutil

import pytest

from benchmarks import wrk
from corkserve.tuning.load import Payload
from tests.support.plain_server import plain_server

pytestmark = pytest.mark.skipif(not shutil.which("wrk"), reason="needs wrk")


def test_wrk_counts_no_refusal_as_throughput():
    with plain_server() as address:
        figures = wrk.run(address.port, Payload("/refuse", b"x"), connections=1, seconds=1)
    assert figures["per_s"] == 0
    assert figures["errors"] > 0
