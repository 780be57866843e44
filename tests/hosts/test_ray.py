"""`corkserve serve --ray` on real clusters, whose nodes do not see the service's folder."""

import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

import corkserve
from tests.hosts.test_identity import REQUEST
from tests.hosts.test_loopback import check_every_kind_of_call, wait_for_workers, write_for_bentoml
from tests.support.callers import Callers
from tests.support.ray_cluster import Cluster
from tests.support.serving import wait_until
from tests.support.triton import ONE_FLOAT, write_model

pytestmark = [pytest.mark.full, pytest.mark.timeout(400)]

NOTHING = {"actors": 0}
RESTARTS = "corkserve_worker_restarts_total"
ROWS = "bentoml_service_adaptive_batch_size_sum"


@pytest.fixture
def cluster(network, servers):
    pytest.importorskip("ray", reason="needs the extra `ray`")
    return Cluster(network, servers.gate.env)


@pytest.fixture
def serve(cluster, servers):
    def start(target="service:Model", config="", address=None, env=None, on=None, **options):
        for node in cluster.nodes[1:]:
            node.hide(servers.folder)
        return servers.start(
            "serve",
            f"--ray={address or cluster.address}",
            target=target,
            config=f"runners.heartbeat_timeout_s=3 {config}",
            on=on or cluster.nodes[0],
            env={**cluster.env, **(env or {})},
            **options,
        )

    return start


def assert_nothing_is_left(cluster):
    wait_until(lambda: cluster.leftovers() == [], "the nodes are clear")
    wait_until(lambda: cluster.in_use() == NOTHING, "Ray has its resources back")


def process_on(node, mark):
    (found,) = [process for process, command in node.processes() if mark in command]
    return found


def test_a_node_is_lost_under_load_and_no_request_with_it(cluster, serve):
    head, other = cluster.add_node(cpus=2), cluster.add_node(cpus=2)
    server = serve(config="runners.workers=2")
    assert cluster.in_use() == {"actors": 2, "CPU": 2}
    with Callers(server) as callers:
        callers.wait_for(head.name, other.name)
        other.lose()
        server.wait_for_log(f"is ready on the node {head.ip}", count=2)
        wait_for_workers(server, 2)
        callers.wait_for(head.name)
    assert callers.faults == []
    assert server.metric(RESTARTS, runner_name="Model") == 1
    assert server.stop() == 0
    assert_nothing_is_left(cluster)


def test_a_node_that_is_cut_off_is_replaced_once_there_is_room(cluster, serve):
    head, other = cluster.add_node(cpus=1), cluster.add_node(cpus=1)
    server = serve(config="runners.workers=2")
    with Callers(server) as callers:
        callers.wait_for(head.name, other.name)
        other.cut_off()
        server.wait_for_log("is waiting for Ray to find it a node with 1 CPU free")
        callers.wait_for(head.name)
        callers.wait_for(head.name, cluster.add_node(cpus=1).name)
    assert callers.faults == []
    assert server.stop() == 0
    other.reconnect()  # It now hears that it was given up.
    assert_nothing_is_left(cluster)


