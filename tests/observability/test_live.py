"""A running server is changed, profiled and looked at."""

import json
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from corkserve.cli import main
from tests.support.loading import callers
from tests.support.serving import serve_source, wait_until
from tests.support.signals import suspend

SOURCE = """
import corkserve
from tests.support.gate import hold

@corkserve.service(workers=2)
class Pair:
    @corkserve.api(batchable=True, max_batch_size=32)
    def sizes(self, rows: list[int]) -> list[int]:
        return [len(rows)] * len(rows)

@corkserve.service(admin_token="open-sesame")
class Model:
    pair = corkserve.depends(Pair)

    @corkserve.api(batchable=True, max_batch_size=32)
    def held(self, rows: list[int]) -> list[int]:
        hold(rows)
        if 13 in rows:
            raise ValueError("unlucky")
        return rows

    @corkserve.api
    async def sizes(self, rows: list[int]) -> list[int]:
        return await self.pair.to_async.sizes(rows)
"""
TOKEN = {"authorization": "Bearer open-sesame"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    env = {**gate.env, "BENTOML_API_WORKERS": "2"}
    with serve_source(SOURCE, tmp_path_factory.mktemp("live"), env=env) as server:
        yield server


def change(server, method, **batching):
    body = {"method": method, "batching": batching}
    return server.post("/corkserve/batching", body, headers=TOKEN)


def status(server, name):
    methods = server.get("/status.json", headers={"connection": "close"}).json()["methods"]
    return next(each for each in methods if f"{each['runner']}.{each['method']}" == name)


def queue_behind_a_call(server, gate, rows):
    blocker = server.post_later("/held", {"rows": [-1]})
    held = gate.next()
    replies = [server.post_later("/held", {"rows": [row]}) for row in rows]
    server.wait_for_metric("corkserve_queued_requests", len(rows), method_name="held")
    return held, [blocker, *replies]


def test_one_bad_input_is_counted_as_isolated(server, gate):
    held, replies = queue_behind_a_call(server, gate, [1, 13])
    held.release()
    gate.let_through(3)
    assert [reply.result().status_code for reply in replies] == [200, 200, 500]
    server.wait_for_metric("corkserve_failed_calls_total", 2, method_name="held")
    assert server.metric("corkserve_isolated_failures_total", method_name="held") == 1


def test_a_change_to_4_loses_nothing_and_restarts_nothing(server, gate):
    pids = {name: child.pid for name, child in server.children().items()}
    held, replies = queue_behind_a_call(server, gate, range(10))
    before = status(server, "Model.held")["activity"]
    assert before["queued"] == 10  # The page answers while the model is blocked.
    answer = change(server, "held", max_batch_size="4").json()
    assert (answer["changed"], answer["workers_confirmed"]) == ({"max_batch_size": [32, 4]}, 1)
    assert server.get("/v2/models/held/config").json()["max_batch_size"] == 4
    held.release()
    seen = []
    while len(seen) < 10:
        (rows,) = gate.let_through()
        assert len(rows) <= 4
        seen += rows
    assert [reply.result().json() for reply in replies] == [[row] for row in range(-1, 10)]
    assert pids == {name: child.pid for name, child in server.children().items()}


def test_a_change_keeps_the_cost_model_and_outlives_a_crash_and_a_renewal(server):
    def largest():
        return max(server.post("/sizes", {"rows": [0] * 24}).json())

    wait_until(lambda: largest() == 24 and status(server, "Pair.sizes")["activity"]["curve"])
    learned = status(server, "Pair.sizes")["activity"]["curve"]
    key = "services.Pair.methods.sizes.batching.max_batch_size"
    arguments = ["set", f"{key}=3", "--url", server.url]
    done = CliRunner().invoke(main, arguments, env={"CORKSERVE_ADMIN_TOKEN": "open-sesame"})
    assert done.output == "Pair.sizes: max_batch_size 32 -> 3\n"
    kept = status(server, "Pair.sizes")["activity"]["curve"]
    assert (kept["fixed_ms"], kept["per_row_ms"]) == (learned["fixed_ms"], learned["per_row_ms"])
    assert largest() <= 3
    assert {status(server, "Pair.sizes")["max_batch_size"] for _ in range(8)} == {3}

    rows = server.metric("bentoml_runner_adaptive_batch_size_sum")
    for name in ("Pair:1", "Pair:2"):
        server.children()[name].kill()
    server.wait_for_log("is ready again", 2)
    assert server.metric("bentoml_runner_adaptive_batch_size_sum") == rows > 0
    assert largest() <= 3
    server.process.send_signal(signal.SIGHUP)
    server.wait_for_log("All workers have been replaced")
    assert largest() <= 3


@pytest.mark.parametrize(
    ("method", "batching", "code", "text"),
    [
        ("held", {"max_batch_size": 0}, 400, "must be a whole number of at least 1"),
        ("held", {"max_batch_size": None, "max_latency_ms": 5}, 400, "size cannot be unset"),
        ("held", {"max_batchsize": 2}, 400, "Did you mean"),
        ("held", {"max_batch_size": 2, "buckets": [8]}, 400, "max_batch_size"),
        ("held", {"strategy": "os:system"}, 400, "built-in"),
        ("held", {"strategy": "nonesuch"}, 400, "nonesuch"),
        ("held", {"enabled": False}, 400, "restart"),
        ("held", {}, 400, "Name a batching setting"),
        ("Model.sizes", {"max_batch_size": 2}, 400, "not batched"),
        (None, {"max_batch_size": 2}, 400, "Model.held, Pair.sizes"),
        ("nonesuch", {"max_batch_size": 2}, 404, "Model.held"),
    ],
)
def test_a_bad_change_changes_nothing(server, method, batching, code, text):
    before = status(server, "Model.held")["batching"]
    reply = change(server, method, **batching)
    assert reply.status_code == code and text in reply.json()["error"]
    assert status(server, "Model.held")["batching"] == before


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("doctor {url}/status.json", "Model.held: "),
        ("doctor {url}/corkserve/status/", "Model.held: "),
        ("doctor {https}", "use http://"),
        ("set --url {url} max_batch_size=2", "needs a token. Give its api_server.admin_token"),
        ("set --url {url} --token old max_batch_size=2", "refused that token"),
        ("set --url {url} {url} max_batch_size=2", "Name the server as --url"),
        ("set --url {url} services.Pair.workers=3", "Restart it with services.Pair.workers"),
        ("set --url {url} --token open-sesame services.Pair.batching.max_queue_size=99", "-> 99"),
    ],
)
def test_ordinary_slips_are_understood_or_explained(server, line, text):
    line = line.format(url=server.url, https=server.url.replace("http", "https"))
    assert text in CliRunner().invoke(main, line.split()).output


