"""Who is refused, when, and what they are told."""

import math

import pytest

from corkserve.dispatcher import RefusalReason, ReleaseReason


def quick_model_s(rows, longest):
    return 0.00002


def test_a_request_that_finds_the_worker_empty_runs_even_if_late(worker):
    w = worker(lambda rows, longest: 0.3, max_latency_ms=100)
    for _ in range(10):
        w.submit(40)
        assert w.sizes() == [32, 8]
    assert not w.refusals


def test_it_still_runs_after_a_sibling_took_the_slot_first(worker):
    w = worker(max_latency_ms=100).train()
    w.submit()
    w.now_s += 5
    assert w.decide(can_run=False) is None
    assert w.sizes() == [1]


def test_a_request_whose_deadline_has_passed_never_runs(worker):
    w = worker()
    w.submit(within_s=-0.001)
    assert w.sizes() == []
    assert "X-Deadline-Ms" in w.refusals[0].detail


def test_the_door_admits_what_can_finish_and_refuses_the_rest(worker):
    w = worker(max_latency_ms=150).train()
    start_s = w.now_s
    w.submit_many(200)
    assert {refusal.reason for refusal in w.refusals} == {RefusalReason.PREDICTED_LATE}
    assert "150 ms allowed by max_latency_ms" in w.refusals[0].detail
    assert w.refusals[0].retry_after_s == pytest.approx(0.15, abs=0.01)
    assert w.dispatcher.queued < 90  # which would take exactly 150 ms
    assert sum(w.sizes()) >= 87
    assert w.now_s - start_s <= 0.150


def test_a_burst_leaves_no_trace_on_the_next_request(worker):
    w = worker(max_latency_ms=150).train()
    w.submit_many(200)
    w.drain()
    w.now_s += 1
    w.submit()
    assert w.decide().rows == 1


def test_sibling_work_counts_against_the_target(worker):
    w = worker(max_latency_ms=150).train()
    late, _ = w.submit(ahead_s=0.14), w.submit(ahead_s=0.1)
    assert w.refused() == [late]


def test_every_group_counts_against_the_target(worker):
    w = worker(max_latency_ms=150).train()
    for group in range(20):
        w.submit(group=group)
    assert w.dispatcher.queued == 7  # of 21 ms each
    assert w.dispatcher.backlog_s(w.now_s) == pytest.approx(0.147, rel=0.01)


@pytest.mark.parametrize("model_s", [None, quick_model_s, lambda rows, longest: 2.0])
@pytest.mark.parametrize("merge", [True, False])
def test_a_short_deadline_behind_a_long_call_is_refused_by_that_deadline(worker, model_s, merge):
    w = worker(model_s, merge=merge)
    if model_s:
        w.train()
    w.occupy()
    start_s = w.now_s
    hurried = w.submit(within_s=0.1)
    assert w.sizes() == []
    assert w.refused() == [hurried]
    assert w.now_s - start_s <= 0.1 + 1e-9


def test_a_short_deadline_is_judged_by_what_goes_before_it(worker):
    w = worker().train()
    w.submit_many(5000)
    hurried = w.submit(within_s=0.04)
    batch = w.decide()
    assert batch.pieces[0][0] is hurried
    assert batch.reason is ReleaseReason.DEADLINE
    assert 10 < batch.rows < 20
    assert not w.refusals


def test_bulk_work_is_shed_before_urgent_work(worker):
    w = worker(max_latency_ms=150).train()
    w.submit_many(200, priority=9)
    urgent = w.submit_many(60, priority=1)
    w.drain()
    assert not set(urgent) & set(w.refused())
    assert RefusalReason.SHED in {refusal.reason for refusal in w.refusals}


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("bound", [0, 10])
def test_the_queue_bound_counts_waiting_requests(worker, bound, trained):
    w = worker(quick_model_s, max_queue_size=bound).train((1, 8, 32) * 20 * trained)
    assert w.occupy()
    w.submit_many(50)
    assert w.dispatcher.queued == bound
    assert [refusal.reason for refusal in w.refusals] == [RefusalReason.QUEUE_FULL] * (50 - bound)
    assert "max_queue_size" in w.refusals[0].detail


def test_free_slots_are_not_counted_as_queue(worker):
    w = worker(merge=False, concurrency=3, max_queue_size=1)
    w.submit_many(6)
    assert len(w.refusals) == 2