def test_a_server_on_ray_does_all_that_one_on_a_single_host_does(cluster, serve, servers):
    cluster.add_node(cpus=0)
    node = cluster.add_node(cpus=2, env={"SERVER_NAME": "a"})
    server = serve(config="api_server.admin_token=admin runners.batch_timeout_s=5")
    assert "Model:1" not in server.children()
    check_every_kind_of_call(server)
    server.wait_for_metric(ROWS, 50, method_name="run")
    server.wait_for_metric("rows_seen_total", 50)  # The service's own.

    change = {"method": "run", "batching": {"max_batch_size": 4}}
    reply = server.post("/corkserve/batching", change, headers={"authorization": "Bearer admin"})
    assert reply.json()["workers_confirmed"] == 1

    assert server.post("/once", {"row": "exit"}).status_code == 500
    server.wait_for_log("Model:1 exited with status 3")
    hung = server.post_later("/once", {"row": "hold"})
    servers.gate.next()
    server.wait_for_log("Model:1 hung for longer than batch_timeout_s")
    assert hung.result().status_code == 500
    with Callers(server) as callers:
        callers.wait_for("a")
        before = process_on(node, "Model:1").pid
        server.send_signal(signal.SIGHUP)
        server.wait_for_log("All workers have been replaced")
        assert process_on(node, "Model:1").pid != before
        callers.wait_for("a")
        server.wait_for_metric(RESTARTS, 2, runner_name="Model")  # A kill loses what is not copied.
        process_on(node, "ray::WorkerActor").kill()
        server.wait_for_metric(RESTARTS, 3, runner_name="Model")
        callers.wait_for("a")
    assert callers.faults == []

    # The new actor has the live change, and its counts add to those of the last.
    sizes = "bentoml_service_adaptive_batch_size_bucket"
    assert server.post("/run", {"rows": ["x"] * 800}).is_success
    wait_until(lambda: server.metric(ROWS, method_name="run") >= 850, "the rows are counted")
    assert server.metric(sizes, method_name="run", le="4.0") >= 200

    reply = server.post_later("/once", {"row": "hold"})
    held = servers.gate.next()
    server.send_signal(signal.SIGTERM)
    server.wait_for_log("Stopping once")
    held.release()
    assert (reply.result().json(), server.wait_for_exit()) == (1, 0)
    assert cluster.leftovers() == []
    assert_nothing_is_left(cluster)


def test_workers_follow_the_load_and_drain_before_they_go(cluster, serve, servers):
    cluster.add_node(cpus=2), cluster.add_node(cpus=2)
    server = serve(
        config="runners.min_workers=1 runners.max_workers=2 runners.scale_down_delay_s=8"
    )
    assert cluster.in_use()["actors"] == 1
    with Callers(server, count=32) as callers:
        server.wait_for_log("workers of Model go from 1 to 2")
        wait_for_workers(server, 2)
        callers.wait_for(*(node.name for node in cluster.nodes))
    assert callers.faults == []

    replies = [server.post_later("/wait", {"row": "hold"}) for _ in range(2)]
    held = [servers.gate.next(), servers.gate.next()]
    server.wait_for_log("workers of Model go from 2 to 1")
    wait_for_workers(server, 1)
    assert cluster.in_use()["actors"] == 2
    for each in held:
        each.release()
    assert {reply.result().json() for reply in replies} == {1, 2}
    wait_until(lambda: cluster.in_use() == {"actors": 1, "CPU": 1}, "one actor is left")
    assert "to 3" not in server.log


def test_services_call_each_other_with_the_resources_they_ask_for(cluster, serve):
    head, other = cluster.add_node(cpus=1), cluster.add_node(cpus=3, gpus=2)
    config = (
        "services.Model.workers=2 services.Model.resources.cpu=3 services.Model.resources.gpu=2"
    )
    server = serve("service:Front", f"{config} services.Model.resources.memory=200Mi")
    assert cluster.in_use() == {"actors": 3, "CPU": 4, "GPU": 2, "memory": 200 * 2**20}
    assert server.post("/run", {"rows": ["x"]}).json() == [f"x {other.name}+{head.name}"]
    workers = [process_on(other, f"Model:{index}").environ() for index in (1, 2)]
    assert {env["CUDA_VISIBLE_DEVICES"] for env in workers} == {"0", "1"}
    assert process_on(head, "Front:1").environ()["CUDA_VISIBLE_DEVICES"] == "-1"

    server.stop(signal.SIGKILL)
    assert_nothing_is_left(cluster)


def test_an_app_or_a_model_keeps_the_name_of_its_folder(cluster, serve, servers):
    cluster.add_node(cpus=0), cluster.add_node(cpus=2)
    write_model(servers.folder / "twice", f'name: "twice" backend: "python" {ONE_FLOAT}')
    (servers.folder / "echo").mkdir()
    (servers.folder / "echo/input_schema.py").write_text(
        'INPUT_SCHEMA = {"x": {"datatype": "FP32", "required": True, "shape": [1], "example": [1]}}'
    )
    (servers.folder / "echo/app.py").write_text(
        "class InferlessPythonModel:\n"
        "    def initialize(self): pass\n"
        "    def infer(self, inputs): return {'y': 2 * inputs['x']}\n"
    )
    for name in ("twice", "echo"):
        server = serve(name)
        reply = server.post(f"/v2/models/{name}/infer", REQUEST)
        assert reply.json()["outputs"][0]["data"] == [2]
        assert server.stop() == 0
    assert_nothing_is_left(cluster)


