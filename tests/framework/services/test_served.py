"""What only a real server has: TLS, WebSockets, several workers, and the environment of each."""

import asyncio
import socket
import ssl

import httpx
import pytest
from websockets.asyncio.client import connect

from tests.support.serving import serve_source, wait_until
from tests.support.tls import certificate

SOURCE = """
import asyncio, os
from fastapi import FastAPI, WebSocket
from fastapi.responses import StreamingResponse
import corkserve
from tests.support.gate import hold

app = FastAPI()
starts = corkserve.metrics.Counter("user_starts", "Workers built")
AT_IMPORT = os.environ.get("TEST_GREETING")

@corkserve.service(
    workers=2,
    envs=[{"name": "TEST_GREETING", "value": "hello"}],
    ssl={"enabled": True, "certfile": "cert.pem", "keyfile": "key.pem"},
)
@corkserve.asgi_app(app, path="/app")
class Served:
    @corkserve.on_deployment
    def deploy():
        print("deployed", flush=True)

    def __init__(self):
        starts.inc(corkserve.server_context.worker_index * 10)

    def __is_ready__(self):
        return not os.path.exists(f"down-{corkserve.server_context.worker_index}")

    @corkserve.on_shutdown
    def stop(self):
        print(f"stopped {corkserve.server_context.worker_index}", flush=True)

    @corkserve.api
    def greet(self, padding: str = "") -> str:
        return AT_IMPORT + padding

    @app.websocket("/echo")
    async def echo(self, websocket: WebSocket):
        await websocket.accept()
        async for data in websocket.iter_bytes():
            await websocket.send_bytes(data)
        hold("socket closed")

    @app.get("/endless")
    def endless(self):
        async def chunks():
            try:
                yield b"first"
                await asyncio.Event().wait()
            finally:
                hold("stream closed")
        return StreamingResponse(chunks())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    certificate(folder, "127.0.0.1")
    return folder


@pytest.fixture(scope="module")
def trust(folder):
    return ssl.create_default_context(cafile=folder / "cert.pem")


@pytest.fixture(scope="module")
def server(folder, gate):
    with serve_source(SOURCE, folder, env=gate.env) as server:
        yield server
        server.http.close()
        assert server.stop() == 0
        assert [server.log.count(line) for line in ("deployed", "stopped 1", "stopped 2")] == [
            1
        ] * 3


def test_tls_works_before_and_after_a_connection_leaves_the_lean_path(server, trust):
    assert server.url.startswith("https://")
    padding = "x" * 300_000
    with httpx.Client(base_url=server.url, verify=trust) as client:
        replies = [
            client.post("/greet", json={"padding": padding}),
            client.get("/livez"),
            client.post("/greet", json={"padding": padding}),
        ]
    assert [each.text for each in replies] == [f"hello{padding}", "\n", f"hello{padding}"]
    assert len({id(each.extensions["network_stream"]) for each in replies}) == 1


def test_plain_http_is_not_answered_on_a_tls_port(server):
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as plain:
        plain.sendall(b"GET /livez HTTP/1.1\r\n\r\n")
        assert not plain.recv(100).startswith(b"HTTP")


def test_users_metrics_are_summed_over_workers_which_count_from_one(server):
    assert server.metric("user_starts_total") == 10 + 20


def test_one_worker_that_is_not_ready_is_enough(server, folder):
    (folder / "down-2").touch()
    assert {server.get("/readyz").status_code for _ in range(4)} == {503}
    (folder / "down-2").unlink()
    wait_until(lambda: server.get("/readyz").status_code == 200)


def test_a_websocket_reaches_the_instance(server, trust, gate):
    messages = [bytes([number]) * number * 1000 for number in range(1, 80)]
    url = f"wss{server.url[5:]}/app/echo"

    # The sync client uses one TLS socket from two threads, and now and then its handshake stalls.
    async def echoes():
        async with connect(url, ssl=trust, proxy=None, max_queue=None) as echo:
            for message in messages:
                await echo.send(message)
            return [await echo.recv() for _ in messages]

    assert asyncio.run(echoes()) == messages
    assert gate.let_through() == ["socket closed"]


def test_a_mounted_stream_ends_when_its_client_leaves(server, gate):
    with server.http.stream("GET", "/app/endless") as reply:
        assert next(reply.iter_bytes())
    assert gate.let_through() == ["stream closed"]


LOADING = """
import corkserve
from tests.support.gate import hold

cors = {"enabled": True, "access_control_allow_origins": ["https://a.example"],
        "access_control_allow_methods": ["POST"]}

@corkserve.service(http={"cors": cors})
class Loading:
    def __init__(self):
        hold()

    def __is_alive__(self):
        return True

    @corkserve.api
    def ping(self) -> str:
        return "pong"
"""


def test_cors_and_the_probes_of_a_server_that_is_loading(tmp_path, gate):
    with serve_source(LOADING, tmp_path, env=gate.env, wait=False) as server:
        loading = gate.next()
        listening = server.children()["api:1"].net_connections("tcp")[0].laddr
        server.http.base_url = f"http://{listening.ip}:{listening.port}"
        assert [server.get(path).status_code for path in ("/livez", "/readyz")] == [200, 503]
        loading.release()
        server.wait_until_serving()
        allowed, other = {"origin": "https://a.example"}, {"origin": "https://b.example"}
        asks = {"access-control-request-method": "POST"}
        assert server.http.options("/ping", headers=allowed | asks).status_code == 200
        assert server.http.options("/ping", headers=other | asks).status_code == 400
        header = "access-control-allow-origin"
        assert server.post("/ping", headers=allowed).headers[header] == "https://a.example"
        assert header not in server.post("/ping", headers=other).headers
