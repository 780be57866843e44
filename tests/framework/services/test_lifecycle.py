"""Hooks, probes and what start-up refuses, for a server in this process."""

import os
import threading

import pydantic
import pytest
from starlette.testclient import TestClient

import corkserve
from corkserve.exceptions import ConfigurationError, StateException


def test_hooks_run_in_order_and_a_dependency_outlives_its_caller():
    events = []

    @corkserve.service
    class Below:
        @corkserve.on_deployment
        def prepare():
            events.append("below deployed")

        @corkserve.api
        def note(self, text: str) -> None:
            events.append(text)

        @corkserve.on_shutdown
        def stop(self):
            events.append("below stopped")

    @corkserve.service
    class Above:
        below = corkserve.depends(Below)

        def __init__(self):
            events.append("built")

        @corkserve.on_startup
        async def b(self):
            await self.below.to_async.note("b")

        @corkserve.on_startup
        def a(self):
            self.below.note("a")

        @corkserve.on_shutdown
        def a_broken(self):
            raise RuntimeError

        @corkserve.on_shutdown
        async def stop(self):
            await self.below.to_async.note("above stopped")

        @corkserve.api
        def ping(self) -> None: ...

    threads, app = threading.active_count(), Above.to_asgi()
    for _ in range(2):
        events.clear()
        with TestClient(app):
            assert events == ["below deployed", "built", "a", "b"]
        assert events[4:] == ["above stopped", "below stopped"]
    assert threading.active_count() <= threads


def test_a_failed_start_raises_the_users_error():
    @corkserve.service
    class Broken:
        def __init__(self):
            raise FileNotFoundError("weights")

        @corkserve.api
        def ping(self) -> None: ...

    with pytest.raises(FileNotFoundError, match="weights"), TestClient(Broken.to_asgi()):
        pass
    with pytest.raises(StateException, match="with TestClient"):
        TestClient(Broken.to_asgi()).post("/ping")


def test_a_pydantic_error_in_a_method_is_a_400_without_the_values(start):
    @corkserve.service
    class Parser:
        @corkserve.api
        def parse(self) -> None:
            pydantic.TypeAdapter(dict[str, int]).validate_python({"count": "secret"})

    reply = start(Parser).post("/parse")
    assert reply.status_code == 400 and "secret" not in reply.text
    assert reply.json()[0]["error"].startswith("count: Input should be a valid integer")


def probed(answers, **options):
    def answer(key):
        return answers[key]() if callable(answers.get(key)) else answers.get(key, True)

    @corkserve.service
    class Below:
        async def __is_ready__(self):
            return answer("below ready")

        def __is_alive__(self):
            return answer("below alive")

    @corkserve.service(**options)
    class Above:
        below = corkserve.depends(Below)

        def __is_ready__(self):
            return answer("ready")

        async def __is_alive__(self):
            return answer("alive")

        def __metrics__(self, text):
            return text + f"engine_up {int(answer('engine'))}\n"

        @corkserve.api
        def work(self) -> None:
            answer("work")

    return Above


def statuses(client):
    return [client.get(path).status_code for path in ("/readyz", "/livez", "/healthz")]


@pytest.mark.parametrize("no", [False, lambda: 1 / 0], ids=["false", "raises"])
def test_the_hooks_of_every_service_decide_the_probes(start, no):
    answers = {}
    client = start(probed(answers))
    assert statuses(client) == [200, 200, 200] and client.get("/readyz").text == "\n"
    for key in ("ready", "below ready", "alive", "below alive"):
        answers[key] = no
        assert statuses(client) == ([503, 200, 200] if "ready" in key else [200, 503, 503])
        del answers[key]


def test_runner_probe_can_leave_dependencies_out(start):
    client = start(probed({"below ready": False}, runner_probe={"enabled": False}))
    assert statuses(client) == [200, 200, 200]


def test_probes_do_not_wait_behind_the_model(start, latch):
    client = start(probed({"work": latch.hold}))
    client.post_later("/work")
    latch.wait_for_entry()
    assert statuses(client) == [200, 200, 200]
    assert client.metric("engine_up") == 1


def test_silence_is_not_ready_but_is_alive(start, latch):
    hanging = {"ready": latch.hold, "below alive": latch.hold}
    client = start(probed(hanging, runner_probe={"timeout": 0.05}))
    assert statuses(client) == [503, 200, 200]
    assert "Above.__is_ready__ gave no answer" in client.get("/readyz").text


def test_metrics_are_served_even_if_their_hook_fails(start):
    client = start(probed({"engine": lambda: 1 / 0}))
    assert "bentoml_service_request_total" in client.get("/metrics").text


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ("/first", "Twice.second has the route /first, and so does Twice.first"),
        ("/metrics", "and so does corkserve itself"),
        ("/items/{id}", "must be a fixed path"),
    ],
)
def test_a_route_that_cannot_be_served_is_a_start_up_error(route, message):
    @corkserve.service
    class Twice:
        @corkserve.api
        def first(self) -> None: ...

        @corkserve.api(route=route)
        def second(self) -> None: ...

    with pytest.raises(ConfigurationError, match=message):
        Twice.to_asgi()


def test_a_service_with_nothing_to_serve_is_a_start_up_error():
    with pytest.raises(ConfigurationError, match="Empty has nothing to serve"):
        corkserve.service(type("Empty", (), {})).to_asgi()


def test_a_prefix_moves_the_routes_and_the_probes_answer_in_both_places(start):
    @corkserve.service(path_prefix="/v1/")
    class Prefixed:
        @corkserve.api(route="/")
        def root(self) -> str:
            return "root"

    client = start(Prefixed)
    assert client.post("/v1/").text == "root"
    paths = "/readyz", "/v1/readyz", "/v1/metrics", "/v1/", "/schema.json"
    assert {client.get(path).status_code for path in paths} == {200}


def test_envs_are_defaults_and_one_without_a_value_must_be_set(start, monkeypatch):
    envs = [
        {"name": "TEST_KEPT", "value": "code"},
        {"name": "TEST_ADDED", "value": 1},
        {"name": "TEST_BUILD", "stage": "build"},
        {"name": "TEST_NEEDED"},
    ]

    @corkserve.service(envs=envs)
    class Reader:
        @corkserve.api
        def read(self) -> list:
            return [os.environ.get(each["name"]) for each in envs]

    with pytest.raises(ConfigurationError, match="TEST_NEEDED is in a service's envs"):
        start(Reader)
    monkeypatch.setenv("TEST_KEPT", "outside")
    monkeypatch.setenv("TEST_NEEDED", "set")
    with TestClient(Reader.to_asgi()) as client:
        assert client.post("/read").json() == ["outside", "1", None, "set"]
    assert "TEST_ADDED" not in os.environ
