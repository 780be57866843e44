"""Canaries that die, hang or are not ready."""

import contextlib
from pathlib import Path

import numpy
import pytest

from tests.support import grpc
from tests.support.rollouts import Operator, environment, save
from tests.support.serving import serve_source, wait_until

pytestmark = pytest.mark.full

SOURCE = """
    import os
    import threading
    from pathlib import Path

    import corkserve

    @corkserve.service(traffic={"timeout": 4})
    class Model:
        stored = corkserve.models.BentoModel("m")

        def __init__(self):
            if self.stored.tag.version == "stuck":
                print("It is stuck.")
                threading.Event().wait()

        def __is_ready__(self):
            return self.stored.tag.version != "late" or Path("ready").exists()

        @corkserve.api(batchable=True)
        def run(self, rows: list[int]) -> list[str]:
            version = self.stored.tag.version
            if version == "dies":
                os._exit(1)
            if version == "hangs":
                threading.Event().wait()
            return [version] * len(rows)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def server(folder):
    save(folder, "m:good")
    flags = "--grpc-port", "0", "--timeout-graceful-shutdown", "1"
    with serve_source(SOURCE, folder, *flags, env=environment(folder)) as server:
        for version in ("dies", "hangs", "late", "stuck"):
            save(folder, f"m:{version}")
        yield server


def run(server):
    return server.post("/run", {"rows": [1]}).json()


@pytest.mark.parametrize("version", ["dies", "hangs"])
def test_it_fails_no_request_and_is_rolled_back(server, version):
    def is_rolled_back():
        assert run(server) == ["good"]
        return operator.status()["state"] == "rolled back"

    operator = Operator(server)
    operator.run("start", f"m:{version}", "--share", "50", "--max-error-rate", "1")
    wait_until(is_rolled_back)
    assert operator.status()["canary"]["errors"] >= 2
    operator.wait_for_end()
    assert operator.workers() == {"Model:1"}


def test_it_gets_requests_by_any_protocol_once_it_is_ready(server, folder):
    operator = Operator(server)
    assert "__is_ready__ says no" in operator.run("start", "m:late", "--share", "100")
    assert "__is_ready__ says no" in operator.run("promote", exit_code=1)
    assert run(server) == ["good"] and server.get("/readyz").is_success
    Path(folder, "ready").touch()
    wait_until(lambda: run(server) == ["late"])
    with contextlib.closing(grpc.connect(server)) as client:
        [output] = grpc.infer(client, "run", {"rows": numpy.array([1])}).values()
    assert output == [b"late"]
    rows = {"name": "rows", "datatype": "INT64", "shape": [1], "data": [1]}
    reply = server.post("/v2/models/run/infer", {"inputs": [rows]})
    assert reply.json()["outputs"][0]["data"] == ["late"]
    operator.run("rollback")


def test_the_server_stops_while_it_loads(server):
    Operator(server).start_later("m:stuck")
    server.wait_for_log("It is stuck")
    children = server.supervisor().children()
    assert server.stop() == 0
    assert not any(each.is_running() for each in children)
    assert "failed to load" not in server.log and "Traceback" not in server.log
