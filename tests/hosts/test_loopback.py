"""Runner servers and API servers as separate commands, linked over TCP on this machine."""

import io
import signal
import socket

import numpy as np
import pytest

from tests.support.callers import Callers
from tests.support.serving import wait_until
from tests.support.signals import suspend
from tests.support.tls import certificate

IMPATIENT = "runners.heartbeat_timeout_s=1.5"
FOR_BENTOML = """
import bentoml

@bentoml.service
class Theirs:
    @bentoml.api
    def names(self) -> list:
        return [__name__, float("nan")]
"""


def wait_for_workers(api, count):
    def linked():
        return api.get("/status.json").json()["methods"][0]["activity"]["workers"]

    wait_until(lambda: linked() == count, f"{count} workers are linked")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def check_every_kind_of_call(api):
    rows = [f"row{number}" for number in range(50)]  # More than a batch, so it may be spread.
    assert api.post("/run", {"rows": rows}).json() == [f"{row} a" for row in rows]
    array = np.random.default_rng(0).random((3, 1_000_000), dtype=np.float32)
    binary = {"content-type": "application/x-npy", "accept": "application/x-npy"}
    reply = api.post("/double", content=npy(array), headers=binary)
    assert reply.content == npy(array * 2)
    assert api.post("/shout", files={"file": ("a.txt", b"hello")}).text == "HELLO"
    assert api.post("/count", {"to": 100}).text == "".join(f"{n}," for n in range(100))


def write_for_bentoml(folder):
    """In a folder that is no package, so every process must import it by the same name."""
    (folder / "src").mkdir()
    (folder / "src/theirs.py").write_text(FOR_BENTOML)
    return "src/theirs.py:Theirs"


@pytest.mark.full
def test_source_for_bentoml_runs_on_a_runner_server(servers):
    target = write_for_bentoml(servers.folder)
    runner = servers.runner("a", runner="Theirs", target=target)
    api = servers.api(runner.address, runner="Theirs", target=target)
    assert api.post("/names", {}).json() == ["src.theirs", None]
    assert all("written for BentoML" in each.log for each in (runner, api))


def test_one_port_leads_to_every_worker_and_to_the_runners_own_pages(servers):
    config = "runners.workers=2 api_server.admin_token=admin"
    runner = servers.runner("a", config=config, target="service:Model")
    api = servers.api(runner.address, config="api_server.admin_token=admin")
    wait_for_workers(api, 2)
    check_every_kind_of_call(api)
    replies = [api.post_later("/once", {"row": "hold"}) for _ in range(2)]
    for held in (servers.gate.next(), servers.gate.next()):
        held.release()
    assert {reply.result().json() for reply in replies} == {1, 2}

    assert set(api.children()) == {"api:1"}
    assert "Model is deployed" in runner.log
    assert "Model is deployed" not in api.log
    assert [runner.get(path).status_code for path in ("/livez", "/readyz", "/status")] == [200] * 3
    assert runner.post("/run", {"rows": ["no token"]}).status_code == 404
    runner.wait_for_metric("bentoml_service_adaptive_batch_size_sum", 50, method_name="run")
    counted = [
        each.metric("bentoml_service_request_total", endpoint="/run") for each in (api, runner)
    ]
    assert counted == [1, 0]
    wait_until(lambda: runner.metric("corkserve_worker_load_ratio") > 0, "the load is exported")

    change = {"method": "run", "batching": {"max_batch_size": 4}}
    admin = {"authorization": "Bearer admin"}
    refused = api.post("/corkserve/batching", change, headers=admin)
    assert (refused.status_code, "to each of them" in refused.text) == (409, True)
    assert (
        runner.post("/corkserve/batching", change, headers=admin).json()["workers_confirmed"] == 2
    )


def test_what_is_not_named_runs_here_and_runner_servers_call_each_other(servers):
    model = servers.runner("a")
    api = servers.api(model.address, target="service:Front", env={"SERVER_NAME": "api"})
    assert set(api.children()) == {"api:1", "Front:1"}
    assert api.post("/run", {"rows": ["x"]}).json() == ["x a+api"]

    # As BentoML's deployments do it: one list for all, from the environment.
    env = {"BENTOML_SERVE_DEPENDS": f"front=tcp://127.0.0.1:1 model={model.address}"}
    front = servers.runner("b", runner="Front", env=env)
    assert set(front.children()) == {"api:1", "Front:1"}
    api = servers.api(front.address, target="service:Front", runner="Front")
    assert api.post("/run", {"rows": ["x"]}).json() == ["x a+b"]
    assert api.get("/status.json").status_code == 200


