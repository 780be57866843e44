"""What a caller can do with a task, on one server with API keys."""

import asyncio
import gzip
import json
import stat

import numpy as np
import pytest
from openapi_spec_validator import validate

import corkserve
from corkserve.exceptions import InvalidArgument, NotFound
from tests.support.tasks import Tasks, serve_jobs

KEYS = {"ann": "key-of-ann-0123456", "bob": "key-of-bob-0123456"}
ACTIONS = "status", "get", "retry", "cancel"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def server(home, gate):
    keys = {"api_keys": KEYS, "auth_token": "shared-token"}
    with serve_jobs(home, gate, server=keys, max_pending=3) as server:
        server.http.headers["authorization"] = f"Bearer {KEYS['ann']}"
        yield server


@pytest.fixture
def one(server):
    return Tasks(server.http, "one")


def test_a_task_from_submit_to_result(server, one, gate):
    submitted = one.try_submit(row="hold").json()
    task_id = submitted["task_id"]
    assert submitted == {"task_id": task_id, "status": "pending"}
    call = gate.next()
    shown = one.ask("status", task_id).json()
    assert shown["status"] == "in_progress" and shown["created_at"] <= shown["executed_at"]
    for action in ("get", "retry"):
        early = one.ask(action, task_id)
        assert early.status_code == 400 and "not completed" in early.json()["error"]
    call.release()
    assert one.result(task_id).text == "HOLD" == one.ask("get", task_id).text
    assert one.status(task_id) == "completed"
    assert one.ask("cancel", task_id).status_code == 400
    assert server.post("/one", {"row": "now"}).text == "NOW"
    server.wait_for_metric("corkserve_tasks_ended_total", 1, method_name="one", status="completed")


def test_a_failed_task_has_its_error_and_can_be_retried(one):
    task_id = one.submit(row="bad")
    reply = one.result(task_id)
    assert (reply.status_code, reply.json()) == (400, [{"error": "That is bad."}])
    assert one.status(task_id) == "failed"
    again = one.ask("retry", task_id).json()["task_id"]
    assert again != task_id and one.result(again).json() == reply.json()


def test_bad_input_is_refused_as_by_the_method_itself(server, one):
    before = server.metric("corkserve_tasks_submitted_total")
    for body in (b'{"row": 5}', b"{", b""):
        options = {"content": body, "headers": {"content-type": "application/json"}}
        task, call = server.post("/one/submit", **options), server.post("/one", **options)
        assert (task.status_code, task.json()) == (400, call.json())
    assert server.metric("corkserve_tasks_submitted_total") == before
    assert server.get("/one/status").json() == {"error": "task_id is required"}
    for task_id in ("0" * 32, "", "\0", "' or 1=1"):
        assert [one.ask(action, task_id).status_code for action in ACTIONS] == [404] * 4
    assert server.post("/live/submit").status_code == 404


def test_only_its_owner_finds_a_task(server, one):
    def caller(token, tenant=""):
        return Tasks(server.http, "one", authorization=f"Bearer {token}", **{"x-tenant": tenant})

    of_ann, of_cat = one.submit(row="mine"), caller("shared-token", "cat").submit(row="hers")
    assert one.result(of_ann).text == "MINE"
    assert caller("shared-token", "cat").result(of_cat).text == "HERS"
    strangers = caller(KEYS["bob"]), caller(KEYS["bob"], "ann"), caller(KEYS["bob"], "cat")
    for other in (*strangers, caller("shared-token"), Tasks(server.http, "many")):
        for task_id in (of_ann, of_cat):
            assert [other.ask(action, task_id).status_code for action in ACTIONS] == [404] * 4
    assert caller("wrong").ask("get", of_ann).status_code == 401


