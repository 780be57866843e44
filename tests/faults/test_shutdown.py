"""SIGTERM: new work is refused, accepted work is answered, and dependencies stop last."""

import os
import signal
import socket

import httpx
import pytest

from tests.support.faulty import ask, faulty, wait_for_accepted, wait_for_readiness


def terminate(server):
    server.process.terminate()
    wait_for_readiness(server, 503)


def test_ten_two_runner_requests_all_succeed_though_every_process_is_signalled(tmp_path):
    with faulty(tmp_path, service="Front") as server:
        replies = {"hold": ask(server, "hold")}
        held = server.gate.next()
        replies |= {row: ask(server, row) for row in "abcdefghi"}
        wait_for_accepted(server, 10)
        for child in server.children().values():  # As systemd does.
            child.terminate()
        terminate(server)

        assert "shutting down" in server.get("/readyz").text
        assert server.get("/livez").status_code == 200
        assert server.get("/v2/health/live").status_code == 200  # Its first use adds routes.
        for row in ("small", "x" * 5_000_000):
            refused = httpx.post(f"{server.url}/run", json={"rows": [row]})
            assert (refused.status_code, refused.json()["reason"]) == (503, "shutting_down")
            assert (refused.headers["retry-after"], refused.headers["connection"]) == ("1", "close")

        os.kill(held.pid, signal.SIGKILL)  # Accepted work still needs a worker.
        server.gate.let_through()
        assert all(reply.result().json() == [row] for row, reply in replies.items())
        assert server.wait_for_exit() == 0
    assert server.log.index("Front closed with Model's help") < server.log.index("Model closed")
    assert "Traceback" not in server.log


def test_a_stream_and_a_half_sent_request_are_finished(tmp_path):
    with faulty(tmp_path) as server, server.http.stream("POST", "/stream", json={}) as reply:
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as slow:
            body = b'{"rows": ["slow"]}'
            head = b"POST /run HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
            slow.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body) + body[:5])
            held = server.gate.next()
            wait_for_readiness(server, 200)  # By now it has read that head.
            terminate(server)
            held.release()
            assert reply.read() == b"first last"
            slow.sendall(body[5:])
            with slow.makefile("rb") as answer:
                assert answer.read().endswith(b'["slow"]')
        assert server.wait_for_exit() == 0


def test_what_outlasts_the_grace_period_gets_a_clear_error(tmp_path):
    with faulty(tmp_path, "--timeout-graceful-shutdown", "0.3") as server:
        with server.http.stream("POST", "/stream", json={}) as stream:
            held = server.gate.next()
            queued = ask(server, "a")
            wait_for_accepted(server, 1)
            server.process.terminate()
            assert queued.result().status_code == 503
            assert "shut down before it could answer" in queued.result().text
            with pytest.raises(httpx.RemoteProtocolError):
                stream.read()
        held.release()
        assert server.wait_for_exit() == 0
    assert "Model closed" in server.log
    assert "Traceback" not in server.log


@pytest.mark.full
def test_a_model_that_never_returns_cannot_keep_the_server_up(tmp_path):
    with faulty(tmp_path, "--timeout-graceful-shutdown", "0") as server:
        reply = ask(server, "spin")
        wait_for_accepted(server, 1)
        assert server.stop(signal.SIGTERM) == 0
        assert reply.result().json()["reason"] == "shutting_down"
    assert "Model:1 outlasted timeout_graceful_shutdown" in server.log


@pytest.mark.full
def test_a_request_accepted_while_the_model_loads_is_answered(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with faulty(tmp_path, "--port", str(port), slow_start=True) as server:
        server.http.base_url = f"http://127.0.0.1:{port}"
        loading = server.gate.next()
        reply = ask(server, "a")
        wait_for_accepted(server, 1)
        server.process.terminate()
        server.wait_for_log("Stopping")
        loading.release()
        assert reply.result().json() == ["a"]
        assert server.wait_for_exit() == 0
