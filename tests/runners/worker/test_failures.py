"""One bad input fails alone, and whatever a model does, every caller gets an answer."""

import asyncio
import threading

import pytest
import torch

from corkserve.exceptions import CorkserveException, InvalidArgument, Overloaded
from tests.support.recording import recorded

EIGHT = [[n] for n in range(8)]


def fails_on(bad, make_error):
    def model(rows):
        if bad in rows:
            raise make_error(rows)
        return rows

    return model


def test_bisection_finds_the_bad_request_in_at_most_seven_calls():
    with recorded(fails_on(2, InvalidArgument)) as model:
        replies = model.together(*EIGHT)
        assert str(replies.pop(2).error()) == "[2]"
        assert [reply.result() for reply in replies] == EIGHT[:2] + EIGHT[3:]
    assert len(model.batches) <= 7


def test_when_everything_fails_the_work_is_bounded_and_no_text_crosses():
    def model(rows):
        raise InvalidArgument(f"rows {rows}")

    with recorded(model, max_batch_size=64) as served:
        for n, reply in enumerate(served.together(*([n] for n in range(64)))):
            assert "rows [" not in str(reply.error()) or str(reply.error()) == f"rows [{n}]"
    assert len(served.batches) < 2 * 64


def test_with_isolation_off_nothing_runs_twice_and_batch_mates_see_no_text(caplog):
    with recorded(fails_on(2, lambda rows: InvalidArgument("secret")), isolate_failures=False) as m:
        for reply in m.together(*EIGHT):
            assert reply.error().error_code == 500
            assert "secret" not in str(reply.error())
        assert len(m.batches) == 1
        assert str(m.send([2]).error()) == "secret"  # Alone, the error is its own.
    assert "secret" in caplog.text


@pytest.mark.parametrize("wrap", [list, lambda rows: {"label": rows, "rank": [0] * len(rows)}])
def test_an_exception_in_a_rows_place_fails_only_that_caller(wrap):
    def model(rows):
        return wrap([InvalidArgument(f"{row} is odd") if row % 2 else row for row in rows])

    with recorded(model) as served:
        good, bad, also_good = served.together([0], [2, 3], [4])
        assert (good.result(), also_good.result()) == (wrap([0]), wrap([4]))
        assert str(bad.error()) == "3 is odd"
    assert len(served.batches) == 1


@pytest.mark.parametrize("kind", [MemoryError, torch.cuda.OutOfMemoryError])
def test_out_of_memory_splits_the_batch_and_lowers_the_ceiling(kind, caplog):
    def model(rows):
        if len(rows) > 4:
            raise kind
        return rows

    requests = [list(range(9)), *([n] for n in range(10, 17))]
    with recorded(model, max_batch_size=16) as served:
        assert [reply.result() for reply in served.together(*requests)] == requests
        assert served.caller.metric("corkserve_batch_ceiling_rows") < 8
    assert "ran out of memory on 16 rows" in caplog.text


def test_a_row_that_never_fits_in_memory_fails_alone():
    with recorded(fails_on(1, MemoryError)) as model:
        good, bad = model.together([0], [1])
        assert good.result() == [0]
        assert "MemoryError" in str(bad.error())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_gpu_runs_out_of_memory_and_every_caller_is_answered():
    row_bytes = torch.cuda.mem_get_info()[0] // 5

    def model(rows):
        torch.empty(len(rows) * row_bytes, dtype=torch.uint8, device="cuda")
        return rows

    with recorded(model) as served:
        assert [reply.result() for reply in served.together(*EIGHT)] == EIGHT
        assert served.caller.metric("corkserve_batch_ceiling_rows") < 8


class Unprintable(Exception):
    def __str__(self):
        return self.never_set


class OddStatus(CorkserveException):
    error_code = 499  # Not in `HTTPStatus`.


class ForgetfulRefusal(Overloaded):
    def __init__(self, rows):
        pass


@pytest.mark.parametrize(
    "make_error",
    [
        SystemExit,
        KeyboardInterrupt,
        StopIteration,
        asyncio.CancelledError,
        Unprintable,
        OddStatus,
        lambda rows: ValueError("\udcff"),
    ],
)
def test_an_odd_exception_fails_one_caller_and_harms_no_other(make_error, caplog):
    caplog.set_level("CRITICAL", "corkserve")  # pytest-xdist cannot report a lone surrogate.
    with recorded(fails_on(1, make_error), max_batch_size=2) as model:
        first, bad, last = model.together([0], [1], [2])
        assert not isinstance(bad.error(), Overloaded | None)
        assert (first.result(), last.result()) == ([0], [2])


def test_a_subclass_that_skips_our_constructor_is_still_answered():
    with recorded(fails_on(1, ForgetfulRefusal)) as model:
        assert model.send([1]).error().error_code == 503


def test_a_result_that_cannot_be_sent_fails_only_its_caller():
    with recorded(lambda rows: [row or threading.Lock() for row in rows]) as model:
        bad, good = model.together([0], [1])
        assert "cannot be sent" in str(bad.error())
        assert good.result() == [1]


def test_a_length_function_that_raises_fails_only_its_caller():
    with recorded(length=len) as model:
        bad, good = model.together([5], ["five"])
        assert "TypeError" in str(bad.error())
        assert good.result() == ["five"]


@pytest.mark.parametrize("length", [0, -3, 10**30])
def test_an_odd_length_harms_nobody(length):
    with recorded(length=lambda row: row) as model:
        for _ in range(6):
            odd, good = model.together([length], [7])
            assert odd.error() is not None or odd.result() == [length]
            assert good.result() == [7]