def test_a_method_sees_its_request_without_the_credentials(server, home):
    secrets = {"cookie": "s=hush-1", "x-api-key": "hush-2", "x-amz-security-token": "hush-3"}
    headers = {**secrets, "x-author": "me", "x-deadline-ms": "0", "content-encoding": "gzip"}
    path, body = "/seen/submit?page=2&access_token=hush-4", gzip.compress(b"{}")
    task_id = server.post(path, content=body, headers=headers).json()["task_id"]
    reply = Tasks(server.http, "seen").result(task_id)
    assert (reply.status_code, reply.headers["x-seen"]) == (201, "yes")
    assert {"x-author": "me", "page": "2", "id": task_id}.items() <= reply.json().items()
    files = list((home / "corkserve-tasks").iterdir())
    stored = b"".join(file.read_bytes() for file in files)
    assert b"x-author" in stored and b"hush" not in stored and b"key-of-" not in stored
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_a_response_that_comes_in_pieces_is_kept_whole(server):
    pieces = Tasks(server.http, "pieces")
    reply = pieces.result(pieces.submit(count=200))
    assert reply.text == "ab" * 200 and reply.headers["content-type"].startswith("text/csv")


def test_a_full_queue_refuses_and_canceled_tasks_never_run(server, one, gate):
    running = [one.submit(row="hold"), one.submit(row="hold")]
    calls = [gate.next(), gate.next()]
    waiting = [one.submit(row=f"hold {number}") for number in range(3)]
    assert [one.status(each) for each in waiting] == ["pending"] * 3
    server.wait_for_metric("corkserve_tasks", 3, method_name="one", status="pending")
    refused = one.try_submit(row="late")
    assert (refused.status_code, refused.json()["reason"]) == (503, "task_queue_full")
    assert "tasks.max_pending" in refused.text and "retry-after" in refused.headers

    for task_id in (*waiting[:2], running[0], running[0]):
        assert one.ask("cancel", task_id).json()["status"] == "canceled"
    for call in calls:
        call.release()
    assert gate.let_through() == ["hold 2"]
    assert one.result(waiting[2]).text == "HOLD 2"
    assert one.status(running[0]) == "canceled" and "canceled" in one.ask("get", running[0]).text
    again = one.ask("retry", waiting[0]).json()["task_id"]
    assert gate.let_through() == ["hold 0"] and one.result(again).text == "HOLD 0"


def test_a_task_that_is_refused_waits_and_runs_again(one, gate):
    task_id = one.submit(row="hold")
    gate.next().release("busy")
    gate.let_through()
    assert one.result(task_id).text == "HOLD"


def test_the_documents_describe_tasks(server):
    routes = {each["name"]: each["is_task"] for each in server.get("/schema.json").json()["routes"]}
    assert routes["one"] and not routes["live"]
    document = server.get("/docs.json").json()
    validate(document)
    paths = document["paths"]
    assert paths["/one/submit"]["post"]["requestBody"] == paths["/one"]["post"]["requestBody"]
    assert "put" in paths["/one/cancel"] and "/live/submit" not in json.dumps(paths)


def test_the_sync_client(server, gate, tmp_path):
    (note := tmp_path / "note.txt").write_text("quiet")
    with corkserve.SyncHTTPClient(server.url, token="shared-token", tenant="né") as client:
        file = client.shout.submit(note).wait()
        assert (file.name, file.read_text()) == ("loud-note.txt", "QUIET")
        doubled = client.double.submit(np.arange(3, dtype="int16")).wait()
        assert doubled.tolist() == [0, 2, 4]
        task = client.many.submit(["hold", "b"])
        call = gate.next()
        assert client.many.task(task.id).get_status().value == "in_progress"
        with pytest.raises(TimeoutError):
            task.wait(0.01)
        task.cancel()
        call.release()
        with pytest.raises(InvalidArgument, match="canceled"):
            task.get()
        again = task.retry()
        gate.let_through()
        assert again.wait() == ["HOLD", "B"]
        assert client.many.get(again.id) == ["HOLD", "B"] and not hasattr(client.live, "submit")


def test_the_async_client(server):
    async def main():
        client = corkserve.AsyncHTTPClient(server.url, token=KEYS["bob"])
        task = await client.one.submit("a")
        assert await task.wait() == "A" and await task.get_status() == "completed"
        assert await (await client.one.task(task.id).retry()).wait() == "A"
        with pytest.raises(InvalidArgument, match="cannot be canceled"):
            await task.cancel()
        await client.close()
        client = corkserve.AsyncHTTPClient(server.url, token=KEYS["bob"])
        with pytest.raises(NotFound, match="not a task"):
            await client.live.submit()
        await client.close()

    asyncio.run(main())
