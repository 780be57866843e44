"""The clients for `@svc.api` functions, ours and BentoML's, against both servers."""

import asyncio
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

import corkserve
from benchmarks.peers import python_of
from corkserve import client as clients
from corkserve.adapters.legacy.remote_api import read_apis
from corkserve.exceptions import BadInput, NotFound, RemoteException, ServiceUnavailable
from tests.adapters.legacy.client_project.calls import check
from tests.support.differential import bentoml_environment, serve_with_bentoml

FOLDER = Path(__file__).parent / "client_project"


@pytest.fixture(scope="module")
def url():
    from tests.adapters.legacy.client_project.kinds import svc

    with corkserve.serve(svc, host="127.0.0.1", port=0) as server:
        yield server.url


def test_every_descriptor_goes_there_and_back(url):
    check(clients, url)


def test_the_blocking_client_has_methods_to_await_on_any_loop(url):
    with clients.HTTPClient.from_url(url) as client:
        assert asyncio.run(client.async_shout("a")) == "A"
        assert asyncio.run(client.async_call("shout", "b")) == "B"


def test_mistakes_are_named(url):
    with clients.HTTPClient.from_url(url) as client:
        with pytest.raises(NotFound, match="no such flower"):
            client.flower({"petals": 0})
        with pytest.raises(AttributeError, match=r"has no API 'shot'; it has .*shout"):
            client.shot("a")
        with pytest.raises(BadInput, match="form takes rows, note, by keyword"):
            client.form([1])
        with pytest.raises(BadInput, match="shout takes one value, by position, and no text"):
            client.shout(text="a")
        with pytest.raises(BadInput, match=r"does not fit PandasDataFrame.*not a list"):
            client.table([1])


def test_a_server_that_is_down_is_an_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        with pytest.raises(ServiceUnavailable, match="cannot be reached"):
            clients.Client.from_url(f"127.0.0.1:{port}")
        with pytest.raises(TimeoutError, match="was not ready"):
            clients.Client.wait_until_server_ready("127.0.0.1", port, 0.1)


@pytest.mark.parametrize(
    ("docs", "error", "text"),
    [
        ({"paths": {"/f": {"post": {"requestBody": {}}}}}, NotFound, "use corkserve.SyncHTTP"),
        ([], RemoteException, "does not describe a service"),
    ],
)
def test_another_kind_of_server_is_named(docs, error, text):
    with pytest.raises(error, match=text):
        read_apis(httpx.Response(200, json=docs, request=httpx.Request("GET", "/docs.json")))


@pytest.mark.full
@pytest.mark.timeout(900)
def test_bentoml_s_clients_call_corkserve(url, tmp_path):
    command = [python_of("bentoml"), FOLDER / "calls.py", url]
    subprocess.run(command, env=bentoml_environment(tmp_path), check=True)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_corkserve_s_clients_call_bentoml(tmp_path):
    source = (FOLDER / "kinds.py").read_text().replace("from corkserve", "from bentoml")
    with serve_with_bentoml(source, tmp_path, "service:svc") as theirs:
        check(clients, str(theirs.base_url))
