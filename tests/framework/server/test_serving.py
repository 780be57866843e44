"""A whole server over HTTP: answers, statuses, limits, metrics and logs."""

import io
import re
import time

import httpx
import numpy as np
import pytest

from tests.support.bodies import NPY, npy
from tests.support.serving import serve_source
from tests.support.signals import suspend

SOURCE = """
    import corkserve
    import numpy as np
    from tests.support.gate import hold

    @corkserve.service
    class Model:
        @corkserve.api(batchable=True, max_batch_size=16)
        def held(self, rows: list[int]) -> list[int]:
            hold(rows)
            return rows

        @corkserve.api(batchable=True, max_batch_size=4, max_queue_size=10)
        def bounded(self, rows: list[int]) -> list[int]:
            return rows

        @corkserve.api(batchable=True)
        def echo(self, rows: np.ndarray) -> np.ndarray:
            return rows

        @corkserve.api(batchable=True, max_batch_size=2)
        def pairs(self, rows: list[int]) -> list[list[int]]:
            return tuple([row, -row] for row in rows)

        @corkserve.api(batchable=True, isolate_failures=False)
        def fragile(self, rows: list[str]) -> list[str]:
            raise corkserve.exceptions.InvalidArgument(f"cannot take {rows}")

        @corkserve.api(batchable=True)
        def picky(self, rows: list[str]) -> list[str]:
            if "bad" in rows:
                raise ValueError(f"cannot take {rows}")
            return rows[1:] if "short" in rows else rows
"""
REQUESTS = "bentoml_service_request_total"
QUEUED = "corkserve_queued_requests"


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    with serve_source(SOURCE, tmp_path_factory.mktemp("serving"), env=gate.env) as server:
        yield server


@pytest.fixture
def blocker(server, gate):
    """Keeps the worker's slot until it is released."""
    reply = server.post_later("/held", {"rows": [0]})
    held = gate.next()
    yield held
    held.release()
    assert reply.result().json() == [0]


def queue(server, path, *requests, **options):
    before = server.metric(QUEUED)
    replies = [server.post_later(path, {"rows": rows}, **options) for rows in requests]
    server.wait_for_metric(QUEUED, before + len(requests))
    return replies


def test_start_up_prints_each_methods_settings(server):
    server.wait_for_log(r"POST /held: max_batch_size=16 max_latency_ms=60000 batch_dim=0")


@pytest.mark.parametrize(
    "path", ["/livez", "/healthz", "/readyz", "/schema.json", "/docs.json", "/"]
)
def test_every_server_has_these_pages(server, path):
    assert server.get(path).status_code == 200


def test_a_10_mb_array_is_echoed_bit_for_bit_at_its_raw_size(server):
    # Any bit pattern, NaN payloads included, and more rows than one batch takes.
    array = np.frombuffer(np.random.default_rng(0).bytes(10_000_000), "float32").reshape(250, -1)
    reply = server.post("/echo", content=npy(array), headers={"content-type": NPY, "accept": NPY})
    echoed = np.load(io.BytesIO(reply.content))
    assert (echoed.dtype, echoed.shape) == (array.dtype, array.shape)
    assert echoed.tobytes() == array.tobytes()
    assert len(reply.content) < 1.01 * array.nbytes


def test_a_batch_counts_its_rows_its_requests_and_its_reason(server, gate, blocker):
    names = [
        "bentoml_service_adaptive_batch_size_sum",
        "bentoml_runner_adaptive_batch_size_sum",
        "corkserve_batch_requests_sum",
        "corkserve_batch_releases_total",
    ]
    requests = [[4 * n + row for row in range(4)] for n in range(4)]
    replies = queue(server, "/held", *requests)
    before = np.array([server.metric(name, method_name="held") for name in names])
    blocker.release()
    assert sorted(*gate.let_through()) == list(range(16))
    assert [reply.result().json() for reply in replies] == requests
    for name, expected in zip(names, before + np.array([16, 16, 4, 1]), strict=True):
        assert server.metric(name, method_name="held") == expected


def test_a_requests_duration_includes_its_time_in_the_queue(server, blocker):
    name = "bentoml_service_request_duration_seconds_sum"
    before = server.metric(name, endpoint="/echo")
    (reply,) = queue(server, "/echo", [1])
    time.sleep(0.2)
    blocker.release()
    reply.result()
    assert server.metric(name, endpoint="/echo") - before >= 0.2


def test_a_full_queue_gives_a_prompt_503_with_a_reason(server, blocker):
    waiting = queue(server, "/bounded", *([n] for n in range(10)))
    for n in range(40):
        refused = server.post("/bounded", {"rows": [n]})
        assert (refused.status_code, refused.json()["reason"]) == (503, "queue_full")
        assert int(refused.headers["retry-after"]) >= 1
    blocker.release()
    assert [reply.result().json() for reply in waiting] == [[n] for n in range(10)]


