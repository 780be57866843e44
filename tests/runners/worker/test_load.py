"""Time and load, in real workers."""

import random
import threading
import time
from queue import SimpleQueue

import pytest

import corkserve
from corkserve.exceptions import Overloaded
from corkserve.runners.client.connection import Connection
from corkserve.runners.rpc.messages import LoadReport, Result
from tests.support.recording import recorded
from tests.support.threaded import PATIENCE_S, on_threads


def test_a_model_slower_than_its_target_still_answers_and_warns_once(caplog):
    with recorded(lambda rows: time.sleep(0.03) or rows, max_latency_ms=10) as model:
        assert [model.send([n]).result() for n in range(10)] == [[n] for n in range(10)]
    assert len([record for record in caplog.records if "max_latency_ms" in record.message]) == 1


def test_with_batching_off_max_latency_refuses_nobody():
    def model(rows):
        time.sleep(0.03)
        return rows

    with recorded(model, {"batching": {"enabled": False}}, max_latency_ms=10) as served:
        assert [reply.result() for reply in served.together([1], [2], [3])] == [[1], [2], [3]]
    assert served.batches == [[1], [2], [3]]


def test_a_sequential_caller_is_never_corked():
    with recorded() as model:
        for n in range(50):
            assert model.send([n]).result() == [n]
        assert model.caller.metric("corkserve_batch_releases_total", reason="no_gain") == 50


def test_a_request_after_a_burst_is_answered_alone():
    with recorded(max_batch_size=32) as model:
        for reply in model.together(*([n] for n in range(200))):
            reply.result()
        assert model.send([-1]).result() == [-1]
    assert model.batches[-1] == [-1]


def test_a_model_that_pays_for_padding_gets_similar_lengths_together():
    def model(rows):  # Simulated: 2 ms, and 10 ms for each padded row of 500.
        time.sleep(0.002 + len(rows) * max(map(len, rows)) * 2e-5)
        return rows

    choose = random.Random(0)
    with recorded(model, max_batch_size=4) as served:
        for _ in range(25):
            lengths = choose.choices([5, 7, 480, 500], k=choose.randint(1, 4))
            for reply in served.together(*(["x" * length] for length in lengths)):
                reply.result()
        served.calls.clear()
        for reply in served.together(*(["x" * length] for length in (5, 500, 7, 480))):
            reply.result()
    lengths = [sorted(map(len, batch)) for batch in served.batches]
    assert [5, 7] in lengths


def test_a_deadline_is_refused_while_the_model_is_still_busy():
    with recorded() as model, model.busy():
        error = model.send([1], deadline_ms=50).error()
    assert isinstance(error, Overloaded)
    assert model.batches == []


def test_a_full_queue_refuses_at_once():
    with recorded(max_queue_size=10) as model:
        with model.busy():
            replies = [model.send([n]) for n in range(50)]
            assert {reply.error().reason for reply in replies[10:]} == {"queue_full"}
            assert model.caller.metric("corkserve_refusals_total", reason="queue_full") == 40
        assert [reply.result() for reply in replies[:10]] == [[n] for n in range(10)]


def test_a_queue_bound_is_shared_among_the_workers():
    is_open = threading.Event()
    settings = {"workers": 2, "batching": {"max_batch_size": 1, "max_queue_size": 6}}
    with recorded(lambda rows: is_open.wait() and rows, settings) as model:
        replies = []
        for n in range(30):
            replies.append(model.send([n]))
            model.caller.sync()
        is_open.set()
        assert sum(reply.error() is None for reply in replies) == 2 + 6  # One runs in each.


def test_an_urgent_request_is_in_the_next_batch():
    with recorded(max_batch_size=4) as model:
        with model.busy():
            replies = [model.send([n], priority=9) for n in range(20)]
            replies.append(model.send([20], priority=1))
        assert [reply.result() for reply in replies] == [[n] for n in range(21)]
    assert 20 in model.batches[0]


def test_calls_go_round_a_busy_worker():
    entered, release = SimpleQueue(), threading.Event()

    def model(rows):
        if "slow" in rows:
            entered.put(threading.get_ident())
            release.wait()
        return [threading.get_ident()] * len(rows)

    with recorded(model, {"workers": 2}) as served:
        slow = served.send(["slow"])
        busy = entered.get(timeout=PATIENCE_S)
        try:
            assert busy not in {served.send(["fast"]).result()[0] for _ in range(20)}
        finally:
            release.set()
        assert slow.result() == [busy]


def test_calls_to_a_sibling_method_go_round_a_busy_worker():
    with recorded(settings={"workers": 2}) as model, model.busy():
        assert [model.send([n]).result() for n in range(10)] == [[n] for n in range(10)]


def test_a_caller_that_chooses_among_workers_reads_each_answer_with_its_load_report(monkeypatch):
    reads, on_messages = [], Connection.on_messages

    def record(connection, received):
        reads.append({type(message) for message in received})
        on_messages(connection, received)

    monkeypatch.setattr(Connection, "on_messages", record)
    with recorded(settings={"workers": 2}) as model:
        assert [model.send([n]).result() for n in range(100)] == [[n] for n in range(100)]
    assert [LoadReport in read for read in reads if Result in read] == [True] * 100


def test_sibling_methods_share_one_slot_but_async_ones_need_none():
    release, order = threading.Event(), []

    @corkserve.service
    class Siblings:
        @corkserve.api
        def slow(self):
            release.wait()
            order.append("slow")

        @corkserve.api(batchable=True)
        def batched(self, rows: list[int]):
            order.append("batched")
            return rows

        @corkserve.api
        async def free(self):
            order.append("free")

    with on_threads(Siblings) as caller:
        replies = [caller.send("slow", {}), caller.send("batched", {"rows": [1]})]
        caller.call("free")
        release.set()
        assert [reply.result() for reply in replies] == [None, [1]]
    assert order == ["free", "slow", "batched"]


def test_threads_let_that_many_sync_calls_run_at_once():
    barrier = threading.Barrier(3)

    @corkserve.service(threads=3)
    class Meeting:
        @corkserve.api
        def meet(self):
            return barrier.wait(PATIENCE_S)

    with on_threads(Meeting) as caller:
        replies = [caller.send("meet", {}) for _ in range(3)]
        assert {reply.result() for reply in replies} == {0, 1, 2}


def test_splits_expiries_and_cancellations_leave_nothing_behind():
    choose, kept = random.Random(1), []
    with recorded(settings={"workers": 2}, max_batch_size=8) as model:
        for n in range(1000):
            rows = [(n, row) for row in range(choose.choice([1, 1, 3, 30]))]
            reply = model.send(rows, deadline_ms=choose.choice([0.01, 1, 60_000]))
            if choose.random() < 0.3:
                model.caller.cancel(reply)
            else:
                kept.append((reply, rows))
        for reply, rows in kept:
            assert isinstance(reply.error(), Overloaded) or reply.result() == rows
        assert model.send(list(range(100))).result() == list(range(100))
        model.caller.sync()
        assert model.caller.metric("corkserve_queued_requests") == 0


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("most", [1, 2, 10])
def test_a_cold_server_answers_calls_in_turn_and_then_at_once(workers, most, caplog):
    def model(rows):
        time.sleep(0.01)
        return rows

    with recorded(model, {"workers": workers}, max_batch_size=most) as served:
        assert [served.send([n]).result() for n in range(5)] == [[n] for n in range(5)]
        replies = [served.send([n]) for n in range(20)]
        assert [reply.result() for reply in replies] == [[n] for n in range(20)]
    assert max(map(len, served.batches)) <= most
    assert not caplog.records
