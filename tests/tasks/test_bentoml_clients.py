"""BentoML's own clients, in BentoML's environment, use the tasks of source that imports it."""

import json
import subprocess

import pytest

from benchmarks.peers import python_of
from tests.support.differential import bentoml_environment
from tests.support.serving import PATIENCE_S, serve_source
from tests.support.tasks import kill_all

pytestmark = pytest.mark.full

SOURCE = """
    from pathlib import Path

    import bentoml
    from tests.support.gate import hold

    @bentoml.service
    class Jobs:
        @bentoml.task
        def shout(self, file: Path, ctx: bentoml.Context) -> Path:
            result = Path(ctx.temp_dir) / "loud.txt"
            result.write_text(file.read_text().upper())
            return result

        @bentoml.task(batchable=True)
        def lengths(self, texts: list[str]) -> list[int]:
            return [len(text) for text in texts]

        @bentoml.task
        def forever(self) -> None:
            hold()
"""
FRONT = """
    import corkserve

    @corkserve.service
    class Front:
        jobs = corkserve.depends(url="{url}")

        @corkserve.api
        async def both(self) -> list:
            awaited = await self.jobs.to_async.lengths.submit(["abc"])
            return [await awaited.wait(), self.jobs.lengths.submit(["a"]).wait()]
"""
CALLER = """
import asyncio, json, pathlib, sys, time
import bentoml

note = pathlib.Path("note.txt")
note.write_text("quiet")

def result(task):
    while task.get_status().value == "in_progress":
        time.sleep(0.01)
    return task.get()

async def awaited():
    async with bentoml.AsyncHTTPClient(sys.argv[1]) as client:
        task = await client.lengths.submit(["abcd"])
        while (await task.get_status()).value == "in_progress":
            await asyncio.sleep(0.01)
        return await task.get()

with bentoml.SyncHTTPClient(sys.argv[1]) as client:
    client._opened_files = []  # In 1.4.40, `submit` reads this, and nothing sets it.
    task = client.lengths.submit(texts=["a", "bc"])
    seen = [result(task), result(task.retry()), result(client.shout.submit(note)).read_text()]
    seen.append(asyncio.run(awaited()))
    running, waiting = client.forever.submit(), client.forever.submit()
    seen.append(waiting.get_status().value)
    waiting.cancel(), running.cancel()
    print(json.dumps([*seen, waiting.get_status().value]))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    folder = tmp_path_factory.mktemp("jobs")
    with serve_source(SOURCE, folder, env={**gate.env, "CORKSERVE_HOME": str(folder)}) as server:
        yield server
        kill_all(server)  # Its worker may wait at the gate.


def test_a_dependency_that_is_another_server(server, tmp_path):
    with serve_source(FRONT.format(url=server.url), tmp_path) as front:
        assert front.post("/both").json() == [[3], [1]]


def test_bentomls_clients(server, tmp_path):
    command = [python_of("bentoml"), "-c", CALLER, server.url]
    output = subprocess.check_output(
        command, cwd=tmp_path, env=bentoml_environment(tmp_path), timeout=PATIENCE_S
    )
    assert json.loads(output) == [[1, 2], [1, 2], "QUIET", [4], "in_progress", "canceled"]
