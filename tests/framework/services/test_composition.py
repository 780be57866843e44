"""Services that call each other, through real processes."""

import json
import socket
from pathlib import Path

import pydantic
import pytest
from starlette.testclient import TestClient

import corkserve
from corkserve.exceptions import ConfigurationError, UnsupportedFeature
from tests.support.gate import Gate
from tests.support.serving import serve_source, wait_until

SOURCE = """
import asyncio, os, time
from pathlib import Path
import numpy as np, pydantic
import corkserve
from corkserve.exceptions import CorkserveException
from corkserve.runners.worker.downstream import inherited_options
from tests.support.gate import hold

class Item(pydantic.BaseModel):
    size: int

@corkserve.service(traffic={"max_concurrency": 24})
class Model:
    @corkserve.api(batchable=True, max_batch_size=16)
    def held(self, rows: list[int]) -> list[int]:
        hold(rows)
        return [row * 2 for row in rows]

    @corkserve.api(batchable=True, max_batch_size=2)
    def pairs(self, rows: list[int]) -> list[int]:
        hold(rows)
        return rows

    @corkserve.api
    async def pid(self) -> int:
        return os.getpid()

    @corkserve.api
    def fail(self, status: int) -> None:
        if status:
            raise CorkserveException("the model's words", error_code=status)
        raise KeyError("x")

    @corkserve.api
    async def urgency(self) -> list[float]:
        priority, deadline_s = inherited_options()
        return [priority, deadline_s - time.monotonic()]

    @corkserve.api
    def kinds(self, array: np.ndarray, item: Item, items: list[Item]) -> list[str]:
        return [type(each).__name__ for each in (array, item, *items)]

    @corkserve.api
    def shout(self, file: Path, ctx: corkserve.Context) -> Path:
        copy = Path(ctx.temp_dir, file.name)
        copy.write_text(file.read_text().upper())
        return copy

    @corkserve.api
    def count(self, to: int):
        yield from range(to)

@corkserve.service(traffic={"timeout": 0.5})
class Slow:
    model = corkserve.depends(Model)
    entered = []

    @corkserve.api
    def held(self, tag: str) -> list[str]:
        self.entered.append(tag)
        if tag == "first":
            hold()
        return self.entered

    @corkserve.api
    async def model_pid(self) -> int:
        return await self.model.pid()

@corkserve.service(threads="auto")
class Front:
    model = corkserve.depends(Model)
    slow = corkserve.depends(Slow)

    def __init__(self):
        self.first_pid = self.model.to_sync.pid()

    @corkserve.api
    def sync(self, x: int) -> int:
        return self.model.held([x])[0]

    @corkserve.api
    async def pair(self, x: int) -> int:
        return (await self.model.to_async.pairs([x]))[0]

    @corkserve.api
    async def pids(self) -> list[int]:
        return [os.getpid(), self.first_pid, await self.model.pid(), await self.slow.model_pid()]

    @corkserve.api
    def fail(self, status: int) -> None:
        self.model.fail(status)

    @corkserve.api
    def urgency(self, options: dict = {}) -> list[float]:
        with corkserve.call_options(**options):
            return self.model.to_sync.urgency()

    @corkserve.api
    def kinds(self, item: dict) -> list[str]:
        return self.model.kinds([[1, 2]], item, items=[item, Item(size=2)])

    @corkserve.api
    def shout(self, file: Path) -> Path:
        return self.model.shout(file)

    @corkserve.api
    def item(self, size: int, /) -> Item:
        return Item(size=size)

    @corkserve.api
    def impatient(self, tag: str) -> list[str]:
        return self.slow.held(tag)

    @corkserve.api
    def relay(self, to: int):
        yield from map(str, self.model.count(to))

    @corkserve.api
    async def relay_async(self, to: int):
        async for item in self.model.to_async.count(to):
            yield str(item)
"""
QUEUED = "corkserve_queued_requests"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("composition")
    with Gate() as gate, serve_source(SOURCE, folder, env=gate.env) as server:
        yield server, gate


@pytest.fixture
def server(served):
    return served[0]


@pytest.fixture
def gate(served):
    yield served[1]
    served[1].release_all()


def send_and_keep(server, path, body):
    """A request whose client leaves when the socket is closed."""
    data = json.dumps(body).encode()
    client = socket.create_connection((server.http.base_url.host, server.http.base_url.port))
    client.sendall(b"POST %b HTTP/1.1\r\nhost: a\r\n" % path.encode())
    client.sendall(b"content-length: %d\r\n\r\n%b" % (len(data), data))
    return client


