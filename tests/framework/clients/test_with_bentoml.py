"""Each project's clients against the other's server. BentoML is installed on first use."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from benchmarks.peers import python_of
from corkserve.framework import clients
from tests.framework.clients.service.calls import check
from tests.support.serving import serve

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]
FOLDER = Path(__file__).parent / "service"


@pytest.fixture
def environment(tmp_path):
    return {**os.environ, "BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(tmp_path)}


def test_bentoml_s_clients_call_corkserve(environment):
    with serve("service.py", FOLDER) as server:
        command = [python_of("bentoml"), FOLDER / "calls.py", server.url]
        subprocess.run(command, env=environment, check=True)


def test_corkserve_s_clients_call_bentoml(environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [python_of("bentoml"), "-m", "bentoml", "serve", "service:Kinds"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, cwd=FOLDER, env=environment) as server:
        try:
            check(clients, f"http://127.0.0.1:{port}")
        finally:
            server.terminate()
