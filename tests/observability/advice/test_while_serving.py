"""Advice that is followed on one server: with `corkserve set`, or by callers who change.

Where it asks for other code, the server also has the method as it is after that change.
The models are simulated: they sleep.
"""

import time

import pytest
from click.testing import CliRunner

from corkserve.cli import main
from tests.support.advice import MOST_ROUNDS, call, follows, mean_rows, recent, waiting_share
from tests.support.serving import serve_source, wait_until
from tests.support.status import findings_of

SOURCE = """
import os, time
import numpy as np
import corkserve
from corkserve import Batched, api
from tests.support.gate import hold

def model(rows, fixed_s=0.02, row_s=0.0):
    time.sleep(fixed_s + row_s * len(rows))
    return rows

@corkserve.service(logging={"access": {"enabled": False}}, admin_token="t")
class Clinic:
    @api
    def block(self) -> None:
        hold()

    @api
    def plain(self, row: int) -> int:
        return model([row])[0]

    @api(batchable=True)
    def plain_changed(self, rows: list[int]) -> list[int]:
        return model(rows)

    @api(batchable=True)
    def untyped(self, rows):
        return rows

    @api(batchable=True)
    def untyped_changed(self, rows: list[str]) -> list[str]:
        return rows

    @api(batchable=True)
    def optional(self, rows: list[int], k: int) -> list[int]:
        return model(rows)

    @api(batchable=True)
    def optional_changed(self, rows: list[int], k: Batched[list[int]]) -> list[int]:
        return model(rows)

    @api(batchable=True)
    def shaped(self, rows: np.ndarray) -> np.ndarray:
        return model(rows).sum(1)

    @api(batchable=True, pad_value=0)
    def shaped_changed(self, rows: np.ndarray) -> np.ndarray:
        return model(rows).sum(1)

    @api(batchable=True)
    def lonely(self, rows: list[int]) -> list[int]:
        return model(rows)

    @api(batchable=True, max_batch_size=2)
    def capped(self, rows: list[int]) -> list[int]:
        return model(rows, 0.05)

    @api(batchable=True)
    def looped(self, rows: list[int]) -> list[int]:
        return model(rows, 0, 0.01)

    @api(batchable=True)
    def looped_changed(self, rows: list[int]) -> list[int]:
        return model(rows, 0.01)

    @api(batchable=True, max_batch_size=16, buckets=[16])
    def bucketed(self, rows: list[int]) -> list[int]:
        return rows

    @api(batchable=True, pad_value=0)
    def padded(self, rows: np.ndarray) -> np.ndarray:
        return model(rows, 0.002)[:, 0]

    @api(batchable=True, max_batch_size=4)
    def split(self, rows: list[int]) -> list[int]:
        return rows

    @api(batchable=True, strategy="fixed_window", strategy_options={"max_wait_ms": 100})
    def windowed(self, rows: list[int]) -> list[int]:
        return model(rows)

    @api(batchable=True, max_latency_ms=50)
    def slow(self, rows: list[int]) -> list[int]:
        return model(rows, 0.3)

    @api(batchable=True, max_batch_size=8)
    def hungry(self, rows: list[int]) -> list[int]:
        if len(rows) > 4:
            raise MemoryError
        return rows

    @api(batchable=True, max_queue_size=2)
    def bursty(self, rows: list[int]) -> list[int]:
        return model(rows, 0.001)

    @api(batchable=True, max_batch_size=1, max_latency_ms=200)
    def hurried(self, rows: list[int]) -> list[int]:
        return model(rows, 0.04)

    @api
    def raises(self) -> None:
        raise KeyError("the cause")

    @api
    def blames(self) -> None:
        raise corkserve.exceptions.InvalidArgument("the cause")

    @api
    def sets_status(self, context: corkserve.Context) -> None:
        context.response.status_code = 500

    @api
    def unavailable(self) -> None:
        raise corkserve.exceptions.ServiceUnavailable("the cause")

    @api(batchable=True)
    def short(self, rows: list[int]) -> list[int]:
        return rows[:1]

    @api(batchable=True)
    def short_changed(self, rows: list[int]) -> list[int]:
        return rows
"""
ROW = {"rows": [1]}


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    with serve_source(SOURCE, tmp_path_factory.mktemp("clinic"), env=gate.env) as server:
        server.gate = gate
        yield server


def set_(server, *settings):
    done = CliRunner().invoke(main, ["set", *settings, "--url", server.url, "--token", "t"])
    assert done.exit_code == 0, done.output


