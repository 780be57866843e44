"""A service's own code submits tasks. The servers are test apps, whose workers are threads."""

from pathlib import Path

import pydantic
import pytest
from starlette.testclient import TestClient

import corkserve
from corkserve.exceptions import ConfigurationError, StateException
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
