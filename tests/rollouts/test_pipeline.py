"""Rollouts of a dependency's model, with two API servers, under load and with crashes."""

import asyncio
import contextlib
import itertools
import json
import signal
import threading
from collections import Counter
from pathlib import Path

import httpx
import pytest

from tests.support.rollouts import TOKEN, Operator, environment, save
from tests.support.serving import serve, wait_until

pytestmark = pytest.mark.full

MOST_REQUESTS = 200_000


@pytest.fixture
def home(tmp_path):
    save(tmp_path, "m:a")
    save(tmp_path, "other:a")
    return tmp_path


@pytest.fixture
def server(home):
    folder, env = (
        Path(__file__).parent,
        environment(home, "api_server.logging.access.enabled=false"),
    )
    with serve("pipeline.py:Front", folder, "--api-workers", "2", env=env) as server:
        for tag in ("m:b", "m:c", "other:b"):
            save(home, tag)
        yield server


class Load:
    """Eight callers, each with a connection of its own. They check every answer."""

    def __init__(self, server):
        self.answers = []  # The version of each, or what was wrong with it.
        self._url = httpx.URL(server.url)
        self._numbers = itertools.count()
        self._is_stopped = False
        self._thread = threading.Thread(target=asyncio.run, args=[self._run()])
        self._thread.start()

    def take(self, count):
        """The next answers, once those under way have come."""
        start = len(self.answers) + 50
        wait_until(lambda: len(self.answers) >= start + count, f"{count} answers have come")
        return Counter(self.answers[start : start + count])

    def close(self):
        self._is_stopped = True
        self._thread.join()

    async def _run(self):
        await asyncio.gather(*(self._call() for _ in range(8)))

    async def _call(self):
        reader, writer = await asyncio.open_connection(self._url.host, self._url.port)
        with contextlib.closing(writer):
            while not self._is_stopped and (number := next(self._numbers)) < MOST_REQUESTS:
                rows = [*range(number, number + (10 if number % 5 == 0 else 1))]
                try:
                    self.answers.append(await self._ask(reader, writer, rows))
                except Exception as error:
                    self.answers.append(repr(error))
                    return

    async def _ask(self, reader, writer, rows):
        body = json.dumps({"rows": rows})
        fields = f"host: test\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        writer.write(f"POST /twice HTTP/1.1\r\n{fields}\r\n\r\n{body}".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        reply = await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
        if head.split()[1] != b"200":
            return f"failed: {reply}"
        answered, versions = zip(*json.loads(reply), strict=True)
        return "+".join(sorted({*versions})) if [*answered] == rows * 2 else f"wrong rows: {reply}"


def test_no_request_in_10000_fails_and_the_share_is_as_asked(server):
    operator = Operator(server)
    with contextlib.closing(Load(server)) as load:
        assert load.take(500) == {"a": 500}
        operator.run("start", "m:b", "--share", "10")
        assert operator.workers() == {
            *("Front:1", "Model:1", "Model:2", "Other:1"),
            *("Front:1@1", "Model:1@1", "Model:2@1"),  # Other has no need of the model.
        }
        wait_until(lambda: "b" in load.answers)
        shares = {10: load.take(2500)["b"] / 25}
        operator.run("share", "50")
        shares[50] = load.take(2500)["b"] / 25
        operator.run("promote")
        assert load.take(1000) == {"b": 1000}
        operator.wait_for_end()
        operator.run("start", "m:c", "--share", "25")
        wait_until(lambda: "c" in load.answers)
        shares[25] = load.take(2500)["c"] / 25
        operator.run("rollback")
        assert load.take(1000) == {"b": 1000}
        operator.wait_for_end()
    print(f"Answers: {Counter(load.answers)}. Shares, by what was asked: {shares}.")
    assert set(load.answers) == {"a", "b", "c"} and len(load.answers) >= 10_000
    assert all(abs(share - asked) <= 2 for asked, share in shares.items()), shares
    canary = operator.status()["canary"]  # It has both API servers' counts, and hid no error.
    assert canary["requests"] >= load.answers.count("c") and canary["errors"] == 0
    assert operator.workers() == {"Front:1@1", "Model:1@1", "Model:2@1", "Other:1"}


def kill(server, *names):
    counts = [server.log.count(f"{name} is ready again") for name in names]
    for name in names:
        server.children()[name].kill()
    for name, count in zip(names, counts, strict=True):
        server.wait_for_log(f"{name} is ready again", count + 1)


def versions(server):
    workers = server.get("/status.json").json()["workers"]
    return sorted(tag for each in workers for tag in each["models"])


def test_crashes_and_sighup_change_no_version(server):
    operator = Operator(server)
    operator.run("start", "m:b", "--share", "50", "--max-error-rate", "100")
    with contextlib.closing(Load(server)) as load:
        kill(server, "Model:1", "Model:1@1", "Model:2@1")
        kill(server, "Front:1@1")
        server.send_signal(signal.SIGHUP)
        server.wait_for_log("SIGHUP keeps `latest` at m:a, other:a")
        server.wait_for_log("All workers have been replaced")
        wait_until(lambda: load.take(100).keys() == {"a", "b"})
    assert set(load.answers) == {"a", "b"}
    wait_until(lambda: versions(server) == ["m:a", "m:a", "m:b", "m:b", "other:a"])

    kill(server, "api:1", "api:2")
    wait_until(lambda: server.post("/both").json() == ["b", "a"], "a new API server has the canary")
    assert {tuple(server.get("/app/versions").json()) for _ in range(10)} == {("a", "a")}
    operator.run("promote")
    assert server.get("/app/versions").json() == ["b", "a"]
    kill(server, "api:1", "api:2", "Model:1@1", "Model:2@1")
    assert server.post("/both").json() == ["b", "a"]


def test_each_rollout_builds_on_the_last_and_keeps_live_changes(server, home):
    operator = Operator(server)
    change = {"method": "Model", "batching": {"max_batch_size": 3}}
    server.post("/corkserve/batching", change, headers={"authorization": f"Bearer {TOKEN}"})
    for tag, expected in (("m:b", ["b", "a"]), ("other", ["b", "b"])):
        operator.run("start", tag, "--share", "0")
        operator.run("promote")
        assert server.post("/both").json() == expected
        assert server.post("/by_task").text == "b"
    operator.wait_for_end()
    assert operator.workers() == {"Front:1@2", "Model:1@1", "Model:2@1", "Other:1@2"}
    methods = {each["runner"]: each for each in server.get("/status.json").json()["methods"]}
    assert methods["Model"]["max_batch_size"] == 3

    operator.run("start", "m:c", "other:a", "--share", "100")
    wait_until(lambda: server.post("/both").json() == ["c", "a"])
    # These are second sets no more, so the metrics have no more labels than they had.
    assert server.metric("corkserve_model_info", version="c") == 2
    assert server.metric("corkserve_model_info", version="c", worker_set="2") == 0
    assert server.stop() == 0  # In mid-rollout.
    assert "Traceback" not in server.log
