"""The engine on a virtual clock: no slot is used twice, lost, or kept from a lender."""

import math
import random

import pytest

from corkserve.dispatcher import BatchPolicy, CorkDispatcher, Request
from corkserve.dispatcher.types import TASK_PRIORITY
from corkserve.engine import Engine, Loan


class Driver:
    """Methods "merged" and "plain", whose batches end when the test says so."""

    def __init__(self, slots, overlap=1, task_slots=None):
        self.engine, self.now_s, self.running = Engine(slots, task_slots), 0.0, []
        for name, merges in (("merged", True), ("plain", False)):
            policy = BatchPolicy(
                max_batch_size=4,
                max_latency_ms=None,
                merge=merges,
                concurrency=overlap if merges else slots,
            )
            self.engine.add_method(name, self, CorkDispatcher(policy), merges=merges)

    def execute(self, batch):
        self.running.append(batch)

    def refuse(self, refusal):
        raise AssertionError(refusal)

    def submit(self, name, lender=None, within_s=math.inf):
        request = Request(
            1, self.now_s, self.now_s + within_s, payload=(name, lender and Loan(lender))
        )
        if lender is not None:
            self.engine.slots.offer(request.payload[1], self.engine.borrower(name, request))
        self.engine.submit(name, request, self.now_s, has_loan=lender is not None)
        self.step()
        return request

    def finish(self, batch):
        self.running.remove(batch)
        for request, _, _ in batch.pieces:
            name, loan = request.payload
            if loan is not None:
                self.engine.slots.withdraw(loan, self.engine.borrower(name, request))
        self.engine.finish(name, batch, self.now_s, 0.0001)
        self.step()

    def step(self):
        self.now_s += 0.01
        self.engine.step(self.now_s)


def requests_of(batch):
    return [request for request, _, _ in batch.pieces]


def test_a_slot_outlives_its_lender_while_the_borrower_runs():
    driver = Driver(slots=1)
    driver.submit("plain")
    [lender] = driver.running
    borrowed, later = driver.submit("merged", lender), driver.submit("plain")
    driver.finish(lender)
    assert [requests_of(batch) for batch in driver.running] == [[borrowed]]
    driver.finish(driver.running[0])
    assert [requests_of(batch) for batch in driver.running] == [[later]]


def test_a_lender_is_woken_only_when_its_slot_is_back():
    driver, woken = Driver(slots=1), []
    driver.submit("plain")
    [lender] = driver.running
    driver.submit("merged", lender)
    driver.engine.slots.when_returned(lender, lambda: woken.append(True))
    assert not woken
    driver.finish(driver.running[1])
    assert woken


def test_overlapping_batches_share_one_slot_and_give_it_up_to_a_sibling():
    driver = Driver(slots=1, overlap=2)
    first, second = driver.submit("merged"), driver.submit("merged")
    plain, third = driver.submit("plain", within_s=5), driver.submit("merged")
    assert [requests_of(batch) for batch in driver.running] == [[first], [second]]
    driver.finish(driver.running[0])
    assert [requests_of(batch) for batch in driver.running] == [[second]]
    driver.finish(driver.running[0])
    assert [requests_of(batch) for batch in driver.running] == [[plain]]
    driver.finish(driver.running[0])
    assert [requests_of(batch) for batch in driver.running] == [[third]]
    driver.finish(driver.running[0])
    assert driver.engine.slots.free == 1


def test_overlapping_batches_lend_their_slot_one_at_a_time():
    driver = Driver(slots=1, overlap=2)
    driver.submit("merged")
    driver.submit("merged")
    first, second = [driver.submit("plain", lender) for lender in list(driver.running)]
    assert [requests_of(batch) for batch in driver.running[2:]] == [[first]]
    driver.finish(driver.running[2])
    assert [requests_of(batch) for batch in driver.running[2:]] == [[second]]


def decisions(seed, is_lone):
    """Each batch that random requests to a quick model lead to."""
    rng, driver, made = random.Random(seed), Driver(slots=1 + seed % 2), []
    for number in range(400):
        name, rows = rng.choice(["merged", "merged", "plain"]), rng.choice([1, 1, 2, 4, 9])
        request = Request(rows, driver.now_s, priority=rng.choice([0, 0, 0, 1]))
        request.payload, request.group = (name, None), rng.choice("aab")
        driver.engine.submit(name, request, driver.now_s, is_lone=is_lone)
        driver.engine.step(driver.now_s)
        while driver.running and rng.random() < 0.8:
            batch = driver.running[0]
            pieces = [(each.arrived_s, each.due_s, *span) for each, *span in batch.pieces]
            made.append((number, pieces, batch.reason, batch.started_s, batch.predicted_s))
            driver.finish(batch)
        driver.step()
    return made


@pytest.mark.parametrize("seed", range(4))
def test_a_lone_request_skips_the_queue_and_changes_no_decision(seed):
    assert decisions(seed, is_lone=True) == decisions(seed, is_lone=False)


def test_loans_that_pass_each_other_on_offer_nothing():
    slots = Engine(1).slots
    slots.offer(Loan(object(), passes_on="a"), "b")
    slots.offer(Loan(object(), passes_on="b"), "a")
    assert not slots.can_borrow("a")


@pytest.mark.parametrize("seed", range(20))
def test_at_most_one_batch_a_slot_is_active_and_every_request_runs(seed):
    rng, slots = random.Random(seed), 1 + seed % 3
    driver, waiting, sent, done = Driver(slots), {}, [], []

    def active():
        return [batch for batch in driver.running if waiting.get(batch) in (None, *done)]

    for turn in range(2000):
        choice = rng.random() if turn < 300 else 1.0
        if choice < 0.35:
            sent.append(driver.submit(rng.choice(["merged", "plain"])))
        elif active():
            batch = rng.choice(active())
            if choice < 0.6 and requests_of(batch)[0].payload[0] == "plain":
                sent.append(driver.submit(rng.choice(["merged", "plain"]), batch))
                waiting[batch] = sent[-1]
            else:
                done += requests_of(batch)
                driver.finish(batch)
        else:
            driver.step()
        # A lender whose answer has come stays asleep while another batch has its slot.
        awake = []
        for batch in active():
            if driver.engine.slots.is_held_by(batch):
                slot = driver.engine.slots._slots[batch]
                awake += [batch] * (slot[-1] is batch)
        assert len(awake) <= slots
        if turn >= 300 and len(done) == len(sent):
            break
    assert sorted(map(id, done)) == sorted(map(id, sent))
    assert (driver.engine.slots.free, driver.engine.slots.offers) == (slots, {})


@pytest.mark.parametrize("overlap", [1, 2])
def test_the_tasks_of_all_methods_together_leave_a_slot(overlap):
    driver, tasks = Driver(slots=2, overlap=overlap, task_slots=1), []
    for name in ("plain", "merged", "plain"):
        tasks.append(Request(1, driver.now_s, math.inf, payload=(name, None)))
        tasks[-1].priority = TASK_PRIORITY
        driver.engine.submit(name, tasks[-1], driver.now_s)
        driver.step()
    live = driver.submit("plain")
    assert [requests_of(batch) for batch in driver.running] == [[tasks[0]], [live]]
    driver.finish(driver.running[1])
    for task in tasks:
        [batch] = driver.running
        assert requests_of(batch) == [task]
        driver.finish(batch)