def test_source_for_bentoml_runs_on_a_node(cluster, serve, servers):
    cluster.add_node(cpus=0), cluster.add_node(cpus=1)
    server = serve(write_for_bentoml(servers.folder))
    assert server.post("/names", {}).json() == ["src.theirs", None]


def test_latest_keeps_its_meaning_for_a_new_actor(cluster, serve, servers, network):
    cluster.add_node(cpus=0)
    node = cluster.add_node(cpus=1)
    store = network.folder / "store"  # As on a shared disk.
    (servers.folder / "stored.py").write_text(
        "import corkserve\n"
        "@corkserve.service\n"
        "class Stored:\n"
        "    def __init__(self):\n"
        "        self.found = corkserve.models.get('line:latest').tag.version\n"
        "    @corkserve.api\n"
        "    def version(self) -> str:\n"
        "        return self.found\n"
    )

    def save(version):
        code = f"import corkserve\nwith corkserve.models.create('line:{version}'): pass"
        node.run("env", f"CORKSERVE_HOME={store}", sys.executable, "-c", code, cwd="/")

    save("one")
    server = serve("stored.py", env={"CORKSERVE_HOME": str(store)})
    save("two")
    process_on(node, "ray::WorkerActor").kill()
    server.wait_for_log("is ready on the node", count=2)
    assert server.post("/version").text == "one"


def test_workers_return_with_a_cluster_that_was_restarted(cluster, serve):
    head = cluster.add_node(cpus=1)
    server = serve()
    for process in [process_on(head, name) for name in ("gcs/gcs_server", "raylet/raylet ")]:
        process.kill()
    server.wait_for_log("There is no Ray cluster at")
    assert [server.get(path).status_code for path in ("/livez", "/readyz")] == [200, 503]
    cluster.nodes.clear()
    cluster.add_node(cpus=1, host=head)
    server.wait_for_log("ray:1 is ready again")
    assert server.post("/run", {"rows": ["x"]}).json() == [f"x {head.name}"]


def test_what_keeps_a_server_from_starting_is_named_and_nothing_is_left(
    cluster, serve, servers, network
):
    def failure(**options):
        server = serve(wait=False, **options)
        assert server.wait_for_exit() == 1
        assert_nothing_is_left(cluster)
        return server.log

    head = cluster.add_node(cpus=0)
    assert f"There is no Ray cluster at {head.ip}:1" in failure(address=f"{head.ip}:1")

    waiting = serve(config="runners.resources.gpu=1", address="auto", wait=False)
    waiting.wait_for_log("Model:1 is waiting for Ray to find it a node with 1 CPU, 1 GPU free")
    assert waiting.stop() == 0
    assert_nothing_is_left(cluster)

    cluster.add_node(cpus=1)
    (servers.folder / "weights.bin").touch()
    (servers.folder / ".gitignore").write_text("*.bin\n")
    source = (servers.folder / "service.py").read_text()
    (servers.folder / "needy.py").write_text(f"{source}\nopen('weights.bin').close()\n")
    log = failure(target="needy:Model")
    assert re.search(r"No such file.*weights.bin.*\n.*on the node 10.*\.gitignore", log)
    assert "asyncio" not in log

    older = network.folder / "older"
    shutil.copytree(Path(corkserve.__file__).parent, older / "corkserve")
    (older / "corkserve/_version.py").write_text("__version__ = '0.0.0'\n")
    node = cluster.add_node(cpus=1, gpus=1, env={"PYTHONPATH": older})
    log = failure(config="runners.resources.gpu=1")
    assert f"The node {node.ip} has corkserve 0.0.0, and the server {corkserve.__version__}" in log
