"""Methods that share a worker's slot."""

import threading
import time

import corkserve
from tests.support.threaded import PATIENCE_S, on_threads


def test_a_siblings_patient_backlog_does_not_shut_out_a_method_with_a_short_target():
    is_open, order = threading.Event(), []

    @corkserve.service(traffic={"timeout": 3600})
    class Siblings:
        @corkserve.api(batchable=True, max_batch_size=1, max_latency_ms=3_600_000)
        def bulk(self, rows: list[int]):
            is_open.wait(PATIENCE_S)
            time.sleep(0.03 * (len(order) < 4))
            order.append("bulk")
            return rows

        @corkserve.api(batchable=True, max_latency_ms=5000)
        def quick(self, rows: list[int]):
            order.append("quick")
            return rows

        @corkserve.api
        async def heard(self):
            pass

    with on_threads(Siblings) as caller:
        is_open.set()
        for _ in range(4):
            caller.send("bulk", {"rows": [0]}).result()
        is_open.clear()
        backlog = [caller.send("bulk", {"rows": [0]}) for _ in range(400)]  # 12 s, by prediction
        quick = caller.send("quick", {"rows": [1]})
        caller.call("heard")
        is_open.set()
        assert quick.result() == [1]
        assert [reply.result() for reply in backlog] == [[0]] * 400
    assert order.index("quick") == 5
