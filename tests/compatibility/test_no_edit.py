"""A project that imports bentoml, served as it is. With `full`, BentoML gives the same answers."""

import pickle
from pathlib import Path

import pytest

from tests.support.differential import serve_with_bentoml
from tests.support.serving import serve, wait_until

SOURCE = Path(__file__).with_name("habits.py").read_text()
TARGET = "src/habits.py:Habits"  # The folder is no package.
THEIRS = pytest.param("bentoml", marks=pytest.mark.full)


def make_project(folder):
    (folder / "src").mkdir()
    (folder / "src/habits.py").write_text(SOURCE)
    (folder / "src/data.txt").write_text("beside the file")
    (folder / "data.txt").write_text("in the working folder")
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_project(tmp_path_factory.mktemp("ours"))
    with serve(TARGET, folder, env={"CORKSERVE_HOME": str(folder / "home")}) as running:
        yield running


@pytest.fixture(scope="module", params=["corkserve", THEIRS])
def client(request, tmp_path_factory):
    if request.param == "corkserve":
        yield request.getfixturevalue("server").http
    else:
        with serve_with_bentoml("", make_project(tmp_path_factory.mktemp("theirs")), TARGET) as it:
            yield it


@pytest.mark.parametrize(
    ("method", "body"),
    [
        ("nan_dict", '{"a":null,"b":[null],"c":"NaN"}'),
        ("nan_array", "[1.0,null]"),
        ("nan_inner_array", '{"a":[null]}'),
        ("nan_model", '{"value":null}'),
        ("nan_unhinted", "[null]"),
        ("nan_float", "NaN"),
        ("nan_list", "[NaN]"),
        ("unhinted", "hi"),
        ("union", "hi"),
        ("unresolved", '{"value":1.0}'),
        ("plain_spec", '{"a":1}'),
        ("dict_for_array", '{"error":"No."}'),
        ("rows_for_array", '[{"a":1},null]'),
        ("results", "list"),
        ("readiness", "[true,false]"),
        ("replaced", "subclass"),
    ],
)
def test_a_result_is_written_as_bentoml_writes_it(client, method, body):
    reply = client.post(f"/{method}", json={})
    assert (reply.status_code, reply.text.replace(" ", "")) == (200, body)


@pytest.mark.parametrize("path", ["/healthz", "/metrics"])
def test_a_method_shares_a_built_in_path_with_the_server(client, path):
    assert client.post(path, json={}).text == "own"
    built_in = client.get(path)
    assert built_in.status_code == 200 and built_in.text != "own"


def test_a_task_with_invalid_input_is_accepted_and_then_fails(client):
    task = {"task_id": client.post("/later/submit", json={"x": "a"}).json()["task_id"]}
    wait_until(lambda: client.get("/later/status", params=task).json()["status"] == "failed")
    reply = client.get("/later/get", params=task)
    assert (reply.status_code, reply.json()["detail"][0]["loc"]) == (400, ["x"])


def test_a_call_to_a_dependency_is_validated(client):
    def relay(**arguments):
        return client.post("/relay", json={"arguments": arguments})

    assert relay(x="1", ys=[1], unused=2).json() == ["int", "float", "int"]
    assert [relay(x="a").status_code, relay(x=1, z=0).status_code] == [400, 400]


def test_a_call_to_its_own_method_is_too(client):
    assert client.post("/relay_to_self", json={}).text == "int"


def test_star_parameters_are_the_fields_args_and_kwargs(client):
    assert client.post("/keywords", json={"a": "1", "kwargs": {"b": "2"}}).json() == [1, {"b": "2"}]
    assert client.post("/keywords", json={"a": 1, "b": 2}).status_code == 400
    assert client.post("/values", json={"args": [1, "2"]}).json() == [[1, 2]]
    assert client.post("/relay_variadic").json() == [[[1, 2]], 3, {"b": "4"}]


@pytest.mark.parametrize("name", ["a", "ctx", "self"])
def test_kwargs_cannot_replace_a_parameter(server, name):
    reply = server.post("/keywords", {"a": 1, "kwargs": {name: "x"}})
    assert reply.status_code == 400 and f"'{name}' is a parameter" in reply.text


def test_a_batch_has_a_request_and_a_response_that_are_nobodys(server):
    reply = server.post("/rows", {"xs": [1]}, headers={"x-user": "ada"})
    assert reply.json() == ["nobody"] and "x-rows" not in reply.headers
    server.wait_for_log("After the batch")
    assert "Habits.rows uses ctx.request" in server.log


def test_an_exception_keeps_its_status(client):
    reply = client.post("/refuse", json={})
    assert (reply.status_code, reply.json()) == (400, [{"error": "No."}])


@pytest.mark.parametrize("path", ["who", "who_async", "who_stream", "who_async_stream", "app/"])
def test_a_context_variable_of_middleware_reaches_only_its_own_request(client, path):
    sent = [{"x-user": "ada"}, {}, {"x-user": "bo"}, {}]
    seen = [client.post(f"/{path}", json={}, headers=headers).text for headers in sent]
    assert seen == ["ada", "nobody", "bo", "nobody"]


def test_middleware_can_remove_the_server_header(client):
    assert client.post("/who").headers["server"].endswith("/Habits")
    assert "server" not in client.post("/who", headers={"x-hide": "1"}).headers


def test_the_service_has_bentomls_attributes_and_runs_in_the_working_folder(client):
    assert client.post("/attributes", json={}).json() == {
        "labels": {"owner": "search"},
        "path_prefix": False,
        "state": {},
        "services": ["Habits", "Inner"],
        "is_service": [True, False, False],
        "own_service": "Habits",
        "data": "in the working folder",
        "private_names": [True, True],
    }


def test_a_pickle_that_names_a_class_of_bentoml_loads(client):
    tag = pickle.dumps(Path, 0).replace(b"pathlib\nPath", b"bentoml._internal.tag\nTag")
    assert client.post("/pickled_tag", json={"text": tag.decode()}).text == "iris:v1"


def test_processes_that_it_starts_get_corkserve_too(server):
    assert server.post("/children", {}).json() == ["corkserve.adapters.store.tags"] * 2


def test_its_loggers_print_at_info(server):
    server.post("/log", {})
    server.wait_for_log(r"\[INFO\] \[Habits:1\] Said by its own logger")
    assert "[INFO] [Habits:1] Said by BentoML's logger" in server.log
    assert "Never said" not in server.log


def test_start_up_says_once_what_it_did_and_what_it_ignored(server):
    server.wait_for_log("written for BentoML")
    assert server.log.count("written for BentoML") == 1
    assert server.log.count("have no effect: title, version, runners.") == 1


def test_an_unsupported_feature_is_named_at_start_up_and_to_its_caller(server):
    line = SOURCE[: SOURCE.index("bentoml.deployment.get")].count("\n") + 1
    assert f"src/habits.py:{line} uses bentoml.deployment.get, which is not supp" in server.log
    assert server.log.count("which is not supported") == 2  # And client_url.
    reply = server.post("/cloud", {})
    assert reply.status_code == 501 and "deployment.get is not supported" in reply.text
    reply = server.post("/url", {})
    assert reply.status_code == 501 and "client_url is not supported" in reply.text
