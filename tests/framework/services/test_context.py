"""What a method can know of its request and say about its response."""

import threading
from pathlib import Path

import pytest

import corkserve
from corkserve.exceptions import StateException
from tests.support.serving import PATIENCE_S, wait_until


@corkserve.service
class Inner:
    @corkserve.api
    def who(self, context) -> list:
        server = corkserve.server_context
        return [dict(context.request.headers), server.service_name, server.service_type]


@corkserve.service
class Aware:
    inner_service = corkserve.depends(Inner)
    finished = threading.Event()

    @corkserve.api
    async def look(self, word: str, ctx: corkserve.Context) -> dict:
        request = ctx.request
        return {
            "header": request.headers["x-user"],
            "cookie": request.cookies["taste"],
            "query": request.query_params["page"],
            "path": request.url.path,
            "client": request.client.host,
            "body": await request.json(),
        }

    @corkserve.api
    def answer(self, ctx: corkserve.Context, status: int = 201, name="x-a", value="1") -> str:
        ctx.response.status_code = status
        ctx.response.headers.append(name, value)
        ctx.response.metadata.append(name, "2")
        ctx.response.set_cookie("first", value, httponly=True)
        ctx.response.cookies.append(corkserve.Cookie("second", "2"))
        return "body"

    @corkserve.api
    def cookie(self, path: str, ctx: corkserve.Context) -> None:
        ctx.response.set_cookie("key", "a\r\nx-injected: 1", path=path)

    @corkserve.api
    def nested(self, ctx: corkserve.Context) -> str:
        ctx.response.headers["x-outer"] = "yes"
        return self.answer()

    @corkserve.api
    def count(self, ctx: corkserve.Context) -> int:
        ctx.state["count"] = ctx.state.get("count", 0) + 1
        return ctx.state["count"]

    @corkserve.api
    def files(self, upload: Path, ctx: corkserve.Context) -> list[str]:
        assert upload.read_text() == "data"
        ctx.response.background.add_task(lambda: self.finished.wait(PATIENCE_S))
        return [str(upload), ctx.temp_dir]

    @corkserve.api(batchable=True)
    def batched(self, rows: list[str], ctx: corkserve.Context) -> list[str]:
        return [str(type(getattr(ctx, row)).__name__) for row in rows]

    @corkserve.api
    def where(self) -> list:
        assert corkserve.get_current_service() is self
        server = corkserve.server_context
        return [server.worker_index, server.service_name, self.inner_service.who()]


@pytest.fixture
def client(start):
    return start(Aware)


def test_the_request_is_starlettes(client):
    headers = {"x-user": "ada", "cookie": "taste=oak"}
    assert client.post("/look?page=2", json={"word": "w"}, headers=headers).json() == {
        "header": "ada",
        "cookie": "oak",
        "query": "2",
        "path": "/look",
        "client": "testclient",
        "body": {"word": "w"},
    }


def test_status_headers_and_cookies_reach_the_client(client):
    reply = client.post("/answer")
    assert (reply.status_code, reply.text) == (201, "body")
    assert reply.headers.get_list("x-a") == ["1", "2"]
    assert dict(reply.cookies) == {"first": "1", "second": "2"}
    assert client.post("/answer", json={"status": 204}).content == b""
    assert {"x-outer", "x-a"} <= client.post("/nested").headers.keys()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/answer", {"value": "a\r\nx-injected: 1"}),
        ("/answer", {"value": "a\nx-injected: 1"}),
        ("/answer", {"name": "x-injected: 1\r\nx-a"}),
        ("/answer", {"value": "\0"}),
        ("/answer", {"status": 100}),
        ("/cookie", {"path": "/\r\nx-injected: 1"}),
    ],
)
def test_a_header_cannot_split_the_response(client, path, body):
    reply = client.post(path, json=body)
    assert reply.status_code == 500 and "x-injected" not in str(reply.headers)


def test_state_lasts_between_requests(client):
    assert [client.post("/count").json() for _ in range(3)] == [1, 2, 3]


def test_files_are_removed_once_the_background_tasks_have_run(client):
    paths = list(map(Path, client.post("/files", files={"upload": b"data"}).json()))
    assert all(path.exists() for path in paths)
    Aware.finished.set()
    wait_until(lambda: not any(path.exists() for path in paths))


@pytest.mark.parametrize("attribute", ["request", "response"])
def test_a_batch_has_no_one_request(client, caplog, attribute):
    assert client.post("/batched", json={"rows": ["state", "temp_dir"]}).json() == ["dict", "str"]
    assert client.post("/batched", json={"rows": [attribute]}).status_code == 500
    assert (
        f"batchable and serves many requests at once, so it has no ctx.{attribute}" in caplog.text
    )


def test_a_dependency_knows_where_it_runs_and_sees_no_callers_headers(client):
    reply = client.post("/where", headers={"authorization": "secret"})
    assert reply.json() == [1, "Aware", [{}, "Inner", "service"]]


def test_outside_a_server():
    assert Aware().answer() == "body"
    assert Inner().who() == [{}, None, None]
    assert Path(corkserve.Context().temp_dir).is_dir()
    assert corkserve.server_context.worker_index is None
    with pytest.raises(StateException, match="no service instance"):
        corkserve.get_current_service()
