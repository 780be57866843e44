"""What a server with two API servers says of its errors and its workers."""

import json
import os
import time
from collections import Counter

import psutil
import pytest
from click.testing import CliRunner

import corkserve
from corkserve.cli import main
from corkserve.observability import PERIOD_S, outcomes
from corkserve.observability.history import History
from corkserve.observability.outcomes import RouteRings, read_outcomes
from corkserve.observability.period import PeriodHistory
from corkserve.observability.registry import RING_CELLS, MmapRegistry, read_registries
from corkserve.observability.snapshot import Activity, Second
from tests.support.serving import serve_source, wait_until
from tests.support.signals import suspend
from tests.support.status import findings_of, snapshot_of

SOURCE = """
import os, time
from collections.abc import Iterator
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
import corkserve
from corkserve import api, exceptions
from tests.support.gate import hold

@corkserve.service(workers=2)
class Back:
    @api
    def look_up(self, key: str) -> int:
        return {"a": 1}[key]

    @api
    def die(self) -> None:
        os._exit(1)

app = Starlette(routes=[Route("/{status:int}", lambda r: Response("", r.path_params["status"]))])

@corkserve.asgi_app(app, path="/app")
@corkserve.service(logging={"access": {"enabled": False}})
class Front:
    back = corkserve.depends(Back)

    @api(batchable=True)
    def flaky(self, rows: list[int]) -> list[int]:
        if rows[0] % 5:
            raise (KeyError if rows[0] % 5 > 1 else ValueError)("confidential")
        return rows

    @api(batchable=True, isolate_failures=False)
    def together(self, rows: list[int]) -> list[int]:
        hold()
        return [1 // row for row in rows]

    @api
    async def forward(self, key: str) -> int:
        return await self.back.to_async.look_up(key)

    @api
    async def crash(self) -> None:
        await self.back.to_async.die()

    @api
    def made_up(self, name: str) -> None:
        raise type(name, (Exception,), {})

    @api
    def unavailable(self, is_busy: bool) -> None:
        raise exceptions.Overloaded() if is_busy else exceptions.ServiceUnavailable()

    @api
    def broken_off(self) -> Iterator[str]:
        yield "a"
        raise OSError

    @api(batchable=True)
    def paced(self, rows: list[float]) -> list[float]:
        time.sleep(rows[0])
        return rows
"""
NEW_CONNECTION = {"connection": "close"}  # So that either API server may get it.


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    env = {**gate.env, "BENTOML_API_WORKERS": "2"}
    with serve_source(SOURCE, tmp_path_factory.mktemp("health"), env=env) as server:
        yield server


def doctor(server, *flags):
    return CliRunner().invoke(main, ["doctor", server.url, *flags])


def outcomes_of(server, name, requests):
    """Another API server's successes show within a second."""
    found = {}

    def has_all():
        found.update({each["name"]: each for each in snapshot_of(server)["outcomes"]})
        return name in found and found[name]["requests"] == requests

    wait_until(has_all, f"{name} has had {requests} requests")
    return found[name]


def errors_in(outcomes):
    return [(each["type"], each["status"], each["count"]) for each in outcomes["errors"]]


def test_probes_and_invalid_requests_leave_a_service_healthy(server):
    assert server.get("/nowhere").status_code == 404 and server.get("/readyz").is_success
    assert server.post("/forward", {"key": []}).status_code == 400
    found = outcomes_of(server, "/forward", 1)
    assert (found["invalid"], found["failed"]) == (1, 0)
    assert len(snapshot_of(server)["outcomes"]) == 1
    done = doctor(server, "--strict")
    assert done.exit_code == 0 and done.output.startswith("Front is healthy.\n")


def test_each_worker_tells_of_itself(server):
    workers, processes = snapshot_of(server)["workers"], server.children()
    names = [f"{each['runner']}:{each['index']}" for each in workers]
    assert names == ["Front:1", "Back:1", "Back:2"]
    for name, worker in zip(names, workers, strict=True):
        assert (worker["state"], worker["restarts"]) == ("ready", 0)
        assert (worker["pid"], worker["version"]) == (processes[name].pid, corkserve.__version__)
        resident = psutil.Process(worker["pid"]).memory_info().rss
        assert worker["memory_bytes"] == pytest.approx(resident, rel=0.1)
        assert 0 < worker["cpu_cores"] < os.cpu_count()
        assert f"\n{name} " in doctor(server).output


