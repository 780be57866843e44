"""Mounted apps and middleware, for a server in this process."""

import asyncio
import contextlib
import threading

import pytest
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, Request, UploadFile, WebSocket
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

import corkserve
from corkserve.exceptions import ConfigurationError
from tests.support.serving import PATIENCE_S

REQUESTS = "bentoml_service_request_total"
events = []
task_ran = threading.Event()


@contextlib.asynccontextmanager
async def lifespan(_app):
    events.append(f"opened for {corkserve.get_current_service().word}")
    yield {"pool": "from the lifespan"}
    events.append("closed")


app, router, second = FastAPI(lifespan=lifespan), APIRouter(prefix="/sub"), FastAPI()


@app.get("/state")
def state(request: Request, service=Depends(corkserve.get_current_service)):  # noqa: B008
    return [request.state.pool, service.word, str(request.url_for("state"))]


@app.post("/upload")
async def upload(file: UploadFile, tasks: BackgroundTasks):
    async def later():
        await asyncio.sleep(0.01)
        task_ran.set()

    tasks.add_task(later)
    return len(await file.read())


@app.get("/broken")
def broken():
    raise KeyError("secret")


@second.get("/other")
def other():
    return "second app"


def wsgi(environ, start_response):
    start_response("200 OK", [("content-type", "text/plain")])
    return [environ["SCRIPT_NAME"].encode(), b" ", environ["PATH_INFO"].encode()]


