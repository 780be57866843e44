"""A model that raises."""

import pytest

from corkserve.dispatcher import ReleaseReason


def raises_on(*bad, error=ValueError):
    return lambda batch: error if any(piece[0] in bad for piece in batch.pieces) else None


def out_of_memory_above(limit):
    return lambda batch: MemoryError if batch.padded_rows > limit else None


@pytest.mark.parametrize("position", range(8))
def test_one_bad_request_of_eight_fails_alone_within_seven_calls(worker, position):
    w = worker()
    requests = w.submit_many(8)
    raises = raises_on(requests[position])
    batches = w.drain(raises)
    assert w.failed == [requests[position]]
    assert len(batches) <= 7
    assert sum(batch.rows for batch in batches if not raises(batch)) == 7


def test_retries_go_first_and_are_not_mixed_with_newcomers(worker):
    w = worker()
    a, b = w.submit_many(2)
    assert w.dispatcher.fail(w.decide(), 0, 0) == []
    newcomer = w.submit(priority=1)
    assert w.dispatcher.queued == 3
    batches = w.drain()
    assert [batch.pieces for batch in batches] == [[(r, 0, 1)] for r in (a, b, newcomer)]
    assert batches[0].reason is ReleaseReason.RETRY


def test_the_rest_of_a_failed_request_is_dropped(worker):
    w = worker()
    request = w.submit(100)
    assert len(w.drain(raises_on(request))) == 1
    assert w.failed == [request]


def test_a_request_is_not_blamed_for_a_neighbour_that_left(worker):
    w = worker()
    bad, good = w.submit_many(2)
    batch = w.decide()
    w.dispatcher.cancel(bad, 0)
    assert w.dispatcher.fail(batch, 0, 0) == []
    assert [batch.pieces for batch in w.drain()] == [[(good, 0, 1)]]


def test_a_retry_is_refused_at_its_deadline(worker):
    w = worker()
    requests = w.submit_many(2, within_s=1)
    w.dispatcher.fail(w.decide(), 0, 0)
    w.decide(can_run=False)
    w.now_s = w.wake_at_s
    assert w.sizes() == []
    assert (w.now_s, w.refused()) == (1, requests)


@pytest.mark.parametrize("error", [ValueError, MemoryError])
def test_nothing_runs_twice_with_isolation_off(worker, error):
    w = worker(isolate_failures=False)
    requests = w.submit_many(8)
    assert len(w.drain(raises_on(requests[2], error=error))) == 1
    assert w.failed == requests


def test_extra_calls_are_bounded_when_everything_fails_and_isolation_returns(worker):
    w = worker()
    w.submit_many(3200)
    assert len(w.drain(lambda batch: ValueError)) <= 100 + 64 + 25
    assert len(w.failed) == 3200
    requests = w.submit_many(64)
    w.drain(raises_on(requests[40]))
    assert w.failed == [requests[40]]


def test_an_abandoned_batch_frees_the_worker_and_teaches_nothing(worker):
    w = worker()
    w.submit(40)
    w.dispatcher.abandon(w.decide(), 1)
    assert w.sizes() == []
    assert w.dispatcher.cost.samples == 0
    assert w.occupy()


def test_out_of_memory_splits_by_rows_and_lowers_the_ceiling(worker):
    w = worker()
    w.submit(64)
    assert [batch.rows for batch in w.drain(out_of_memory_above(10))] == [32, 16] + [8] * 8
    assert (w.failed, w.dispatcher.batch_ceiling) == ([], 8)


def test_the_ceiling_is_probed_upward_rarely_and_recovers(worker):
    w = worker(max_latency_ms=None)
    raises = out_of_memory_above(20)
    w.submit(20_000)
    batches = w.drain(raises)
    assert not w.failed
    assert sum(bool(raises(batch)) for batch in batches) <= 8
    assert 18 <= w.dispatcher.batch_ceiling <= 22
    w.submit(60_000)
    w.drain()
    assert w.dispatcher.batch_ceiling == 32


def test_a_lowered_ceiling_is_a_bucket(worker):
    w = worker(buckets=(2, 6, 32))
    w.submit(32)
    w.drain(out_of_memory_above(10))
    assert (w.failed, w.dispatcher.batch_ceiling) == ([], 6)


def test_a_row_that_exhausts_memory_alone_does_not_lower_the_ceiling(worker):
    w = worker()
    requests = w.submit_many(32)
    w.drain(raises_on(requests[5], error=MemoryError))
    assert (w.failed, w.dispatcher.batch_ceiling) == ([requests[5]], 32)


def test_out_of_memory_keeps_requests_whole_with_splitting_off(worker):
    w = worker(split_requests=False)
    _, large = w.submit(4), w.submit(12)
    assert [batch.rows for batch in w.drain(out_of_memory_above(10))] == [16, 4, 12]
    assert w.failed == [large]


def test_an_option_that_always_fails_does_not_end_isolation_for_the_others(worker):
    w = worker()
    w.submit_many(640, group="broken")
    w.drain(lambda batch: ValueError)
    requests = w.submit_many(32)
    w.drain(raises_on(requests[5]))
    assert w.failed == [requests[5]]


def test_extra_calls_are_bounded_however_many_groups_fail(worker):
    w = worker()
    for group in range(100):
        w.submit_many(32, group=group)
    assert len(w.drain(lambda batch: ValueError)) <= 100 + 128 + 25


def test_out_of_memory_in_a_bucket_falls_to_the_bucket_below(worker):
    w = worker(buckets=(1, 4, 32))
    w.submit(5)
    w.drain(lambda batch: MemoryError if batch.padded_rows > 4 else None)
    assert (w.failed, w.dispatcher.batch_ceiling) == ([], 4)