def test_80_of_100_requests_fail(server):
    for row in range(100):
        server.post("/flaky", {"rows": [row]}, headers=NEW_CONNECTION)
    for _ in range(6):  # Whichever API server is asked knows every failure at once.
        snapshot = server.get("/status.json", headers=NEW_CONNECTION).json()
        assert (snapshot["health"], snapshot["outcomes"][0]["failed"]) == ("failing", 80)
    found = outcomes_of(server, "/flaky", 100)
    assert errors_in(found) == [("KeyError", 500, 60), ("ValueError", 500, 20)]
    assert server.metric("corkserve_errors_total", endpoint="/flaky", error_type="KeyError") == 60
    done = doctor(server, "--strict")
    assert done.exit_code == 1 and done.output.startswith("Front is failing.\n")
    assert done.output.index("80% of requests fail") < done.output.index("recent calls")
    as_json = json.loads(doctor(server, "--json").output)
    assert (as_json["health"], as_json["findings"][0]["id"]) == ("failing", "calls_fail")
    for text in (done.output, server.get("/status.json").text, server.get("/metrics").text):
        assert "confidential" not in text


def test_the_type_is_known_where_callers_are_not_told_it(server, gate):
    first = server.post_later("/together", {"rows": [1]})
    held = gate.next()
    replies = [server.post_later("/together", {"rows": [row]}) for row in (0, 1)]
    server.wait_for_metric("corkserve_queued_requests", 2, method_name="together")
    held.release()
    gate.let_through()
    assert first.result().is_success and not any("Zero" in each.result().text for each in replies)
    assert errors_in(outcomes_of(server, "/together", 3)) == [("ZeroDivisionError", 500, 2)]


def test_a_dependencys_exception_is_named_at_the_route_and_at_its_method(server):
    assert [server.post("/forward", {"key": key}).status_code for key in "ab"] == [200, 500]
    assert errors_in(outcomes_of(server, "/forward", 3))[0] == ("KeyError", 500, 1)
    assert errors_in(outcomes_of(server, "Back.look_up", 2)) == [("KeyError", 500, 1)]


def test_made_up_types_add_few_labels(server):
    for name in ["a name\x1b[2J", "x" * 100, *(f"E{number}" for number in range(60))]:
        assert server.post("/made_up", {"name": name}).status_code == 500
    found = outcomes_of(server, "/made_up", 62)
    assert found["errors"][0]["type"] == "(other)" and len(found["errors"]) == 5
    text = server.get("/metrics").text
    series = [line for line in text.splitlines() if "errors_total" in line and "made_up" in line]
    assert len(series) <= 2 * 20 + 1 and "a name" not in text and "xxx" not in text


def test_a_refusal_is_not_a_failure_but_another_503_is(server):
    for is_busy in (True, True, False):
        assert server.post("/unavailable", {"is_busy": is_busy}).status_code == 503
    found = outcomes_of(server, "/unavailable", 3)
    assert (found["refused"], found["failed"]) == (2, 1)
    assert errors_in(found) == [("ServiceUnavailable", 503, 1)]


def test_a_stream_that_breaks_off_and_a_mounted_apps_500_are_failures(server):
    with pytest.raises(Exception, match="incomplete"):
        server.post("/broken_off", {})
    assert errors_in(outcomes_of(server, "/broken_off", 1)) == [("OSError", 500, 1)]
    assert [server.get(f"/app/{status}").status_code for status in (200, 500)] == [200, 500]
    assert errors_in(outcomes_of(server, "/app/{status:int}", 2)) == [("", 500, 1)]


