"""Advice that needs a restart, with the printed settings or with changed code.

The models are simulated: they sleep, and for long enough that a busy machine adds little.
"""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import stateful
from tests.support.advice import MOST_ROUNDS, call, follows, mean_rows, recent, waiting_share
from tests.support.serving import serve, serve_source, wait_until
from tests.support.signals import suspend
from tests.support.triton import DOUBLER, ONE_FLOAT, write_model

pytestmark = pytest.mark.full

IMPORTS = """
import asyncio, os, time
from collections.abc import AsyncIterator, Iterator
import corkserve
from corkserve import api, service
from tests.support.gate import hold
"""
ROW = {"rows": [1]}


def batched(seconds, api="", service=""):
    return f"""
@service({service})
class Model:
    @api(batchable=True, {api})
    def run(self, rows: list[int]) -> list[int]:
        time.sleep({seconds})
        return rows
"""


def sequences(slots, step, seconds=0.03, between="pass", service="", options=""):
    return f"""
@service({service})
class Model:
    @api(max_sequences={slots})
    async def run(self, rows: list[int]) -> AsyncIterator[str]:
        slot = corkserve.sequence_slot()
        for _ in range(rows[0]):
            await self.to_async.step([slot], {options})
            {between}
            yield "x"

    @api(private=True, {step})
    def step(self, rows: list, k: int = 0) -> list:
        time.sleep({seconds})
        return rows
"""


@pytest.fixture
def start(tmp_path, gate):
    def start(source, *settings):
        env = {**gate.env, "BENTOML_CONFIG_OPTIONS": " ".join(settings), "BENTOML_API_WORKERS": "1"}
        return serve_source(IMPORTS + source, tmp_path, env=env)

    return start


@pytest.fixture
def follow(start, advice):
    def follow(source, says, traffic, name="run", changed=None, settings=()):
        """Restart with the printed settings, or else as `changed`, until the finding has gone.

        Returns what `traffic` returned at first and at last.
        """
        results = []
        for _ in range(1 + (1 if changed else MOST_ROUNDS)):
            with start(source, *settings) as server:
                results.append(traffic(server))
                if len(results) > 1 and not advice.is_given(server, name):
                    return results[0], results[-1]
                printed = advice.read(server, says, name)
            assert printed or changed
            source, settings = (changed, settings) if changed else (source, [*settings, *printed])
        pytest.fail(f"{advice.id} stays, after {results} with {settings}")

    return follow


def measuring(measure, callers, requests, body=ROW, method="run"):
    def traffic(server):
        assert call(server, callers, [body] * requests) == {200: requests}
        return measure(server, method)

    return traffic


def arrive(server, per_s, count, **options):
    """Callers who do not wait for each other. Counts the statuses, with None for a hang-up."""
    replies = []
    for _ in range(count):
        replies.append(server.post_later("/run", ROW, **options))
        time.sleep(1 / per_s)
    left = [isinstance(reply.exception(), httpx.TimeoutException) for reply in replies]
    return Counter(
        None if has_left else each.result().status_code
        for each, has_left in zip(replies, left, strict=True)
    )


@follows("batching_disabled")
def test_batching_that_is_turned_on_merges(follow):
    off, traffic = ["services.Model.batching.enabled=false"], measuring(mean_rows, 4, 12)
    before, after = follow(batched(0.05), "Remove that setting", traffic, settings=off)
    assert before == 1 < after


PIPELINE = f"""{batched(0.05).replace("def run", "def embed")}
@service
class Front:
    model = corkserve.depends(Model)

    @api
    def run(self, rows: list[int]) -> list[int]:
        return self.model.embed(rows)
"""
ASYNC = PIPELINE.replace("def run", "async def run").replace(
    "self.model.", "await self.model.to_async."
)


@follows("starved_by_threads")
@pytest.mark.parametrize(
    ("says", "changed"), [('threads="auto"', None), ("async", ASYNC)], ids=["threads", "async"]
)
def test_a_caller_that_makes_calls_at_once_fills_batches(follow, says, changed):
    traffic = measuring(mean_rows, 4, 12, method="embed")
    before, after = follow(PIPELINE, says, traffic, "embed", changed)
    assert before == 1 < after