def test_the_strategy_can_change_and_change_back(server):
    window = {"strategy": "fixed_window", "strategy_options": {"max_wait_ms": 1}}
    assert window.items() <= change(server, "Pair", **window).json()["batching"].items()
    assert server.post("/sizes", {"rows": [0]}).json() == [1]
    assert change(server, "Pair", strategy="adaptive").json()["batching"]["strategy_options"] == {}


@pytest.mark.parametrize("page", ["batching", "profile"])
def test_the_token_is_needed(server, page):
    for header in (b"", b"Bearer wrong", b"Basic open-sesame", b"Bearer \xff"):
        reply = server.post(f"/corkserve/{page}", {}, headers={"authorization": header})
        assert reply.status_code == 401
    assert server.post(f"/corkserve/{page}", content=b"[", headers=TOKEN).status_code == 400


def test_a_model_without_torch_cannot_be_profiled(server):
    reply = server.post("/corkserve/profile", {"method": "held"}, headers=TOKEN)
    assert reply.status_code == 409 and "does not use PyTorch" in reply.text


def test_status_answers_while_a_worker_is_hung(server):
    worker = server.children()["Pair:1"]
    suspend(worker)
    try:
        findings = server.get("/status.json").json()["findings"]
    finally:
        worker.resume()
    assert [each["method"] for each in findings if each["id"] == "worker_silent"] == ["Pair.sizes"]


def test_with_no_token_nothing_can_change_and_an_app_keeps_its_own_status():
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse
    from starlette.routing import Route
    from starlette.testclient import TestClient

    import corkserve

    @corkserve.service
    @corkserve.asgi_app(Starlette(routes=[Route("/status", lambda _: PlainTextResponse("mine"))]))
    class Mounted:
        @corkserve.api
        def ping(self) -> None: ...

    with TestClient(Mounted.to_asgi()) as client:
        refusal = client.post("/corkserve/batching", json={}, headers=TOKEN)
        assert refusal.status_code == 403 and "CORKSERVE_CONFIG_OPTIONS=api_server" in refusal.text
        assert client.get("/status").text == "mine"
        assert "<title>Status" in client.get("/corkserve/status").text
        (finding,) = client.get("/status.json").json()["findings"]
        assert (finding["id"], finding["severity"]) == ("not_batchable", "note")


TORCH = """
import corkserve, torch

@corkserve.service(admin_token="t", logging={{"access": {{"enabled": False}}}})
class Net:
    def __init__(self):
        self.layer = torch.nn.Linear(1, 4).to("{device}")

    @corkserve.api(batchable=True)
    def run(self, rows: list[float]) -> list[float]:
        return self.layer(torch.tensor(rows, device="{device}")[:, None]).sum(1).tolist()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.full)])
def test_profile_saves_the_next_batches(tmp_path, device):
    if device == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")
    with serve_source(TORCH.format(device=device), tmp_path) as server:
        command = [sys.executable, "-m", "corkserve", "profile", server.url, "--token", "t"]
        idle = server.post(
            "/corkserve/profile", {"timeout_s": 0.01}, headers={"authorization": "Bearer t"}
        )
        assert idle.status_code == 409 and "ran no batch" in idle.text
        with callers(server, 1, "/run", {"rows": [1, 2]}) as statuses:
            done = subprocess.run([*command, "-n", "3"], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0 and set(statuses) == {200}, done.stderr
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        names = [event.get("name") for event in events if event.get("cat") != "gpu_user_annotation"]
        assert names.count("Net.run rows=2") == names.count("aten::linear") == 3
        if device == "cuda":
            assert any(event.get("cat") == "kernel" for event in events)
            assert server.metric("corkserve_gpu_memory_bytes", state="allocated") > 0
