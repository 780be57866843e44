"""`cmd` and `__command__`: the proxy, and the life of the command."""

import asyncio
import contextlib
import functools
import pickle
import signal
import socket
import sys
import textwrap
from pathlib import Path

import httpx
import psutil
import pytest
from starlette.testclient import TestClient
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import corkserve
from corkserve.exceptions import ConfigurationError, CorkserveException
from corkserve.framework.commands.process import run_command
from corkserve.runners.processes.launcher import LocalProcess
from corkserve.runners.processes.plan import ProcessPlan
from tests.support.serving import serve_source, wait_until

UPSTREAM = str(Path(__file__).with_name("upstream.py"))
SOURCE = f"""
    import os, sys
    import corkserve

    @corkserve.service(
        http={{"proxy_port": os.environ["PROXY_PORT"]}}, endpoints={{"readyz": "/ready"}}
    )
    class Front:
        def __command__(self):
            return [sys.executable, {UPSTREAM!r}, "$PORT"]

        @corkserve.api
        async def own(self, ctx) -> dict:
            return (await ctx.state["client"].get("/echo")).json()

        @corkserve.on_shutdown
        def note(self):
            with open("events", "a") as events:
                events.write("service stopped\\n")
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def serve_front(folder, port=0, workers=1):
    env = {"PROXY_PORT": str(port), "CORKSERVE_CONFIG_OPTIONS": f"runners.workers={workers}"}
    return serve_source(SOURCE, folder, env=env)


def processes_of(server):
    """The command, and a process that it started."""
    return [psutil.Process(pid) for pid in server.get("/echo").json()["pids"]]


def have_ended(processes):
    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == "zombie"
        return True

    return all(map(has_ended, processes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("command")


@pytest.fixture(scope="module")
def server(folder):
    with serve_front(folder) as server:
        yield server


def test_a_request_and_its_response_pass_unchanged(server):
    headers = {"x-own": "1", "x-hop": "1", "connection": "x-hop", "x-forwarded-host": "made.up"}
    reply = server.http.put("/a%2Fb/c%20d?q=%26&q=2", content="é", headers=headers)
    seen = reply.json()
    assert reply.status_code == 201 and dict(reply.cookies) == {"a": "1", "b": "2"}
    assert seen["line"] == ["PUT", "/a%2Fb/c%20d", "q=%26&q=2"] and seen["body"] == "é"
    assert seen["headers"]["x-own"] == "1" and "x-hop" not in seen["headers"]
    assert f"http://{seen['headers']['x-forwarded-host']}" == server.url
    assert [len(reply.headers.get_list(name)) for name in ("date", "server")] == [1, 1]
    assert server.get("/moved").headers["location"] == "/echo"
    assert server.get("/").json()["line"][1] == "/"
    assert server.http.head("/echo").status_code == 201


def test_callers_get_their_own_answers(server):
    replies = [server.post_later("/v1/chat", n) for n in range(40)]
    assert [each.result().json()["body"] for each in replies] == [str(n) for n in range(40)]


def test_the_service_keeps_its_methods_which_can_call_the_command(server):
    for _ in range(2):  # The command sets cookies, which are not the next caller's.
        seen = server.post("/own", {}).json()
        assert seen["line"] == ["GET", "/echo", ""] and "cookie" not in seen["headers"]


def test_the_status_page_keeps_its_long_path(server):
    assert server.get("/corkserve/status.json").json()["service"] == "Front"
    assert server.get("/status.json").json()["line"][1] == "/status.json"


def test_a_stream_is_passed_on_as_it_comes_and_ends_when_its_caller_leaves(server):
    with server.http.stream("GET", "/stream") as reply:
        lines = reply.iter_lines()
        assert next(lines) == "first"
        server.get("/release")
        assert list(lines) == ["second"]
    with server.http.stream("GET", "/stream") as reply:
        assert next(reply.iter_lines()) == "first"
    assert server.get("/wait_until_left").status_code == 200


def test_a_websocket_passes_its_subprotocol_its_messages_and_its_end(server):
    url = f"{server.url.replace('http', 'ws')}/talk"
    with connect(f"{url}?key=a%20b", subprotocols=["other", "chat"]) as talk:
        talk.send("é")
        talk.send(b"ab")
        assert (talk.subprotocol, talk.recv(), talk.recv()) == ("chat", "É", b"ba")
        with pytest.raises(ConnectionClosed, match=r"received 4001.*done"):
            talk.recv()
    with pytest.raises(InvalidStatus, match="403"), connect(url):
        pass


def test_readiness_follows_the_command(server, folder):
    (folder / "busy").touch()
    wait_until(lambda: "The command of Front is not ready" in server.get("/readyz").text)
    assert server.get("/livez").status_code == 200
    (folder / "busy").unlink()
    wait_until(lambda: server.get("/readyz").status_code == 200)


def test_its_metrics_are_added_but_for_names_that_are_taken(server):
    wait_until(lambda: server.metric("tokens_total", a="b") == 7)
    assert "corkserve_worker_restarts_total 99" not in server.get("/metrics").text


def test_a_command_that_dies_is_started_again_and_requests_wait_for_it(server):
    old = processes_of(server)
    with server.http.stream("GET", "/stream") as reply:
        assert server.get("/die").status_code == 502
        with pytest.raises(httpx.RemoteProtocolError):
            reply.read()
    server.wait_for_log("Front:command exited with status 3")
    assert processes_of(server)[0] != old[0]
    wait_until(lambda: have_ended(old))
    assert server.metric("corkserve_worker_restarts_total", runner_name="Front:command") == 1


def test_it_ends_with_a_killed_worker_and_returns_with_the_next(server):
    old = processes_of(server)
    server.children()["Front:1"].kill()
    wait_until(lambda: have_ended(old))
    server.wait_for_log("Front:1 is ready again")
    assert processes_of(server)[0] != old[0]


def test_a_stop_lets_a_stream_end_and_then_stops_the_command_before_the_hooks(server, folder):
    processes, direct = processes_of(server), server.get("/echo").json()["headers"]["host"]
    with server.http.stream("GET", "/stream") as reply:
        server.send_signal(signal.SIGTERM)
        server.wait_for_log("Stopping once")
        httpx.get(f"http://{direct}/release")
        assert reply.read() == b"first\nsecond\n"
    assert server.wait_for_exit() == 0
    assert (folder / "events").read_text() == "command stopped\nservice stopped\n"
    wait_until(lambda: have_ended(processes))


@pytest.mark.full
def test_workers_share_a_fixed_port_through_a_rolling_restart_and_leave_no_orphan(tmp_path):
    with serve_front(tmp_path, free_port(), workers=2) as server:
        replies = [server.post_later("/echo") for _ in range(10)]
        [old] = {each.result().json()["pids"][0] for each in replies}
        server.send_signal(signal.SIGHUP)
        server.wait_for_log("All workers have been replaced")
        processes = processes_of(server)
        assert processes[0].pid != old and "[ERROR]" not in server.log
        server.stop(signal.SIGKILL)
        wait_until(lambda: have_ended(processes))


@pytest.mark.full
def test_with_a_port_for_each_worker_a_rolling_restart_fails_no_request(tmp_path):
    with serve_front(tmp_path) as server:
        server.send_signal(signal.SIGHUP)
        pids = set()
        for _ in iter(lambda: "All workers have been replaced" in server.log, True):
            pids.add(server.get("/echo").json()["pids"][0])
        assert len(pids | {processes_of(server)[0].pid}) == 2


def start(cmd, path="/", **config):
    config = {"http": {"proxy_port": 0}} | config
    with TestClient(corkserve.Service("Front", cmd=cmd, config=config).to_asgi()) as client:
        return client.get(path)


FILES = [sys.executable, "-m", "http.server", "--bind", "$BENTOML_HOST", "${PORT}"]


def test_a_service_can_be_only_a_command_and_have_a_prefix(tmp_path):
    (tmp_path / "a.txt").write_text("A")
    cmd = [*FILES, "--directory", tmp_path]
    assert start(cmd, "/files/a.txt", path_prefix="/files", endpoints={"livez": "/"}).text == "A"


@pytest.mark.parametrize(
    ("cmd", "problem"),
    [
        ("vllm serve", "must be a list like"),
        (["no-such-program"], "no-such-program, cannot be run: No such file"),
        (["sh", "-c", "exit 4"], "ended with status 4 before it answered /health"),
        (["echo", "$NOT_SET_ANYWHERE"], r"uses \$NOT_SET_ANYWHERE, which is not set"),
        (FILES, "has no /health. Set endpoints.livez"),
    ],
)
def test_a_command_that_cannot_start_is_explained(cmd, problem):
    with pytest.raises(CorkserveException, match=problem):
        start(cmd)


def test_another_server_on_the_port_is_not_taken_for_the_command():
    other = socket.create_server(("127.0.0.1", 0))
    with other, pytest.raises(CorkserveException, match="which is in use"):
        start(FILES, http={"proxy_port": other.getsockname()[1]})


@pytest.mark.full
def test_a_service_is_not_answered_by_the_command_of_another(tmp_path):
    source = f"""
        import corkserve

        shared = {{"http": {{"proxy_port": {free_port()}}}, "endpoints": {{"livez": "/"}}}}

        @corkserve.service(cmd={FILES}, **shared)
        class Small:
            @corkserve.api
            def ask(self) -> None: ...

        @corkserve.service(cmd={FILES}, **shared)
        class Large:
            small = corkserve.depends(Small)
    """
    (tmp_path / "service.py").write_text(textwrap.dedent(source))
    with pytest.raises(CorkserveException, match=r"commands of \w+ and \w+ both have port"):
        corkserve.serve("service:Large", working_dir=tmp_path, host="127.0.0.1", port=0).stop()


def test_a_stop_that_comes_before_the_process_has_booted_is_not_lost(tmp_path):
    async def launch_and_stop():
        main = functools.partial(run_command, "Front", ["sleep", "60"], free_port(), "/health")
        process = await LocalProcess.start(ProcessPlan("Front", pickle.dumps(main)), None, tmp_path)
        process.stop()
        with pytest.raises(CorkserveException, match="exited with status 0 while starting"):
            await process.ready()

    asyncio.run(launch_and_stop())


def test_a_health_path_must_be_a_path():
    with pytest.raises(ConfigurationError, match=r"endpoints\.livez must be a path"):
        start(FILES, endpoints={"livez": "health"})
