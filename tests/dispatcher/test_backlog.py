"""Tasks use the room that live requests leave, and nothing more. The clock is virtual."""

import functools
import math
import random
from types import SimpleNamespace

import pytest

from corkserve.dispatcher import BatchPolicy, CorkDispatcher, Request
from corkserve.dispatcher.types import TASK_PRIORITY
from corkserve.engine import Engine


def add_tasks(worker, count, rows=1, **fields):
    tasks = [Request(rows, worker.now_s, priority=TASK_PRIORITY, **fields) for _ in range(count)]
    for task in tasks:
        worker.dispatcher.submit_task(task)
    return tasks


def members(batch):
    return [request for request, _, _ in batch.pieces]


def run_beside_backlog(worker, live_per_s, task_group=None, is_bad=lambda task: False, backlog=100):
    """A minute of Poisson arrivals, with tasks always waiting."""
    draw, target_s = random.Random(0), worker.dispatcher.target_s
    arrival_s, ends_s = worker.now_s, worker.now_s + 60
    running, free_s, sent, on_time, task_rows, waiting = None, math.inf, 0, 0, 0, 0
    while worker.now_s < ends_s:
        waiting += len(add_tasks(worker, backlog - waiting, group=task_group))
        if (batch := worker.decide()) is not None:
            took_s = worker.model_s(batch.padded_rows, 0) * draw.lognormvariate(0, 0.1)
            running, free_s = batch, worker.now_s + took_s
        worker.now_s = min(arrival_s, free_s, worker.wake_at_s or math.inf)
        if worker.now_s == arrival_s:
            worker.submit()
            sent, arrival_s = sent + 1, arrival_s + draw.expovariate(live_per_s)
        elif worker.now_s == free_s:
            tasks, free_s = [each for each in members(running) if each.is_task], math.inf
            if any(map(is_bad, tasks)):
                failed = worker.dispatcher.fail(running, worker.now_s, took_s)
                waiting -= sum(each.is_task for each in failed)
                continue
            worker.dispatcher.finish(running, worker.now_s, took_s)
            task_rows, waiting = task_rows + len(tasks), waiting - len(tasks)
            live = [each for each in members(running) if not each.is_task]
            on_time += sum(worker.now_s - each.arrived_s <= target_s for each in live)
    return SimpleNamespace(on_time=on_time / sent, tasks_per_s=task_rows / 60)


CAPACITY_PER_S = 32 / 0.052
full = functools.partial(pytest.param, marks=pytest.mark.full)


@pytest.mark.parametrize("load", [full(0.1), 0.5, full(0.8)])
@pytest.mark.parametrize(
    ("target_ms", "least_use"), [full(60_000, 0.97), (150, 0.95), full(110, 0.8)]
)
def test_live_requests_stay_on_time_beside_a_backlog(worker, load, target_ms, least_use):
    outcome = run_beside_backlog(worker(max_latency_ms=target_ms), load * CAPACITY_PER_S)
    alone = run_beside_backlog(worker(max_latency_ms=target_ms), load * CAPACITY_PER_S, backlog=0)
    assert outcome.on_time >= alone.on_time - 0.005 > 0.98
    assert load + outcome.tasks_per_s / CAPACITY_PER_S >= least_use


def test_under_overload_tasks_take_nothing(worker):
    outcome = run_beside_backlog(worker(max_latency_ms=200), 1.5 * CAPACITY_PER_S)
    assert outcome.on_time > 0.62 and outcome.tasks_per_s < 5


def test_tasks_that_cannot_share_a_batch_still_run(worker):
    outcome = run_beside_backlog(worker(max_latency_ms=200), 200, task_group="other")
    assert outcome.on_time >= 0.99 and outcome.tasks_per_s > 200


def test_the_search_for_a_bad_task_makes_nobody_late(worker):
    bad = {}
    draw = random.Random(1)

    def is_bad(task):
        return bad.setdefault(task, draw.random() < 0.02)

    outcome = run_beside_backlog(worker(max_latency_ms=200), 200, is_bad=is_bad)
    assert outcome.on_time >= 0.99 and outcome.tasks_per_s > 50


def test_a_task_that_would_make_a_newcomer_late_waits_for_quiet(worker):
    slow = worker(lambda rows, longest: 0.15 + 0.0001 * rows, max_latency_ms=200).train()
    slow.submit()
    add_tasks(slow, 64)
    began_s = slow.now_s
    with_live, alone = slow.drain()[:2]
    assert not members(with_live)[0].is_task
    assert alone.started_s - began_s > 1 and alone.rows == 32


def test_tasks_are_never_refused_and_take_no_place_in_the_queue(worker):
    each = worker(max_latency_ms=200, max_queue_size=2).train()
    running = each.occupy()
    tasks = add_tasks(each, 500)
    live = each.submit_many(2)
    each.dispatcher.cancel(tasks.pop(3), each.now_s)
    each.finish(running)
    ran = [request for batch in each.drain() for request in members(batch)]
    assert ran == live + tasks and not each.refusals and not each.dispatcher.queued


def test_a_large_task_runs_in_batches_that_leave_time(worker):
    each = worker(max_latency_ms=100).train()
    add_tasks(each, 1, rows=200)
    sizes = each.sizes()
    assert sum(sizes) == 200 and max(sizes) <= 20


def test_tasks_keep_to_max_batch_cost(worker):
    each = worker(max_batch_cost=100).train(length=lambda: 3)
    each.submit(lengths=[10])
    add_tasks(each, 30, lengths=[25])
    assert max(each.sizes()) == 4


def test_a_method_that_is_not_batchable_runs_live_requests_first(worker):
    each = worker(merge=False, max_latency_ms=None)
    tasks = add_tasks(each, 2)
    running = each.decide()
    live = each.submit_many(20)
    each.finish(running)
    assert [members(batch)[0] for batch in each.drain()] == [*live, tasks[1]]


def test_tasks_leave_time_for_another_method_of_the_worker(worker):
    own, started = worker().train(), []
    runner = SimpleNamespace(execute=started.append)
    engine = Engine(1)
    engine.add_method("own", runner, own.dispatcher)
    other = CorkDispatcher(BatchPolicy(max_batch_size=8, max_latency_ms=100))
    engine.add_method("other", runner, other)
    for _ in range(64):
        engine.submit("own", Request(1, own.now_s, priority=TASK_PRIORITY), own.now_s)
    engine.step(own.now_s)
    engine.submit("other", live := Request(1, own.now_s), own.now_s)
    engine.finish("own", started[0], own.now_s + 0.04, 0.04)
    engine.step(own.now_s + 0.04)
    assert started[0].rows <= 20 and members(started[1]) == [live]


def test_the_tasks_of_two_methods_start_in_their_order(worker):
    engine, started = Engine(1), []
    for name in "ab":
        runner = SimpleNamespace(execute=lambda batch, name=name: started.append((name, batch)))
        engine.add_method(name, runner, worker(max_batch_size=1).dispatcher)
    for now_s, name in enumerate("aabab"):
        engine.submit(name, Request(1, now_s, priority=TASK_PRIORITY), now_s)
    for now_s in range(5, 10):
        engine.step(now_s)
        engine.finish(*started[-1], now_s + 1, 1)
    assert "".join(name for name, _ in started) == "aabab"
