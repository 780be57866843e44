"""One legacy service in real processes."""

import json

import pytest
from openapi_spec_validator import validate
from starlette.middleware.gzip import GZipMiddleware
from starlette.testclient import TestClient

import corkserve as bentoml
from corkserve.configuration.resolve import resolve
from corkserve.io import JSON
from tests.support.serving import serve_source, wait_until

HIDDEN = "The server could not answer this request. Its log has the cause."
SOURCE = """
    import os
    import numpy as np
    import pydantic
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    import corkserve as bentoml
    from corkserve import Service
    from corkserve.exceptions import BadInput, BentoMLException, ServiceUnavailable
    from corkserve.io import JSON, File, Image, Multipart, NumpyNdarray, PandasDataFrame, Text
    from tests.support.gate import hold

    class Pairs(bentoml.Runnable):
        SUPPORTED_RESOURCES = ("cpu",)
        SUPPORTS_CPU_MULTI_THREADING = True

        @bentoml.Runnable.method(batchable=True)
        def add(self, left, right, scale=1):
            assert len(left) <= 4
            return (left + right) * scale

        @bentoml.Runnable.method(batchable=True)
        def held(self, left, right):
            hold(sorted(left))
            return [a + b for a, b in zip(left, right)]

        @bentoml.Runnable.method
        def spell(self, word):
            yield from word

        @bentoml.Runnable.method
        def where(self, fails=False):
            assert not fails, "a secret"
            return os.getpid()

    pairs = bentoml.Runner(Pairs, max_batch_size=4)
    inside = bentoml.Runner(Pairs, name="inside", embedded=True)
    svc = Service("pairs", runners=[pairs, inside])

    @svc.api(NumpyNdarray(), NumpyNdarray(), route="v1/add")
    def add(rows):
        return pairs.add.run(rows, right=10 * rows, scale=2)

    @svc.api(JSON(), JSON())
    def held(n):
        if n % 2:
            return pairs.held.run([n], [100 * n])
        return pairs.held.run(right=[100 * n], left=[n])

    @svc.api(Text(), Text())
    async def spell(word):
        return pairs.spell.async_stream(word)

    @svc.api(Text(), Text("text/event-stream"))
    def tick(word):
        yield "first"
        yield hold()

    @svc.on_startup
    async def remember(ctx):
        ctx.state["runner"] = await pairs.where.async_run()

    @svc.api(Text(), JSON())
    def where(_, ctx):
        ctx.response.status_code = 201
        ctx.response.headers["x-seen"] = ctx.request.headers["x-sent"]
        return {"api": os.getpid(), "inside": inside.where.run(), "runner": ctx.state["runner"]}

    @svc.api(JSON(), NumpyNdarray())
    async def fail(how):
        if how == "runner":
            await pairs.where.async_run(fails=True)
        errors = {
            "input": BadInput("no good"),
            "denied": BentoMLException("a secret", error_code=403),
            "busy": ServiceUnavailable("a secret"),
            "bug": KeyError("a secret"),
        }
        if how in errors:
            raise errors[how]

    Options = pydantic.create_model("NotPicklable", times=(int, ...))

    @svc.api(Multipart(file=File(), options=JSON(pydantic_model=Options)), File())
    def repeat(options, file):
        return file.read() * options.times

    svc.api(Image(), PandasDataFrame(columns=["a"]), name="documented")(lambda image: None)

    async def mounted(request):
        return JSONResponse(await pairs.where.async_run())

    svc.mount_asgi_app(Starlette(routes=[Route("/pid", mounted)]), "/extra")
"""


@pytest.fixture(scope="module")
def server(gate, tmp_path_factory):
    with serve_source(SOURCE, tmp_path_factory.mktemp("legacy"), env=gate.env) as server:
        yield server


def test_a_request_larger_than_a_batch_is_split_across_both_arguments(server):
    rows = [[n, -n] for n in range(10)]
    assert server.post("/v1/add", rows).json() == [[22 * n, -22 * n] for n in range(10)]


def test_sync_functions_share_a_batch_however_they_spell_the_call(server, gate):
    first = server.post_later("/held", 0)
    running = gate.next()
    others = {n: server.post_later("/held", n) for n in (1, 2, 3, 4)}
    server.wait_for_metric("bentoml_runner_request_in_progress", 5, endpoint="/held")
    running.release()
    batches = []
    while sum(map(len, batches)) < 4:
        batches += gate.let_through()
    assert first.result().json() == [0]
    assert {n: reply.result().json() for n, reply in others.items()} == {
        n: [101 * n] for n in others
    }
    assert any({n % 2 for n in batch} == {0, 1} for batch in batches)


def test_a_runners_generator_reaches_the_client(server):
    assert server.post("/spell", content="héllo").text == "héllo"


def test_a_chunk_is_sent_before_the_next_is_made(server, gate):
    with server.http.stream("POST", "/tick", content="") as response:
        chunks = response.iter_text()
        assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
        assert next(chunks) == "first"
        gate.next().release("second")
        assert list(chunks) == ["second"]


def test_hooks_contexts_mounts_and_embedded_runners(server):
    response = server.post("/where", headers={"x-sent": "hi"})
    assert (response.status_code, response.headers["x-seen"]) == (201, "hi")
    pids = {name: child.pid for name, child in server.children().items()}
    assert pids.keys() == {"api:1", "pairs-api:1", "pairs:1"}
    api, runner = pids["pairs-api:1"], pids["pairs:1"]
    assert response.json() == {"api": api, "inside": api, "runner": runner}
    assert server.get("/extra/pid").json() == runner