def test_memory_is_bounded_with_no_setting(worker):
    w = worker(max_latency_ms=None)
    w.submit_many(20_000)
    assert w.dispatcher.queued == 16_384


def test_an_urgent_request_displaces_the_newest_bulk_one_from_a_full_queue(worker):
    w = worker(max_queue_size=3)
    w.occupy()
    bulk = w.submit_many(3, priority=9)
    w.submit(priority=1)
    w.decide()
    assert [(r.request, r.reason) for r in w.refusals] == [(bulk[-1], RefusalReason.DISPLACED)]


def test_with_batching_off_the_target_refuses_nobody(worker):
    w = worker(lambda rows, longest: 0.2, max_latency_ms=10, merge=False).train()
    w.submit_many(3)
    assert w.sizes() == [1, 1, 1]


@pytest.mark.parametrize("trained", [False, True])
def test_cancelled_requests_never_run(worker, trained):
    w = worker(quick_model_s).train((1, 8, 32) * 20 * trained)
    running = w.occupy()
    requests = w.submit_many(5)
    for request in [*requests[::2], requests[0], running.pieces[0][0]]:
        w.dispatcher.cancel(request, w.now_s)
    w.finish(running)
    assert [batch.pieces for batch in w.drain()] == [[(r, 0, 1) for r in requests[1::2]]]
    assert w.dispatcher.urgency_s() == math.inf


def test_a_slow_first_call_refuses_nobody(worker):
    w = worker(max_batch_size=1)
    w.finish(w.occupy(), 20)
    w.submit_many(100)
    assert len(w.sizes()) == 100


@pytest.mark.parametrize("stalls", [1, 2, 5])
def test_stalls_do_not_lead_to_lasting_refusals(worker, stalls):
    w = worker(max_latency_ms=150).train()
    for _ in range(stalls):
        w.finish(w.occupy(), 5)
    for _ in range(2 if stalls > 1 else 0):  # requests that find the worker empty
        w.finish(w.occupy())
    w.submit_many(60)
    assert sum(w.sizes()) == 60


def test_a_size_wrongly_thought_slow_is_tried_again(worker):
    w = worker(max_latency_ms=150).train((1, 4, 1, 4))
    for _ in range(5):
        w.submit(8)
        w.finish(w.decide(), 2)
        w.train([1])
    served = []
    for _ in range(12):
        w.now_s += 1
        w.submit_many(40)
        served.append(sum(w.sizes()))
    assert served[0] < 40 == served[-1]


def test_an_untried_size_is_approached_in_steps_when_time_is_short(worker):
    w = worker(lambda rows, longest: 0.02 * rows, max_latency_ms=150).train([1] * 5)
    w.submit_many(32)
    start_s = w.now_s
    assert sum(w.sizes()) == 7
    assert w.now_s - start_s <= 0.150


@pytest.mark.parametrize("slow_s", [0.12, 1.0])
def test_beside_a_busy_sibling_a_gloomy_prediction_is_put_to_the_test(worker, slow_s):
    w = worker(lambda rows, longest: slow_s, max_latency_ms=150).train(sizes=[1] * 4)
    w.model_s = lambda rows, longest: 0.02
    answered = []
    for _ in range(40):
        w.submit(ahead_s=0.05)
        answered.append(bool(w.drain()))
        w.now_s += 0.05
    assert all(answered[20:])


def test_only_work_that_is_due_sooner_is_ahead_of_a_sibling(worker):
    w = worker().train()
    w.occupy()
    w.submit_many(320)
    before_s = w.dispatcher.backlog_before_s
    assert before_s(w.now_s, w.now_s + 0.15) == pytest.approx(0.021, rel=0.01)
    assert before_s(w.now_s, w.now_s + 61) == pytest.approx(0.541, rel=0.01)
    w.submit(priority=9, within_s=1)  # which takes its turn after all of those
    assert before_s(w.now_s, w.now_s + 2) == pytest.approx(w.dispatcher.backlog_s(w.now_s))


def test_bulk_work_that_urgent_work_has_made_late_gives_up_its_place(worker):
    w = worker(max_latency_ms=150).train()
    stale = w.submit_many(8, priority=9)[1:]  # the first found the worker empty
    w.now_s += 0.11
    w.submit_many(40, priority=9)
    w.submit(priority=1)
    assert w.decide().rows == 32
    assert w.refused() == stale


def test_a_request_of_no_rows_is_an_error(worker):
    with pytest.raises(ValueError, match="at least one row"):
        worker().submit(0)