def test_a_dependency_can_be_started_as_bentoml_starts_it(servers):
    flags = ("--service-name", "Model")
    model = servers.start("start-http-server", *flags, env={"SERVER_NAME": "a"})
    env = {"BENTOML_SERVE_RUNNER_MAP": f'{{"Model": "{model.url}"}}', "SERVER_NAME": "api"}
    api = servers.api(target="service:Front", env=env)
    assert api.post("/run", {"rows": ["x"]}).json() == ["x a+api"]


def test_servers_may_start_in_any_order(servers):
    port = free_port()
    api = servers.api(f"tcp://localhost:{port}", ready=False)
    api.wait_for_log("Cannot link to Model at tcp://localhost:.*Connection refused")
    assert "Connection refused" in api.get("/readyz").text
    assert api.get("/livez").status_code == 200
    early = api.post_later("/run", {"rows": ["early"]})

    servers.runner("a", f"--port={port}", env={"ON_LOAD": "hold"}, wait=False)
    loading = servers.gate.next()
    wait_until(lambda: "is loading" in api.get("/readyz").text, "the API server knows why")
    probes = [api.get(f"http://127.0.0.1:{port}/{path}") for path in ("livez", "readyz")]
    assert [probe.status_code for probe in probes] == [200, 503]
    loading.release()
    assert early.result().json() == ["early a"]


def test_no_request_is_lost_as_runner_servers_are_renewed_stopped_and_killed(servers):
    a, b, c = (servers.runner(name) for name in "abc")
    api = servers.api(a.address, b.address, c.address)
    with Callers(api) as callers:
        callers.wait_for("a", "b", "c")
        a.send_signal(signal.SIGHUP)
        a.wait_for_log("All workers have been replaced")
        callers.wait_for("a")
        assert b.stop(signal.SIGTERM) == 0
        assert "with 0 calls" not in api.log and "died" not in api.log
        c.stop(signal.SIGKILL)
        callers.wait_for("a")
        servers.runner("d", f"--port={c.url.rpartition(':')[2]}")
        callers.wait_for("a", "d")
    assert callers.faults == []


def test_a_runner_server_may_return_with_another_count_of_workers(servers):
    port = f"--port={free_port()}"
    first = servers.runner("a", port, config="runners.workers=2")
    api = servers.api(first.address)
    wait_for_workers(api, 2)
    assert first.stop() == 0
    wait_until(lambda: "Connection refused" in api.get("/readyz").text, "the reason is given")
    api.wait_for_log(r"WARNING.*Cannot link to Model")
    second = servers.runner("b", port)
    wait_for_workers(api, 1)
    assert second.stop() == 0
    servers.runner("c", port, config="runners.workers=2")
    wait_for_workers(api, 2)
    assert api.post("/run", {"rows": ["x"]}).json() == ["x c"]
    assert api.stop() == 0


def test_a_stopping_runner_server_answers_what_it_has_accepted(servers):
    runner = servers.runner("a")
    api = servers.api(runner.address)
    reply = api.post_later("/once", {"row": "hold"})
    held = servers.gate.next()
    runner.send_signal(signal.SIGTERM)
    wait_until(lambda: api.get("/readyz").status_code == 503, "the caller has been told")
    held.release()
    assert reply.result().json() == 1
    assert runner.wait_for_exit() == 0


def test_heartbeats_find_a_silent_worker_and_only_safe_calls_run_again(servers):
    runner = servers.runner("a")
    api = servers.api(runner.address, config=IMPATIENT)
    worker = runner.children()["Model:1"]
    suspend(worker)
    try:
        safe = api.post_later("/run", {"rows": ["x"]})
        unsafe = api.post("/once", {"row": "x"})
        assert unsafe.status_code == 500
        assert "was silent for 1.5 s (heartbeat_timeout_s)" in unsafe.text
        assert api.get("/readyz").status_code == 503
    finally:
        worker.resume()
    assert safe.result().json() == ["x a"]


def test_a_model_that_outlasts_the_heartbeat_timeout_is_not_silent(servers):
    runner = servers.runner("a", config=IMPATIENT)
    api = servers.api(runner.address, config=IMPATIENT)
    reply = api.post_later("/once", {"row": "hold"})
    held = servers.gate.next()

    def seconds_on_record():
        methods = api.get("/status.json").json()["methods"]
        return max(len(each["activity"]["timeline"]) for each in methods)

    began = seconds_on_record()
    wait_until(lambda: seconds_on_record() >= began + 4, "the timeout has passed")
    held.release()
    assert reply.result().json() == 1


@pytest.mark.full
def test_both_servers_tell_of_their_health(servers):
    def told(server):
        status = server.get("/status.json").json()
        workers = {(each["state"], each["restarts"]) for each in status["workers"]}
        return status["health"], workers, [each["requests"] for each in status["outcomes"]]

    runner = servers.runner("a")
    api = servers.api(runner.address)
    assert api.post("/run", {"rows": ["x"]}).is_success
    wait_until(lambda: told(api) == ("healthy", {("ready", None)}, [1]))
    wait_until(lambda: told(runner) == ("healthy", {("ready", 0)}, [1]))
    runner.stop()
    wait_until(lambda: told(api) == ("failing", {("unreachable", None)}, [1]))