@corkserve.asgi_app(second, path="/v1")
@corkserve.service
@corkserve.asgi_app(app, path="/v1/")
class Mounting:
    def __init__(self):
        self.word = "instance"

    @corkserve.api(batchable=True)
    def double(self, rows: list[int]) -> list[int]:
        return [2 * row for row in rows]

    @app.get("/items/{number}", status_code=202, tags=["items"])
    def item(self, number: int, times: int = 1):
        return [self.word, self.double([number * times])[0]]

    @router.get("/included")
    async def included(self):
        return await self.to_async.double([1])

    @app.websocket("/socket")
    async def socket(self, websocket: WebSocket):
        await websocket.accept()
        async for text in websocket.iter_text():
            await websocket.send_json([self.word, 1 // int(text)])
        events.append("socket closed")


app.include_router(router)
Mounting.mount_wsgi_app(wsgi, "/old")


@pytest.fixture
def client(start):
    return start(Mounting)


def test_routes_written_as_methods_get_the_instance(client):
    reply = client.get("/v1/items/3?times=2")
    assert (reply.status_code, reply.json()) == (202, ["instance", 12])
    assert client.get("/v1/sub/included").json() == [2]
    assert client.get("/v1/items/three").status_code == 422
    operation = client.get("/v1/openapi.json").json()["paths"]["/items/{number}"]["get"]
    assert [each["name"] for each in operation["parameters"]] == ["number", "times"]
    assert operation["tags"] == ["items"]


def test_a_method_keeps_the_guards_of_its_app_router_and_route(start):
    passed = []

    def guard(name):
        return [Depends(lambda: passed.append(name))]

    guarded, inner = FastAPI(dependencies=guard("app")), APIRouter(dependencies=guard("router"))

    @corkserve.service
    @corkserve.asgi_app(guarded)
    class Guarded:
        @corkserve.api
        @guarded.get("/twice", dependencies=guard("route"))
        def both_ways(self) -> "list[int]":
            return [1]

        @inner.get("/inner")
        def below(self): ...

    guarded.include_router(inner, dependencies=guard("include"))
    client = start(Guarded)
    assert client.get("/twice").json() == client.post("/both_ways").json() == [1]
    assert client.get("/inner").status_code == 200
    assert passed == ["app", "route", "app", "include", "router"]


def test_the_lifespan_runs_beside_the_instance_and_its_state_reaches_requests():
    events.clear()
    with TestClient(Mounting.to_asgi()) as client:
        url = "http://testserver/v1/state"
        assert client.get(url).json() == ["from the lifespan", "instance", url]
    assert events == ["opened for instance", "closed"]


def test_bodies_and_background_tasks(client):
    assert client.post("/v1/upload", files={"file": bytes(300_000)}).json() == 300_000
    assert task_ran.wait(PATIENCE_S)


def test_several_apps_share_a_path_and_wsgi_works(client):
    assert client.get("/v1/other").json() == "second app"
    assert client.get("/old/page").text == "/old /page"
    assert client.get("/old").text == "/old /"
    assert client.get("/v1/missing").json() == {"detail": "Not Found"}
    assert client.put("/v1/other").status_code == 405


def test_an_apps_error_is_a_500_and_is_logged(client, caplog):
    reply = client.get("/v1/broken")
    assert reply.status_code == 500 and "secret" not in reply.text
    client.get("/v1/other")
    assert "KeyError: 'secret'" in caplog.text


def test_labels_come_from_routes_and_never_from_raw_paths(client):
    for path in ("/v1/items/1", "/v1/items/2", "/v1/x1", "/old/x2", "/x3"):
        client.get(path)
    counts = {"/v1/items/{number}": 2, "/v1": 1, "/old": 1, "unmatched": 1}
    assert {label: client.metric(REQUESTS, endpoint=label) for label in counts} == counts
    assert "/x" not in client.get("/metrics").text


def test_a_websocket_that_fails_is_closed_with_1011(client):
    with client.websocket_connect("/v1/socket") as socket:
        socket.send_text("1")
        assert socket.receive_json() == ["instance", 1]
        socket.send_text("0")
        with pytest.raises(WebSocketDisconnect) as closed:
            socket.receive_json()
    assert closed.value.code == 1011


@pytest.mark.parametrize("has_front_page", [True, False])
def test_at_the_root_own_routes_come_first_and_the_front_page_last(start, has_front_page):
    root = FastAPI()
    for path in ["/livez", "/ping", *["/"] * has_front_page]:
        root.add_api_route(path, lambda: "app", methods=["GET", "POST"], operation_id=path)

    @corkserve.service
    @corkserve.mount_asgi_app(root)
    class Rooted:
        @corkserve.api
        def ping(self) -> str:
            return "own"

    client = start(Rooted)
    assert (client.get("/livez").text, client.post("/ping").text) == ("\n", "own")
    assert client.get("/ping").json() == "app"
    assert (client.get("/").text == '"app"') == has_front_page


def test_a_mounted_app_keeps_to_the_servers_limits(start):
    was_cancelled, slow = threading.Event(), FastAPI()

    @slow.get("/wait")
    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            was_cancelled.set()

    only_mounts = corkserve.asgi_app(slow)(type("Slow", (), {}))
    client = start(corkserve.service(traffic={"timeout": 0.2})(only_mounts))
    assert client.get("/wait").status_code == 504
    assert was_cancelled.wait(PATIENCE_S)
    assert client.post("/wait", headers={"content-length": str(2**40)}).status_code == 413


def test_a_lifespan_that_fails_fails_the_start(start):
    @contextlib.asynccontextmanager
    async def failing(_app):
        raise OSError("no database")
        yield

    decorate = corkserve.asgi_app(FastAPI(lifespan=failing), path="/db")
    with pytest.raises(ConfigurationError, match=r"(?s)mounted at /db failed.*no database"):
        start(corkserve.service(decorate(type("Failing", (), {}))))


def test_middleware_sees_every_request_in_order_and_what_it_learns_reaches_the_method(start):
    class Guard(BaseHTTPMiddleware):
        def __init__(self, app, token):
            super().__init__(app)
            self.token = token

        async def dispatch(self, request, call_next):
            if request.url.path != "/metrics" and request.headers.get("x-token") != self.token:
                return JSONResponse({}, 401)
            request.state.seen, request.state.lock = ["guard"], threading.Lock()
            response = await call_next(request)
            response.headers["x-guard"] = "passed"
            return response

    class Backend:
        async def authenticate(self, connection):
            connection.state.seen.append("backend")
            return ["read"], "ada"

    @corkserve.service
    class Guarded:
        @corkserve.api
        def who(self, ctx: corkserve.Context) -> list:
            return [ctx.request.user, ctx.request.state.seen]

        @corkserve.api
        def stream(self):
            yield from "ab"

    Guarded.add_asgi_middleware(Guard, token="t")
    Guarded.add_asgi_middleware(AuthenticationMiddleware, backend=Backend())
    client = start(Guarded)
    assert client.post("/who").status_code == 401
    reply = client.post("/who", headers={"x-token": "t"})
    assert (reply.json(), reply.headers["x-guard"]) == (["ada", ["guard", "backend"]], "passed")
    assert client.post("/stream", headers={"x-token": "t"}).text == "ab"
    for status in ("200", "401"):
        assert client.metric(REQUESTS, endpoint="/who", http_response_code=status) == 1
    assert client.metric("bentoml_service_request_in_progress") == 0
