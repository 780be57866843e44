"""What doctor says of a service that has a sync task beside live methods."""

import time

import pytest

import corkserve
from tests.support.advice import follows
from tests.support.gate import Gate
from tests.support.serving import serve_source, wait_until
from tests.support.status import findings_of, snapshot_of

SOURCE = """
    import bentoml
    from corkserve.exceptions import CorkserveException, UnsupportedFeature
    from tests.support.gate import hold

    @bentoml.service
    class Fraud:
        @bentoml.api(batchable=True, max_latency_ms=200)
        def score(self, rows: list[int]) -> list[int]:
            return rows

        @bentoml.task
        def report(self) -> None:
            hold()

        @bentoml.task
        def broken(self) -> None:
            raise ValueError

        @bentoml.api
        def unsupported(self) -> None:
            raise UnsupportedFeature("No such thing.")

        @bentoml.api
        def elsewhere(self) -> None:
            raise CorkserveException("Use the other route.", error_code=501)
"""
ROW = {"rows": [1]}


@pytest.fixture(scope="module")
def gate():
    with Gate() as gate:
        yield gate


def start(gate, folder, *settings):
    env = {"CORKSERVE_HOME": str(folder), "CORKSERVE_CONFIG_OPTIONS": " ".join(settings)}
    return serve_source(SOURCE, folder, env=gate.env | env)


@pytest.fixture(scope="module")
def server(gate, tmp_path_factory):
    with start(gate, tmp_path_factory.mktemp("fraud")) as server:
        yield server


@follows("tasks_block")
def test_with_a_second_thread_tasks_leave_one(server, gate, advice, tmp_path):
    server.wait_for_log("taken by a task of report.*Set threads=2 on Fraud")
    for _ in range(21):
        server.post("/score", ROW)
    server.post("/report/submit", {})
    task, waiting = gate.next(), server.post_later("/score", ROW)
    wait_until(lambda: snapshot_of(server)["methods"][0]["activity"]["queued"] or waiting.done())
    time.sleep(0.2)  # Its max_latency_ms.
    task.release()
    assert waiting.result().status_code == 200
    assert findings_of(server, "report")["tasks_block"]["severity"] == "warning"
    assert "never_overlap" not in findings_of(server, "score")

    with start(gate, tmp_path, *advice.read(server, "Set threads=2", "report")) as mended:
        ids = [mended.post("/report/submit", {}).json()["task_id"] for _ in range(3)]
        for _ in ids:
            task = gate.next()
            assert mended.post("/score", ROW).json() == [1]
            assert snapshot_of(mended)["methods"][1]["activity"]["running"] == 1
            task.release()
        assert not advice.is_given(mended, "report")


def test_a_501_is_the_servers_fault_only_for_an_unsupported_feature(server):
    for route in ("/unsupported", "/elsewhere"):
        assert server.post(route, {}).status_code == 501
    ended = {e["name"]: (e["failed"], e["invalid"]) for e in snapshot_of(server)["outcomes"]}
    assert (ended["/unsupported"], ended["/elsewhere"]) == ((1, 0), (0, 1))
    assert "corkserve lacks" in findings_of(server, "unsupported")["calls_fail"]["fix"]


def test_a_failed_task_is_reported_once_however_often_it_is_fetched(server):
    task_id = server.post("/broken/submit", {}).json()["task_id"]
    for _ in range(2):
        wait_until(lambda: server.get(f"/broken/get?task_id={task_id}").status_code == 500)
    failures = [each for each in snapshot_of(server)["findings"] if each["id"] == "calls_fail"]
    [finding] = [each for each in failures if "broken" in each["method"]]
    assert "ValueError" in finding["evidence"] and "mounted" not in finding["fix"]


def test_a_client_says_that_a_method_is_no_task(server):
    with corkserve.SyncHTTPClient(server.url) as client:
        score = client.score
    with pytest.raises(AttributeError, match=r"score has no `submit`\. It is not a task"):
        score.submit([1])