def test_an_input_that_kills_remote_workers_fails_alone(servers):
    api = servers.api(servers.runner("a").address)
    replies = {row: api.post_later("/run", {"rows": [row]}) for row in ("x", "exit", "y", "z")}
    assert replies.pop("exit").result().status_code == 500
    assert [reply.result().json() for reply in replies.values()] == [["x a"], ["y a"], ["z a"]]


def test_a_sick_runner_server_fails_its_own_probes_and_not_its_callers(servers):
    a, b = servers.runner("a"), servers.runner("b")
    api = servers.api(a.address, b.address)
    wait_for_workers(api, 2)
    for name in ("a.unready", "a.dead"):
        (servers.folder / name).touch()

    def probes(server):
        return [server.get(path).status_code for path in ("/livez", "/readyz")]

    assert (probes(a), probes(b), probes(api)) == ([503, 503], [200, 200], [200, 200])
    (servers.folder / "b.unready").touch()
    assert probes(api) == [200, 503]


def test_a_worker_with_two_addresses_is_linked_once(servers):
    runner = servers.runner("a", host="0.0.0.0")
    port = runner.url.rpartition(":")[2]
    api = servers.api(
        f"tcp://127.0.0.1:{port}", f"tcp://127.0.0.2:{port}", servers.runner("b").address
    )
    with Callers(api) as callers:
        callers.wait_for("a", "b")
    wait_for_workers(api, 2)
    assert api.log.count("Linked to") == 2


def test_tls_carries_every_kind_of_call_and_can_check_an_authority(servers):
    cert, key = certificate(servers.folder, "localhost")
    runner = servers.runner("a", f"--ssl-certfile={cert}", f"--ssl-keyfile={key}")
    assert runner.url.startswith("https") and runner.get("/readyz").status_code == 200
    check_every_kind_of_call(servers.api(runner.address))

    checking = {"env": {"CORKSERVE_RUNNER_CA_FILE": str(cert)}, "ready": False}
    by_name = runner.address.replace("127.0.0.1", "localhost")
    api = servers.api(runner.address, by_name, runner.address.replace("tls", "tcp"), **checking)
    api.wait_for_log(r"at tls://127.0.0.1:\d+: its certificate fails against CORKSERVE_RUNNER_CA")
    api.wait_for_log(r"at tcp://127.0.0.1:\d+: it uses TLS")
    api.wait_for_log("Linked to Model at tls://localhost")


def test_a_wrong_token_or_port_is_explained_at_both_ends(servers):
    other_token = servers.runner("a", env={"CORKSERVE_RUNNER_TOKEN": "another-token-entirely"})
    other_runner = servers.runner("b", runner="Front")
    plain = servers.start("serve")
    api = servers.api(other_token.address, other_runner.address, plain.url, ready=False)
    api.wait_for_log(f"{other_token.address}: the two ends differ in CORKSERVE_RUNNER_TOKEN")
    api.wait_for_log(f"{other_runner.address}: that server runs 'Front'")
    api.wait_for_log("what answers there is not a runner server")
    other_token.wait_for_log("A caller at 127.0.0.1 was refused: it does not have")
    assert api.get("/readyz").status_code == 503
    assert "another-token" not in other_token.log + api.log


@pytest.mark.parametrize(
    ("flags", "token", "message"),
    [
        (["--runner-name=Model"], None, "CORKSERVE_RUNNER_TOKEN is not set"),
        (["--runner-name=Model"], "short", "has fewer than 16 characters"),
        (["--runner-name=Modle"], "x" * 16, "Use one of: Front, Model."),
        (["--runner-name=Front", "--depends=Modle=tcp://h:1"], "x" * 16, "--depends names 'Modle'"),
        (["--runner-name=Front", "--depends=tcp://h:1"], "x" * 16, "NAME=tcp://HOST:PORT"),
        (["--runner-name=Front", "--depends=Model=tcp://h"], "x" * 16, "is not an address"),
        (["--runner-name=Front", "--runner-map=[]"], "x" * 16, "must be JSON like"),
        (["--runner-name=Model", "--ssl-certfile=none.pem"], "x" * 16, "TLS cannot be set up"),
    ],
)
def test_a_mistake_stops_the_start_and_names_the_fix(servers, flags, token, message):
    env = {"CORKSERVE_RUNNER_TOKEN": token}
    server = servers.start("start-runner-server", *flags, env=env, wait=False)
    assert server.wait_for_exit() != 0
    assert message in server.log
    assert "Traceback" not in server.log