def test_a_deadline_is_refused_while_the_model_runs_and_never_reaches_it(server, gate, blocker):
    assert server.post("/held", {"rows": [1]}, headers={"X-Deadline-Ms": "100"}).status_code == 503
    (reply,) = queue(server, "/held", [2])
    blocker.release()
    assert gate.let_through() == [[2]]
    assert reply.result().json() == [2]


def test_an_urgent_request_is_in_the_next_batch(server, gate, blocker):
    replies = queue(server, "/held", *([n] for n in range(20)), headers={"X-Priority": "9"})
    replies += queue(server, "/held", [20], headers={"X-Priority": "1"})
    blocker.release()
    (seen,) = gate.let_through()
    assert 20 in seen
    while len(seen) < 21:
        seen += gate.let_through()[0]
    assert [reply.result().json() for reply in replies] == [[n] for n in range(21)]


def test_one_bad_request_fails_alone_and_its_traceback_stays_in_the_log(server, blocker):
    bad, *good = queue(server, "/picky", ["bad"], ["a"], ["b"])
    blocker.release()
    assert [reply.result().json() for reply in good] == [["a"], ["b"]]
    assert bad.result().status_code == 500
    assert "cannot take" not in bad.result().text
    server.wait_for_log(r"ValueError: cannot take \['bad'\]")


def test_without_isolation_no_batch_mate_sees_the_errors_text(server, blocker):
    replies = queue(server, "/fragile", ["secret"], ["other"])
    blocker.release()
    for reply in replies:
        assert reply.result().status_code == 500
        assert "secret" not in reply.result().text
    alone = server.post("/fragile", {"rows": ["mine"]})
    assert (alone.status_code, alone.json()) == (400, [{"error": "cannot take ['mine']"}])


def test_a_wrong_row_count_is_explained_to_the_caller(server):
    reply = server.post("/picky", {"rows": ["short", "b"]})
    assert reply.status_code == 500
    assert "expected 2 rows along batch_dim 0, got 1" in reply.json()["error"]


def test_a_tuple_holds_rows_where_the_hint_says_list(server):
    assert server.post("/pairs", {"rows": [1, 2]}).json() == [[1, -1], [2, -2]]
    assert server.post("/pairs", {"rows": [1, 2, 3]}).json() == [[1, -1], [2, -2], [3, -3]]


def test_an_empty_request_gets_an_empty_answer(server):
    assert server.post("/picky", {"rows": []}).json() == []


def test_a_path_from_a_client_makes_no_series_and_no_log_line_of_its_own(server):
    assert server.get("/absent%0Aforged").status_code == 404
    server.wait_for_log(re.escape(r"GET '/absent\nforged' 404"))
    assert "absent" not in server.get("/metrics").text


def test_the_access_log_has_requests_but_not_probes(server):
    server.get("/livez")
    request_id = server.post("/picky", {"rows": ["a"]}).headers["x-bentoml-request-id"]
    server.wait_for_log(rf"POST '/picky' 200 [\d.]+ms .* id={request_id}")
    assert "/livez" not in server.log


def test_limits_give_429_and_504_and_the_access_log_can_be_off(tmp_path, gate):
    options = "api_server.traffic.max_concurrency=2 api_server.logging.access.enabled=false"
    env = {**gate.env, "BENTOML_CONFIG_OPTIONS": options}
    with serve_source(SOURCE, tmp_path, "--timeout", "2", env=env) as server:
        server.wait_for_log(r"WARNING.*(max_concurrency.*max_batch_size|max_batch_size.*max_conc)")
        running = server.post_later("/held", {"rows": [1]})
        held = gate.next()
        (waiting,) = queue(server, "/picky", ["a"])
        refused = server.post("/picky", {"rows": ["b"]})
        assert refused.status_code == 429 and "Too many requests" in refused.text
        assert running.result().status_code == 504
        assert "traffic.timeout" in running.result().text
        assert waiting.result().status_code in (503, 504)
        held.release()
        assert server.post("/picky", {"rows": ["c"]}).json() == ["c"]
        assert server.metric(REQUESTS, http_response_code="429") == 1
        server.stop()
    assert "'/picky'" not in server.log


def test_metrics_add_up_over_api_servers_and_workers(tmp_path, gate):
    env = {**gate.env, "BENTOML_CONFIG_OPTIONS": "runners.workers=2"}
    with serve_source(SOURCE, tmp_path, "--api-workers", "2", env=env) as server:
        sent, children = 0, server.children()
        for stopped, serving in (("api:1", "api:2"), ("api:2", "api:1")):
            suspend(children[stopped])  # So that the other one accepts every connection.
            with httpx.Client(base_url=server.url, verify=False) as client:
                for n in range(20):
                    assert client.post("/bounded", json={"rows": [n] * 9}).json() == [n] * 9
                    sent += 1
            children[stopped].resume()
            server.wait_for_log(rf"\[{serving}\] .*'/bounded' 200", 20)
        assert server.metric(REQUESTS, endpoint="/bounded", http_response_code="200") == sent
        sizes = "bentoml_service_adaptive_batch_size_sum"
        rows = [server.metric(sizes, worker_index=index) for index in "12"]
        assert sum(rows) == 9 * sent
        assert min(rows) > 0
