"""SIGHUP: new workers take over one at a time, and no request fails."""

import os
import signal

import psutil
import pytest

from tests.support.faulty import ask, faulty

DONE = "All workers have been replaced"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with faulty(tmp_path_factory.mktemp("renewal")) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.rolls = shared.log.count(DONE)
    yield shared
    assert sorted(shared.children()) == ["Model:1", "api:1"]
    assert len(psutil.Process(shared.process.pid).children()) == 2


def renew(server, weights):
    (server.folder / "weights").write_text(weights)
    server.process.send_signal(signal.SIGHUP)


def start_slowly(server, weights):
    (server.folder / "slow-start").touch()
    renew(server, weights)
    loading = server.gate.next()
    (server.folder / "slow-start").unlink()
    return loading


def test_the_old_worker_finishes_its_work_while_the_new_one_serves(server):
    before = ask(server, "").result().json()[0]
    running = ask(server, "hold")
    held = server.gate.next()
    renew(server, "-new")
    replies = []
    while not any(reply.done() for reply in replies):  # Only the new worker can answer.
        replies.append(ask(server, "a"))
        assert server.get("/readyz").status_code == 200
        server.get("/metrics")
    assert not running.done()
    held.release()
    assert running.result().json() == [f"hold{before}"]
    assert {reply.result().json()[0] for reply in replies} <= {f"a{before}", "a-new"}
    server.wait_for_log(DONE, server.rolls + 1)
    assert "Model closed" in server.log
    assert ask(server, "a").result().json() == ["a-new"]


def test_the_old_worker_stays_if_the_new_one_cannot_load(server):
    before = ask(server, "a").result().json()
    (server.folder / "weights").unlink()
    server.process.send_signal(signal.SIGHUP)
    server.wait_for_log("The old Model:1 keeps serving")
    assert "FileNotFoundError" in server.log
    assert ask(server, "a").result().json() == before


def test_a_second_signal_during_a_roll_loads_the_later_weights(server):
    loading = start_slowly(server, "-first")
    renew(server, "-second")
    loading.release()
    server.wait_for_log(DONE, server.rolls + 2)
    assert ask(server, "a").result().json() == ["a-second"]


def test_the_old_worker_dies_while_the_new_one_loads(server):
    running = ask(server, "hold")
    held = server.gate.next()
    loading = start_slowly(server, "-heir")
    os.kill(held.pid, signal.SIGKILL)
    server.wait_for_log("was killed by SIGKILL")
    loading.release()
    retried = server.gate.next()
    assert retried.pid == loading.pid
    retried.release()
    assert running.result().json() == ["hold-heir"]
    server.wait_for_log(DONE, server.rolls + 1)


@pytest.mark.full
def test_the_new_worker_dies_while_the_old_one_retires(server):
    running = ask(server, "hold")
    held = server.gate.next()
    loading = start_slowly(server, "-third")
    loading.release()
    probes = []
    while not any(probe.done() for probe in probes):
        probes.append(ask(server, "a"))
        server.get("/metrics")
    os.kill(loading.pid, signal.SIGKILL)
    assert ask(server, "a").result().json() == ["a-third"]
    held.release()
    assert running.result().status_code == 200
    server.wait_for_log(DONE, server.rolls + 1)


@pytest.mark.full
def test_sigterm_during_a_roll_answers_and_leaves_nobody(tmp_path):
    with faulty(tmp_path) as server:
        running = ask(server, "hold")
        held = server.gate.next()
        loading = start_slowly(server, "-unused")
        server.process.terminate()
        server.wait_for_log("Stopping")
        held.release()
        assert running.result().json() == ["hold"]
        assert server.wait_for_exit() == 0
    assert not psutil.pid_exists(loading.pid) and not psutil.pid_exists(held.pid)
    assert "Traceback" not in server.log