def test_each_service_has_its_own_process_and_a_shared_one_starts_once(server):
    children = server.children()
    assert {"Front:1", "Model:1", "Slow:1"} <= children.keys() and "Model:2" not in children
    model = children["Model:1"].pid
    assert server.post("/pids").json() == [children["Front:1"].pid, model, model, model]


def test_auto_threads_let_a_sync_endpoint_fill_the_batch_downstream(server, gate):
    first = server.post_later("/sync", {"x": 100})
    running = gate.next()
    replies = [server.post_later("/sync", {"x": x}) for x in range(16)]
    server.wait_for_metric(QUEUED, 16, method_name="held", runner_name="Model")
    running.release()
    assert sorted(gate.let_through()[0]) == list(range(16))
    assert [each.result().json() for each in (first, *replies)] == [200, *range(0, 32, 2)]
    assert 'threads="auto" on Front' not in server.log


@pytest.mark.parametrize("status", [400, 404, 418, 422])
def test_a_callers_fault_keeps_its_status_and_message(server, status):
    reply = server.post("/fail", {"status": status})
    assert (reply.status_code, reply.json()) == (status, [{"error": "the model's words"}])


@pytest.mark.parametrize(("raised", "status"), [(0, 500), (500, 500), (503, 503)])
def test_a_servers_fault_keeps_its_status_and_hides_its_message(server, raised, status):
    reply = server.post("/fail", {"status": raised})
    assert reply.status_code == status
    assert "words" not in reply.text and "KeyError" not in reply.text


@pytest.mark.parametrize(
    ("options", "priority", "most_s"),
    [({}, 2, 30), ({"priority": 1, "deadline_ms": 10_000}, 1, 10), ({"deadline_ms": 1e6}, 2, 30)],
)
def test_deadline_and_priority_pass_downstream(server, options, priority, most_s):
    headers = {"x-priority": "2", "x-deadline-ms": "30000"}
    seen, left_s = server.post("/urgency", {"options": options}, headers=headers).json()
    assert seen == priority and most_s - 9 < left_s < most_s


def test_an_urgent_request_is_in_the_next_batch_downstream(server, gate):
    replies = [server.post_later("/pair", {"x": 0})]
    running = gate.next()
    low = {"x-priority": "9"}
    replies += [server.post_later("/pair", {"x": x}, headers=low) for x in range(1, 21)]
    server.wait_for_metric(QUEUED, 20, method_name="pairs")
    replies.append(server.post_later("/pair", {"x": 21}, headers={"x-priority": "1"}))
    server.wait_for_metric(QUEUED, 21, method_name="pairs")
    running.release()
    rows = gate.let_through()[0]
    assert 21 in rows
    while len(rows) < 21:
        rows += gate.let_through()[0]
    assert [each.result().json() for each in replies] == list(range(22))


@pytest.mark.parametrize(("path", "method"), [("/sync", "held"), ("/pair", "pairs")])
def test_a_client_that_leaves_withdraws_its_call_downstream(server, gate, path, method):
    first = server.post_later(path, {"x": 0})
    running = gate.next()
    with send_and_keep(server, path, {"x": 1}):
        stays = server.post_later(path, {"x": 2})
        server.wait_for_metric(QUEUED, 2, method_name=method, runner_name="Model")
    server.wait_for_metric(QUEUED, 1, method_name=method, runner_name="Model")
    running.release()
    assert gate.let_through() == [[2]]
    assert first.result().status_code == stays.result().status_code == 200


def test_a_dependency_refuses_what_is_over_its_max_concurrency(server, gate):
    replies = [server.post_later("/sync", {"x": 0})]
    running = gate.next()
    replies += [server.post_later("/sync", {"x": x}) for x in range(1, 24)]
    server.wait_for_metric(QUEUED, 23, method_name="held", runner_name="Model")
    assert server.post("/sync", {"x": 24}).status_code == 429
    running.release()
    rows = []
    while len(rows) < 23:
        rows += gate.let_through()[0]
    assert {each.result().status_code for each in replies} == {200}


def test_a_call_that_timed_out_keeps_its_slot_until_it_ends(server, gate):
    first = server.post_later("/impatient", {"tag": "first"})
    running = gate.next()
    assert first.result().status_code == 504
    assert server.post("/impatient", {"tag": "second"}).status_code in (503, 504)
    running.release()
    wait_until(lambda: server.post("/impatient", {"tag": "later"}).status_code == 200)
    assert set(server.post("/impatient", {"tag": "later"}).json()) == {"first", "later"}


def test_plain_data_becomes_what_the_dependencys_hints_name(server):
    assert server.post("/kinds", {"item": {"size": "1"}}).json() == ["ndarray", *["Item"] * 3]
    reply = server.post("/kinds", {"item": {"size": "large"}})
    assert reply.status_code == 400 and "`item` of Model.kinds" in reply.text


