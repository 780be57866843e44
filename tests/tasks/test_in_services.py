"""A service's own code submits tasks. The servers are test apps, whose workers are threads."""

import contextlib
import subprocess
import sys
import threading
from pathlib import Path
from queue import SimpleQueue

import pydantic
import pytest
from starlette.testclient import TestClient

import corkserve
from corkserve.configuration.settings import TaskSettings
from corkserve.exceptions import ConfigurationError, Overloaded, StateException
from corkserve.framework.server.tokens import NO_TENANT
from corkserve.framework.tasks.database import Database
from corkserve.framework.tasks.records import Message, StoredRequest, owner_of
from corkserve.framework.tasks.store import NewTask, Outcome, TaskStore
from tests.support.serving import PATIENCE_S
from tests.support.tasks import Tasks


class Sized(pydantic.BaseModel):
    size: int


@corkserve.service
class Model:
    @corkserve.task(batchable=True)
    def upper(self, rows: list[str]) -> list[str]:
        return [row.upper() for row in rows]

    @corkserve.task
    def measure(self, file: Path) -> Sized:
        return Sized(size=len(file.read_bytes()))


@corkserve.service(path_prefix="/v9", tasks={"keep_s": 600})
class Front:
    model = corkserve.depends(Model)

    @corkserve.task(route="/long")
    def job(self, row: str) -> str:
        return self.model.upper([row])[0]

    @corkserve.task
    def words(self):
        yield "a"

    @corkserve.api
    def start_own(self, row: str) -> str:
        return self.job.submit(row).id

    @corkserve.api
    def start(self, file: Path) -> str:
        return self.model.measure.submit(file).id

    @corkserve.api
    async def finish(self, task_id: str) -> int:
        return (await self.model.to_async.measure.task(task_id).wait()).size

    @corkserve.api
    async def start_badly(self) -> None:
        await self.model.to_async.upper.submit(5)


def test_tasks_of_a_service_and_of_its_dependency(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CORKSERVE_HOME", str(tmp_path))
    ann = {"x-tenant": "ann"}
    with TestClient(Front.to_asgi()) as client:
        own_id = client.post("/v9/start_own", json={"row": "b"}, headers=ann).text
        body = {"task_id": client.post("/v9/start", files={"file": b"abc"}, headers=ann).text}
        job = Tasks(client, "v9/long")
        assert job.result(job.submit(row="a")).text == "A"
        assert Tasks(client, "v9/long", **ann).result(own_id).text == "B"
        assert client.post("/v9/finish", json=body, headers=ann).json() == 3
        assert client.post("/v9/finish", json=body).status_code == 404
        assert client.post("/v9/start_badly").status_code == 400
        assert client.post("/v9/words/submit").status_code == 404
    assert "Front.words streams, so it can be called but not submitted" in caplog.text
    assert not list(tmp_path.iterdir())


def test_outside_a_server_a_task_can_only_be_called():
    assert Front().job("a") == "A"
    with pytest.raises(StateException, match="only in a server"):
        Front().job.submit("a")


def test_a_route_cannot_take_the_path_of_a_tasks():
    @corkserve.service
    class Clash:
        @corkserve.api(route="/job/status")
        def other(self) -> None: ...

        @corkserve.task
        def job(self) -> None: ...

    with pytest.raises(ConfigurationError, match="so does the task job"):
        Clash.to_asgi()


def test_tasks_take_no_place_of_a_live_request():
    has_started, may_end = threading.Event(), threading.Event()

    @corkserve.service(threads=2, traffic={"max_concurrency": 1})
    class Narrow:
        @corkserve.task
        def job(self, waits: bool) -> bool:
            has_started.set()
            return waits and may_end.wait(PATIENCE_S)

    with TestClient(Narrow.to_asgi()) as client:
        task_id = (job := Tasks(client, "job")).submit(waits=True)
        assert has_started.wait(PATIENCE_S)
        live = client.post("/job", json={"waits": False})
        may_end.set()
        assert live.json() is False and job.result(task_id).json() is True


def test_a_task_that_is_always_refused_holds_up_no_other():
    @corkserve.service(threads=1)
    class Choosy:
        @corkserve.task
        def job(self, is_refused: bool) -> str:
            if is_refused:
                raise Overloaded("Not now.")
            return "done"

    with TestClient(Choosy.to_asgi()) as client:
        job = Tasks(client, "job")
        *_, last = (job.submit(is_refused=each) for each in (True, True, False))
        assert job.result(last).text == "done"


def test_a_task_that_one_more_crash_would_fail_runs_beside_no_other(tmp_path):
    url, started, may_end = f"sqlite:///{tmp_path}/t.sqlite", SimpleQueue(), threading.Semaphore(0)

    @corkserve.service(threads=2, tasks={"url": url})
    class Shaken:
        @corkserve.task
        def job(self, row: str) -> None:
            started.put(row)
            may_end.acquire(timeout=PATIENCE_S)

    owner, stored = owner_of(NO_TENANT), StoredRequest({}, NO_TENANT)
    bodies = (b'{"row": "%s"}' % row for row in (b"suspect", b"a", b"b"))
    new = [NewTask.of(owner, Message.of_request(stored, body)) for body in bodies]
    with contextlib.closing(Database(url)) as database:
        store = TaskStore(database, TaskSettings(None, 9, None, 600, 600), ["Shaken.job"])
        store.add("Shaken.job", new)
        store.settle([Outcome(store.claim("Shaken.job", 1, 1)[0].id, "pending", crashes=2)])
    with TestClient(Shaken.to_asgi()) as client:
        seen = []
        for _ in new:
            seen.append((started.get(timeout=PATIENCE_S), Tasks(client, "job").status(new[2].id)))
            may_end.release()
    assert seen == [("a", "pending"), ("suspect", "pending"), ("b", "in_progress")]


def test_a_store_that_was_named_must_be_usable(tmp_path):
    (tmp_path / "file").touch()

    @corkserve.service(tasks={"url": f"sqlite:///{tmp_path}/file/tasks.sqlite"})
    class Nowhere:
        @corkserve.task
        def job(self) -> None: ...

    with pytest.raises(ConfigurationError, match=r"cannot be kept in .*file/tasks\.sqlite"):
        TestClient(Nowhere.to_asgi()).__enter__()


def test_a_service_with_no_tasks_imports_no_database():
    source = """if True:
        import sys, corkserve
        from starlette.testclient import TestClient

        @corkserve.service
        class Plain:
            @corkserve.api
            def one(self) -> int:
                return 1

        with TestClient(Plain.to_asgi()) as client:
            assert client.post("/one").json() == 1 and client.get("/docs.json").is_success
        assert not {"sqlalchemy", "sqlite3", "corkserve.framework.tasks"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", source], check=True)