def together(server, method, bodies):
    """All are in the queue, or refused, before the first runs. Returns how many succeeded."""
    blocker = server.post_later("/block", {})
    held, replies = server.gate.next(), []

    def have_arrived():
        queued = server.metric("corkserve_queued_requests", method_name=method)
        return queued + sum(reply.done() for reply in replies) == len(bodies)

    try:
        replies += [server.post_later(f"/{method}", body) for body in bodies]
        wait_until(have_arrived)
    finally:
        held.release()
    blocker.result()
    return sum(reply.result().is_success for reply in replies)


def follow(advice, server, method, says, traffic):
    """Set what it prints until the same traffic gives the finding no more."""
    traffic()
    for _ in range(MOST_ROUNDS):
        set_(server, *advice.read(server, says, method))
        result = traffic()
        if not advice.is_given(server, method):
            return result
    pytest.fail(f"{advice.id} stays")


@follows("not_batchable")
def test_a_method_that_takes_a_list_merges_the_requests_that_waited(server, advice):
    together(server, "plain", [{"row": 1}] * 20)
    advice.read(server, "set batchable=True", "plain")
    together(server, "plain_changed", [ROW] * 20)
    assert not advice.is_given(server, "plain_changed") and mean_rows(server, "plain_changed") > 1


@follows("unbatchable_type")
def test_a_list_can_be_batched(server, advice):
    assert call(server, 1, [{"rows": "a"}], "untyped") == {400: 1}
    advice.read(server, "Make the batched parameter a list", "untyped")
    assert call(server, 1, [{"rows": ["a"]}], "untyped_changed") == {200: 1}
    assert not advice.is_given(server, "untyped_changed")


@follows("fragmented")
def test_options_that_are_marked_batched_merge(server, advice):
    together(server, "optional", [{**ROW, "k": k} for k in range(15)])
    advice.read(server, "marked Batched", "optional")
    assert together(server, "optional_changed", [{**ROW, "k": [k]} for k in range(15)]) == 15
    assert mean_rows(server, "optional") == 1 < mean_rows(server, "optional_changed")


@follows("fragmented")
def test_lengths_merge_with_a_pad_value(server, advice):
    bodies = [{"rows": [[1] * length]} for length in range(20, 35)]
    together(server, "shaped", bodies)
    advice.read(server, "Set pad_value", "shaped")
    assert together(server, "shaped_changed", bodies) == 15
    assert mean_rows(server, "shaped") == 1 < mean_rows(server, "shaped_changed")


@pytest.mark.full
@follows("never_overlap")
def test_concurrent_callers_share_batches_as_the_command_shows(server, advice):
    call(server, 1, [ROW] * 20, "lonely")
    advice.read(server, "`corkserve bench URL --concurrency 1,8,64`", "lonely")
    command = f"bench {server.url}/lonely --concurrency 1,8,64 --duration 1 --warmup 0"
    done = CliRunner().invoke(main, command.split())
    assert done.exit_code == 0, done.output
    assert not advice.is_given(server, "lonely") and mean_rows(server, "lonely") > 1


@pytest.mark.full
@follows("at_the_cap")
def test_a_larger_cap_is_used(server, advice):
    call(server, 1, [ROW] * 4, "capped")
    follow(advice, server, "capped", "Raise max_b", lambda: call(server, 8, [ROW] * 90, "capped"))
    assert mean_rows(server, "capped") > 2


@pytest.mark.full
@follows("no_gain")
def test_a_model_that_takes_its_rows_at_once_gains(server, advice):
    bodies = [{"rows": [1] * rows} for rows in (1, 8, 2)] * 6
    # On a busy machine, late wake-ups look like a fixed cost for a while.
    wait_until(lambda: call(server, 1, bodies, "looped") and advice.is_given(server, "looped"))
    advice.read(server, "all its rows at once", "looped")
    assert call(server, 1, bodies, "looped_changed") == {200: 18}
    assert not advice.is_given(server, "looped_changed")


@follows("bucket_waste")
def test_the_added_bucket_needs_no_padding(server, advice):
    bodies = [{"rows": [1, 2, 3]}] * 10
    follow(advice, server, "bucketed", "Add a bucket", lambda: call(server, 1, bodies, "bucketed"))
    assert (recent(server, "bucketed")["rows"], recent(server, "bucketed")["padding_rows"]) == (
        30,
        0,
    )