def test_files_pass_both_ways(server):
    reply = server.post("/shout", files={"file": ("note.txt", b"quiet")})
    assert reply.text == "QUIET" and "note.txt" in reply.headers["content-disposition"]


@pytest.mark.parametrize("path", ["/relay", "/relay_async"])
def test_a_stream_passes_through_a_dependency(server, path):
    assert server.post(path, {"to": 200}).text == "".join(map(str, range(200)))


def test_a_dependencys_requests_are_counted_under_its_name(server):
    labels = {"runner_name": "Model", "endpoint": "/kinds", "http_response_code": "200"}
    before = server.metric("bentoml_service_request_total", **labels)
    server.post("/kinds", {"item": {"size": 1}})
    wait_until(lambda: server.metric("bentoml_service_request_total", **labels) == before + 1)


def test_a_url_dependency_without_a_class(server):
    @corkserve.service
    class Far:
        front = corkserve.depends(url=server.url)

        @corkserve.api
        def sync(self, method: str, arguments: dict) -> list:
            result = getattr(self.front, method)(**arguments)
            return list(result)

        @corkserve.api
        async def both(self) -> list:
            items = [item async for item in self.front.to_async.relay(to=3)]
            return [items, await self.front.to_async.urgency()]

    with TestClient(Far.to_asgi()) as client:
        headers = {"x-priority": "3", "x-deadline-ms": "20000"}
        items, (priority, left_s) = client.post("/both", headers=headers).json()
        assert (items, priority) == (["0", "1", "2"], 3) and 0 < left_s < 20
        reply = client.post("/sync", json={"method": "relay", "arguments": {"to": 2}})
        assert reply.json() == ["0", "1"]
        reply = client.post("/sync", json={"method": "fail", "arguments": {"status": 422}})
        assert reply.status_code == 422 and "the model's words" in reply.text
        assert client.get("/readyz").status_code == 200


def test_a_url_dependency_with_a_class_starts_nothing(server, tmp_path):
    class Item(pydantic.BaseModel):
        size: int

    @corkserve.service
    class Front:
        def __init__(self):
            raise AssertionError("it runs elsewhere")

        @corkserve.api
        def shout(self, file: Path) -> Path: ...

        @corkserve.api
        def item(self, size: int, /) -> Item: ...

        @corkserve.api
        async def relay_async(self, to: int):
            yield ""

    @corkserve.service
    class Far:
        front = corkserve.depends(Front, url=server.url)

        @corkserve.api
        async def run(self) -> list:
            (tmp_path / "a.txt").write_text("far")
            file = await self.front.to_async.shout(tmp_path / "a.txt")
            return [file.read_text(), [item async for item in self.front.relay_async(2)]]

    with TestClient(Far.to_asgi()) as client:
        assert client.post("/run").json() == ["FAR", ["0", "1"]]
    assert list(Far().front.to_sync.relay_async(to=1)) == ["0"]
    assert Far().front.item(3) == Item(size=3)


def test_a_client_that_times_out_withdraws_its_call_to_a_url(server, gate):
    @corkserve.service(traffic={"timeout": 1})
    class Far:
        front = corkserve.depends(url=server.url)

        @corkserve.api
        async def run(self) -> int:
            return await self.front.to_async.pair(x=1)

    labels = {"runner_name": "Front", "endpoint": "/pair"}
    with TestClient(Far.to_asgi()) as client:
        assert client.post("/run").status_code == 504
        assert gate.next().value == [1]  # Still held, and yet the request is over there too.
        server.wait_for_metric("bentoml_service_request_in_progress", 0, **labels)


def test_a_url_that_cannot_be_reached_is_a_503_and_not_ready():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # Ours, and not listening.

        @corkserve.service
        class Far:
            other = corkserve.depends(url="http://{}:{}".format(*unused.getsockname()))

            @corkserve.api
            def run(self) -> str:
                return self.other.anything()

        with TestClient(Far.to_asgi()) as client:
            assert client.post("/run").status_code == 503
            assert client.get("/readyz").status_code == 503
            assert client.get("/livez").status_code == 200


def test_a_cycle_is_a_start_up_error():
    @corkserve.service
    class Hen:
        pass

    @corkserve.service
    class Egg:
        hen = corkserve.depends(Hen)

    Hen.egg = corkserve.depends(Egg)
    with pytest.raises(ConfigurationError, match="Egg -> Hen -> Egg"):
        Egg.to_asgi()


def test_depends_says_what_it_needs():
    with pytest.raises(ConfigurationError, match=r"@corkserve\.service, or a url="):
        corkserve.depends(dict)
    with pytest.raises(UnsupportedFeature, match="BentoCloud"):
        corkserve.depends(deployment="prod")