@follows("starved_by_limit")
@pytest.mark.parametrize(
    "source",
    [
        batched(0.5, "max_batch_size=4", 'traffic={"max_concurrency": 2}'),
        sequences(4, "batchable=True", 0.5, service='traffic={"max_concurrency": 2}'),
    ],
    ids=["batches", "slots"],
)
def test_a_higher_limit_admits_enough(follow, source):
    before, after = follow(source, "Admit enough", lambda server: call(server, 8, [ROW] * 8))
    assert 429 in before and after == {200: 8}


@follows("limit_refuses")
def test_a_raised_limit_refuses_nothing(follow):
    source = batched(0.1, "max_batch_size=2", 'traffic={"max_concurrency": 2}')
    before, after = follow(source, "Raise the limit", lambda server: call(server, 4, [ROW] * 24))
    assert before[429] >= 10 and after == {200: 24}


@follows("concurrency_mismatch")
def test_the_hint_becomes_what_a_replica_runs_at_once(follow):
    def hint(server):
        return server.get("/status.json").json()["methods"][0]["concurrency"]

    source = batched(0, "max_batch_size=16", 'traffic={"concurrency": 3}')
    assert follow(source, "Make them equal", hint) == (3, 16)


@follows("could_overlap")
def test_batches_that_mostly_wait_come_to_overlap(start, advice):
    def at_once(server):
        call(server, 6, [ROW] * 30)
        return server.metric("corkserve_max_concurrent_batches")

    source = batched(0.03, "max_batch_size=1")
    with start(source) as server:
        assert at_once(server) == 1
        settings = advice.read(server, "set max_concurrent_batches")
    with start(source, *settings) as server:
        wait_until(lambda: at_once(server) > 1)
        assert not advice.is_given(server)


@follows("no_gain")
def test_a_second_worker_shares_the_rows_of_a_model_that_loops(start, advice):
    source, bodies = batched("0.02 * len(rows)"), [{"rows": [1] * n} for n in (1, 6, 2)] * 4
    with start(source) as server:
        wait_until(lambda: call(server, 1, bodies) and advice.is_given(server))
        settings = advice.read(server, "more workers")
    with start(source, *settings) as server:
        call(server, 4, bodies)
        assert server.metric("corkserve_model_seconds_count", worker_index="2") > 0


@follows("queue_dominates")
def test_another_worker_shortens_the_queue(follow):
    source = batched(0.2, "max_batch_cost=1, max_concurrent_batches=2")
    before, after = follow(source, "Add a worker", measuring(waiting_share, 10, 40))
    assert after < before


STREAM = """
@service
class Model:
    @api(batchable=True)
    def run(self, rows: list[int]) -> Iterator[list[str]]:
        if rows[0] > 1:
            hold()
        yield ["x"] * len(rows)
"""


@follows("queue_dominates")
def test_a_newcomer_joins_sequences_that_run(start, advice, gate):
    with start(STREAM) as server:
        server.post_later("/run", {"rows": [2]})
        held = gate.next()
        for _ in range(12):
            server.post_later("/run", ROW)
        server.wait_for_metric("corkserve_queued_requests", 12)
        held.release()
        wait_until(lambda: recent(server)["requests"] == 13)
        advice.read(server, "with max_sequences, over a batchable step")
    with start(
        sequences(16, "batchable=True", 0, "rows[0] > 1 and await asyncio.to_thread(hold)")
    ) as server:
        first = server.post_later("/run", {"rows": [2]})
        held = gate.next()
        assert call(server, 12, [ROW] * 12) == {200: 12} and not first.done()
        held.release()
        gate.let_through()
        assert first.result().text == "xx" and not advice.is_given(server)


@follows("queue_dominates")
def test_dynamic_batching_merges_a_triton_models_requests(tmp_path, advice):
    model = DOUBLER.replace("xs = ", "import time; time.sleep(0.05); xs = ")
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [1]}]}
    for added in ("", "dynamic_batching { }"):
        write_model(tmp_path / "m", f"max_batch_size: 8 {added} {ONE_FLOAT}", {"1/model.py": model})
        with serve(".", tmp_path) as server:
            assert call(server, 8, [body] * 40, "v2/models/m/infer") == {200: 40}
            if added:
                assert not advice.is_given(server, "infer") and mean_rows(server, "infer") > 1
            else:
                advice.read(server, "add dynamic_batching { }", "infer")