@pytest.mark.full
@follows("length_waste")
def test_a_cap_on_cost_keeps_short_rows_from_long_ones(server, advice):
    bodies = [{"rows": [[1.0] * length]} for length in (1, 1, 100, 1, 1, 1)]

    def traffic():
        return sum(together(server, "padded", bodies) for _ in range(10))

    assert follow(advice, server, "padded", "Cap rows times longest length", traffic) == 60
    assert mean_rows(server, "padded") > 1


@follows("requests_split")
def test_a_batch_as_large_as_the_requests_keeps_them_whole(server, advice):
    bodies = [{"rows": [1] * 10}] * 4
    follow(advice, server, "split", "Raise max_b", lambda: call(server, 1, bodies, "split"))
    assert mean_rows(server, "split") == 10


@pytest.mark.full
@follows("queue_dominates")
def test_the_adaptive_strategy_holds_no_lone_request(server, advice):
    follow(advice, server, "windowed", "strategy", lambda: call(server, 1, [ROW] * 10, "windowed"))
    assert waiting_share(server, "windowed") < 0.5


@pytest.mark.full
@follows("target_too_low")
def test_a_higher_target_has_room_for_the_batch_ahead(server, advice):
    call(server, 1, [ROW] * 3, "slow")
    assert 503 in call(server, 3, [ROW] * 6, "slow")
    set_(server, *advice.read(server, "Allow for the batch ahead", "slow"))
    assert call(server, 3, [ROW] * 6, "slow") == {200: 6} and not advice.is_given(server, "slow")


@follows("memory_ceiling")
def test_a_lower_cap_never_runs_out_of_memory(server, advice):
    def failed():
        return server.metric("corkserve_failed_calls_total", method_name="hungry")

    bodies = [{"rows": [1] * 8}]
    follow(advice, server, "hungry", "Lower max_b", lambda: call(server, 1, bodies, "hungry"))
    before = failed()
    assert call(server, 1, bodies * 40, "hungry") == {200: 40} and failed() == before > 0


def idle_until_given(advice, server, method):
    """Quiet time after a burst makes the workers' average load low."""

    def is_given():
        time.sleep(0.3)
        return call(server, 1, [ROW], method) and advice.is_given(server, method)

    wait_until(is_given)


@follows("bursts_refused")
def test_a_longer_queue_holds_the_burst(server, advice):
    assert together(server, "bursty", [ROW] * 20) == 2
    idle_until_given(advice, server, "bursty")
    set_(server, *advice.read(server, "Raise max_queue_size", "bursty"))
    assert together(server, "bursty", [ROW] * 20) == 20 and not advice.is_given(server, "bursty")


@pytest.mark.full
@follows("bursts_refused")
def test_a_later_target_holds_the_burst(server, advice):
    call(server, 1, [ROW] * 10, "hurried")
    assert together(server, "hurried", [ROW] * 20) <= 10
    idle_until_given(advice, server, "hurried")
    advice.read(server, "Raise max_latency_ms", "hurried")
    set_(server, "max_latency_ms=60000", "--method", "hurried")
    assert together(server, "hurried", [ROW] * 20) == 20 and not advice.is_given(server, "hurried")


@follows("calls_fail")
def test_the_log_has_the_traceback_under_the_replys_id(server, advice):
    reply = server.post("/raises", {})
    advice.read(server, "under the X-BentoML-Request-ID", "raises")
    server.wait_for_log(rf"id={reply.headers['x-bentoml-request-id']}\n(  .*\n)+.*the cause")


@follows("calls_fail")
def test_the_replies_have_the_cause_of_a_4xx(server, advice):
    replies = [server.post("/blames", {}) for _ in range(10)]
    advice.read(server, "the replies if their status is 4xx", "blames")
    assert all("the cause" in reply.text for reply in replies)


@follows("calls_fail")
@pytest.mark.parametrize("method", ["sets_status", "unavailable"])
def test_a_status_that_the_log_does_not_explain_is_put_down_to_the_code(server, advice, method):
    assert server.post(f"/{method}", {}).is_server_error
    advice.read(server, "See the code", method)
    assert f"Clinic.{method} failed" not in server.log


@follows("calls_fail")
def test_a_row_for_each_row_succeeds(server, advice):
    assert call(server, 1, [{"rows": [1, 2]}], "short") == {500: 1}
    advice.read(server, "Return one row for each row", "short")
    assert call(server, 1, [{"rows": [1, 2]}], "short_changed") == {200: 1}
    assert findings_of(server, "short_changed") == {}