def test_the_period_outlasts_the_last_batches_and_leaves_out_idle_seconds(server):
    def activity():
        methods = snapshot_of(server)["methods"]
        return next(each["activity"] for each in methods if each["method"] == "paced")

    for _ in range(10):
        server.post("/paced", {"rows": [0.05]})
    last = activity()["timeline"][-1]["at"]
    wait_until(lambda: snapshot_of(server)["at"] > last + 2)
    for _ in range(260):
        server.post("/paced", {"rows": [0]})
    found = activity()
    seconds = {each["at"]: each for each in found["timeline"]}
    assert last + 2 not in seconds and all(each["mean_ms"] != 0 for each in seconds.values())
    assert sum(each["requests"] for each in seconds.values()) == 270
    assert sum(count for _, _, count in found["period"]["timings"]) == pytest.approx(270)
    assert found["period"]["latency_ms"]["p99"] > 49 and found["recent"]["calls"] == 256


def test_a_stopped_worker_is_silent(server):
    worker = server.children()["Back:2"]
    suspend(worker)
    try:
        workers = server.get("/status.json").json()["workers"]
    finally:
        worker.resume()
    assert (workers[2]["index"], workers[2]["state"], workers[2]["pid"]) == (2, "silent", None)


def test_a_crash_is_an_error_and_a_restart(server):
    assert server.post("/crash", {}).status_code == 500
    server.wait_for_log("is ready again")
    assert errors_in(outcomes_of(server, "/crash", 1)) == [("WorkerLost", 500, 1)]
    assert Counter(each["restarts"] for each in snapshot_of(server)["workers"]) == {0: 2, 1: 1}
    assert "Back has had 1 restart " in findings_of(server, "Back")["worker_restarted"]["evidence"]


def test_an_api_server_that_died_is_a_finding(server):
    server.children()["api:2"].kill()
    server.wait_for_log("api:2 is ready again")
    assert "api:2 has had 1 restart" in findings_of(server, "api:2")["worker_restarted"]["evidence"]


@pytest.mark.full
def test_a_worker_that_cannot_start_again_makes_the_service_fail(tmp_path):
    source = """
        import os, corkserve

        @corkserve.service(metrics={"enabled": False})
        class Once:
            def __init__(self):
                os.mkdir("started")

            @corkserve.api
            def ping(self) -> None: ...
    """

    def states():
        return [each["state"] for each in server.get("/status.json").json()["workers"]]

    with serve_source(source, tmp_path) as server:
        assert snapshot_of(server)["health"] == "unknown"
        assert "counts no errors" in doctor(server).output
        server.children()["Once:1"].kill()
        wait_until(lambda: states() == ["crash loop"])
        done = doctor(server, "--strict")
        assert done.exit_code == 1 and done.output.startswith("Once is failing.")


def test_requests_leave_the_period_and_a_dead_api_servers_do_not_come_back(tmp_path, monkeypatch):
    def failed(at):
        found, _ = read_outcomes(read_registries(tmp_path, with_unnamed=True), at)
        return sum(each.failed for each in found)

    monkeypatch.setattr(outcomes, "this_second", lambda: 1000)
    registry = MmapRegistry(tmp_path)
    rings, counter = RouteRings(registry, "/a"), registry.series("a", "counter", "", {})
    rings.follow(counter, 500)
    counter[0] += 3
    for at in range(1000, 1000 + 2 * RING_CELLS, 7):
        rings.update(at)
        assert failed(at) == (3 if at < 1000 + PERIOD_S else 0)
        assert failed(at + 1) <= failed(at)
    counter[0] += 1
    rings.update(at)
    assert failed(at) == 1
    registry.close()
    assert failed(at) == 0
    successor = MmapRegistry(tmp_path)
    assert failed(at) == 0
    successor.close()


def test_a_busy_seconds_sample_stands_for_all_its_batches_until_it_leaves_the_period():
    def end(at, calls=0):
        period.end_second(Second(at, calls, 0, 0, None, None, calls=calls))
        period.add_to((activity := Activity(), {}), Second(at + 1, 0, 0, 0, None, None))
        batches = sum(count for _, _, count in activity.period.timings)
        return len(activity.timeline), round(batches), len(activity.period.errors)

    period = PeriodHistory(history := History())
    for number in range(1000):
        history.batches.append((time.monotonic(), 0.001 * (1 + number % 7), None, [0.0], 0, 0))
    period.add_error("KeyError", 500)
    assert end(1, calls=1000) == end(PERIOD_S - 1) == (1, 1000, 1)
    assert end(PERIOD_S) == (0, 0, 0)