@follows("overload")
def test_the_printed_workers_and_queue_serve_the_load(follow):
    source = batched(0.25, "max_batch_size=1, max_latency_ms=1000")
    before, after = follow(source, "That load needs", lambda server: arrive(server, 10, 40))
    assert before[503] >= 10 and after == {200: 40}


@follows("callers_hang_up")
def test_with_the_printed_workers_and_target_no_caller_leaves(start, advice):
    source = batched(0.2, "max_batch_size=1")
    with start(source) as server:
        wait_until(lambda: arrive(server, 10, 30, timeout=1.5)[None] and advice.is_given(server))
        settings = advice.read(server, "With max_latency_ms below their patience")
    with start(source, *settings) as server:
        statuses = arrive(server, 10, 40, timeout=1.5)
        assert statuses[200] > 30 and not advice.is_given(server)


@follows("slots_full")
@pytest.mark.parametrize(
    ("seconds", "says"),
    [(0.03, "Raise max_sequences"), ("0.03 * len(rows)", "More slots would only slow")],
    ids=["slots", "workers"],
)
def test_more_slots_or_workers_end_the_wait_for_one(follow, seconds, says):
    def traffic(server):
        call(server, 1, [{"rows": [10]}])  # So that the cost of a small step is known.
        return measuring(waiting_share, 4, 16, {"rows": [6]})(server)

    before, after = follow(sequences(2, "batchable=True", seconds), says, traffic)
    assert after < before


LONG = measuring(mean_rows, 4, 4, {"rows": [24]}, "step")


@follows("steps_exceed_batch")
def test_a_batch_for_every_slot_ends_the_turns(follow):
    source = sequences(4, "batchable=True, max_batch_size=2")
    before, after = follow(source, "Raise max_batch_size", LONG, "step")
    assert before <= 2 < after


@follows("steps_apart")
@pytest.mark.parametrize(
    ("says", "source"),
    [
        ("set batchable=True", sequences(4, "", 0.015)),
        ("Raise max_batch_cost", sequences(4, "batchable=True, max_batch_cost=1", 0.015)),
        (
            "into a step",
            sequences(4, "batchable=True", 0.02, "await asyncio.sleep(0.03 + 0.007 * slot)"),
        ),
    ],
    ids=["plain", "cost", "late"],
)
def test_steps_come_to_share_a_batch(follow, says, source):
    before, after = follow(source, says, LONG, "step", sequences(4, "batchable=True", 0.04))
    assert before < after


@follows("fragmented")
def test_steps_merge_once_what_differs_is_in_the_row(follow):
    source = sequences(4, "batchable=True", 0.015, options="k=slot")
    changed = source.replace("[slot], k=slot", "[(slot, slot)]")
    before, after = follow(source, "in the row", LONG, "step", changed)
    assert before == 1 < after


@follows("calls_fail")
def test_a_longer_timeout_lets_the_requests_finish(follow):
    source = batched(1, service='traffic={"timeout": 0.3}')
    changed = source.replace("0.3", "60")
    results = follow(source, "Raise it", lambda server: call(server, 1, [ROW]), changed=changed)
    assert results == ({504: 1}, {200: 1})


@follows("calls_fail")
def test_the_log_says_how_a_worker_died(start, advice):
    with start(batched("os._exit(7)", "retry_on_crash=False")) as server:
        assert call(server, 1, [ROW]) == {500: 1}
        server.wait_for_log("is ready again")
        advice.read(server, "log says how")
        assert "Model:1 exited with status 7" in server.log


@follows("calls_fail")
def test_the_log_has_the_traceback_of_a_task_that_nobody_asks_after(start, advice, tmp_path):
    source = batched("{}['the cause']").replace("@api", "@corkserve.task")
    with start(source, f"api_server.tasks.url=sqlite:///{tmp_path}/tasks.db") as server:
        assert server.post("/run/submit", ROW).is_success
        wait_until(lambda: advice.is_given(server))
        advice.read(server, "Its workers' log has each traceback")
        server.wait_for_log("KeyError: 'the cause'")