@pytest.mark.parametrize(
    ("how", "status", "body"),
    [
        ("input", 400, "BentoService error handling API request: no good"),
        ("denied", 403, ""),
        ("busy", 503, ""),
        ("runner", 500, HIDDEN),
        ("returns nothing", 500, ""),
        ("bug", 500, HIDDEN),
    ],
)
def test_an_error_is_a_bare_string_that_keeps_secrets(server, how, status, body):
    response = server.post("/fail", how)
    assert (response.status_code, response.json()) == (status, body)
    if how == "returns nothing":
        server.wait_for_log("The result of fail does not fit its output")


def test_parts_become_arguments_and_a_bad_one_is_named(server):
    def post(options):
        return server.post("/repeat", files={"file": b"ab"}, data={"options": json.dumps(options)})

    assert post({"times": 2}).content == b"abab"
    assert (post({}).status_code, "part 'options'" in post({}).json()) == (400, True)


def test_metrics_have_the_legacy_names_and_the_services_own(server):
    server.post("/v1/add", [1])
    own = {"service_name": "pairs", "http_response_code": "200"}
    assert server.metric("bentoml_api_server_request_total", **own, endpoint="/v1/add")
    wait_until(lambda: server.metric("bentoml_runner_request_total", **own, runner_name="pairs"))
    wait_until(lambda: server.metric("bentoml_runner_adaptive_batch_size_count", method_name="add"))


def test_the_service_documents_itself(server):
    document = server.get("/docs.json").json()
    validate(document)
    form = document["paths"]["/repeat"]["post"]["requestBody"]["content"]["multipart/form-data"]
    assert form["schema"]["required"] == ["file", "options"]
    assert "/v1/add" in server.get("/").text
    assert server.get("/schema.json").status_code == 404


class Echo(bentoml.Runnable):
    @bentoml.Runnable.method(batchable=True)
    def echo(self, rows):
        return rows


def echo_service():
    runner = bentoml.Runner(Echo)
    service = bentoml.Service("front", runners=[runner])
    service.api(JSON(), JSON(), name="echo")(lambda rows: runner.run(rows))
    return service


def test_a_test_client_can_run_it_in_this_process():
    with TestClient(echo_service().asgi_app) as client:
        assert client.post("/echo", json=[1, 2]).json() == [1, 2]


@pytest.mark.parametrize(
    ("yaml", "threads"),
    [("version: 1", "auto"), ("services: {threads: 3}", 3), ("services: {front: {threads: 3}}", 3)],
)
def test_configuration_changes_the_threads_without_a_notice(yaml, threads, tmp_path):
    (tmp_path / "c.yaml").write_text(yaml)
    declared = echo_service().__corkserve__.application().declared()
    resolved = resolve(declared, environ={"BENTOML_CONFIG": str(tmp_path / "c.yaml")})
    assert (resolved.settings.runners["front"].threads, resolved.notices) == (threads, [])


@pytest.mark.parametrize(
    ("options", "workers"),
    [("", 1), ("api_server.workers=3", 3), ("api_server.workers=3 services.front.workers=2", 2)],
)
def test_api_workers_also_run_the_functions(options, workers):
    declared = echo_service().__corkserve__.application().declared()
    runners = resolve(declared, environ={"BENTOML_CONFIG_OPTIONS": options}).settings.runners
    assert (runners["front"].workers, runners["echo"].workers) == (workers, None)


def test_a_runner_becomes_a_service_or_a_dependency():
    Served = bentoml.runner_service(bentoml.Runner(Echo, max_batch_size=2))

    @bentoml.service
    class Front:
        model = bentoml.depends(Served)

        @bentoml.api
        async def echo(self, rows: list[int]) -> list[int]:
            return await self.model.to_async.echo(rows)

    for service in (Served, Front):
        with TestClient(service.to_asgi()) as client:
            assert client.post("/echo", json={"rows": [1, 2, 3]}).json() == [1, 2, 3]
            assert 'adaptive_batch_size_count{method_name="echo"' in client.get("/metrics").text
    assert Served().echo([4]) == [4]


def test_a_runner_can_call_one_that_it_is_given_and_hooks_run_in_order():
    class Twice(bentoml.Runnable):
        def __init__(self, inner):
            self.inner = inner

        @bentoml.Runnable.method
        def twice(self, rows):
            return self.inner.run(rows) * 2

    runner = bentoml.Runner(Twice, runnable_init_params={"inner": bentoml.Runner(Echo)})
    service, events = bentoml.Service("front", runners=[runner]), []
    service.api(JSON(), JSON(), name="twice")(lambda rows: runner.run(rows))
    service.on_deployment(lambda: events.append("deployment"))
    service.on_startup(lambda ctx: ctx.state.update(note="from start-up"))
    service.on_shutdown(lambda ctx: events.append(ctx.state["note"]))
    service.add_asgi_middleware(GZipMiddleware, minimum_size=0)
    with TestClient(service.asgi_app) as client:
        response = client.post("/twice", json=[1])
    assert (response.json(), response.headers["content-encoding"]) == ([1, 1], "gzip")
    assert events == ["deployment", "from start-up"]