@follows("worker_restarted")
def test_a_longer_batch_timeout_spares_the_worker(start, advice):
    source = batched(2.5, "retry_on_crash=False")
    with start(source, "services.Model.batch_timeout_s=1.5") as server:
        assert call(server, 1, [ROW]) == {500: 1}
        server.wait_for_log("is ready again")
        advice.read(server, "batch_timeout_s, raise that", "Model")
        assert "hung for longer than batch_timeout_s" in server.log
    with start(source, "services.Model.batch_timeout_s=60") as server:
        assert call(server, 1, [ROW]) == {200: 1} and not advice.is_given(server, "Model")


@follows("worker_silent")
def test_a_hung_worker_is_replaced(start, advice):
    with start(batched(0), "services.Model.batch_timeout_s=3") as server:
        suspend(server.children()["Model:1"])
        advice.read(server, "is replaced after batch_timeout_s")
        server.wait_for_log("is ready again")
        assert call(server, 1, [ROW]) == {200: 1} and not advice.is_given(server)


@follows("requests_refused")
def test_the_limit_that_the_replies_name_is_the_one_to_raise(start, advice, gate):
    source, body = (
        batched("hold() or 0 if rows[0] > 1 else 0", "max_batch_size=400"),
        {"rows": [1] * 200},
    )
    for size in ("1000", "100000"):
        with start(source, f"api_server.max_queued_size={size}") as server:
            first = server.post_later("/run", {"rows": [2] * 400})
            held = gate.next()
            replies = [server.post_later("/run", body) for _ in range(10)]
            if size == "1000":
                assert all("api_server.max_queued_size" in each.result().text for each in replies)
                advice.read(server, "If it names a limit, raise that")
                held.release()
            else:
                server.wait_for_metric("corkserve_queued_requests", 10)
                held.release()
                assert all(each.result().is_success for each in replies)
                assert not advice.is_given(server)
            assert first.result().is_success


@follows("key_file_rejected")
def test_a_mended_key_file_comes_into_force(start, advice, tmp_path, monkeypatch):
    def write(text):
        (tmp_path / "new").write_text(text)
        (tmp_path / "new").replace(tmp_path / "keys.yaml")

    def status_with(key):
        return server.post("/run", ROW, headers={"authorization": f"Bearer {key}"}).status_code

    write("oak: old-key-0123456789")
    settings = f"api_server.api_keys_file={tmp_path}/keys.yaml", "api_server.auth_token=token"
    with start(batched(0), *settings) as server:
        server.http.headers["authorization"] = "Bearer token"
        monkeypatch.setenv("CORKSERVE_AUTH_TOKEN", "token")
        write("elm: [new-key-0123456789")
        wait_until(lambda: advice.is_given(server, "api_server"))
        advice.read(server, "Mend the file", "api_server")
        assert (status_with("old-key-0123456789"), status_with("new-key-0123456789")) == (200, 401)
        write("elm: new-key-0123456789")
        wait_until(lambda: not advice.is_given(server, "api_server"))
        assert (status_with("old-key-0123456789"), status_with("new-key-0123456789")) == (401, 200)


@follows("queue_dominates")
def test_more_slots_end_a_stateful_sequences_wait(tmp_path, advice):
    def sequence(number):
        for place in ({"start": True}, {"end": True}):
            stateful.told(server.post("/v2/models/m/infer", stateful.body(number, **place)))

    for slots in (1, 8):
        stateful.write_sums(tmp_path / "m", slots=slots)
        slow = stateful.SUMS.replace("batch = [", "import time; time.sleep(0.05); batch = [")
        write_model(tmp_path / "m", None, {"1/model.py": slow})
        with serve(".", tmp_path) as server, ThreadPoolExecutor(8) as pool:
            list(pool.map(sequence, range(1, 17)))
            if slots == 1:
                advice.read(server, "max_batch_size for a direct model", "infer")
            else:
                assert not advice.is_given(server, "infer")
