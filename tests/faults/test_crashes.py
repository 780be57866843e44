"""A worker dies or hangs: every request still gets its own answer, or a clear error."""

import os
import signal
from pathlib import Path

import httpx
import pytest

from tests.support.faulty import ask, faulty, wait_for_accepted, wait_for_readiness
from tests.support.serving import wait_until
from tests.support.signals import suspend
from tests.support.sockets import Line, request

IN_PROGRESS = "bentoml_service_request_in_progress"
QUEUED = "corkserve_queued_requests"
RESTARTS = "corkserve_worker_restarts_total"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with faulty(tmp_path_factory.mktemp("crashes")) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    (shared.folder / "slow-start").unlink(missing_ok=True)
    shared.gate.release_all()
    assert ask(shared, "fine").result().json() == ["fine"]
    wait_until(lambda: shared.log.count("Starting another") == shared.log.count("is ready again"))


def test_the_only_worker_is_killed_in_mid_batch(server):
    running = ask(server, "hold")
    held = server.gate.next()
    queued = [ask(server, f"q{n}") for n in range(5)]
    server.wait_for_metric(QUEUED, 5)
    (server.folder / "slow-start").touch()
    os.kill(held.pid, signal.SIGKILL)
    loading = server.gate.next()
    assert (server.get("/readyz").status_code, server.get("/livez").status_code) == (503, 200)

    urgent = ask(server, "late", headers={"X-Deadline-Ms": "150"}).result()
    assert (urgent.status_code, urgent.json()["reason"]) == (503, "no_worker")

    loading.release()
    assert server.gate.let_through() == ["hold"]
    assert running.result().json() == ["hold"]
    assert [each.result().json() for each in queued] == [[f"q{n}"] for n in range(5)]
    assert "Model:1 was killed by SIGKILL" in server.log


@pytest.mark.parametrize("poison", ["segfault", pytest.param("exit", marks=pytest.mark.full)])
def test_an_input_that_kills_the_worker_fails_alone(server, poison):
    restarts = server.metric(RESTARTS)
    # Its answer may still be in the worker at the crash, and then it is retried too.
    ask(server, f"first-time-hold-{poison}")
    held = server.gate.next()
    replies = {}
    for row in ("a", "b", poison, "c", "d"):
        replies[row] = ask(server, row)
        server.wait_for_metric(QUEUED, len(replies))
    held.release()
    failed = replies.pop(poison).result()
    assert failed.status_code == 500
    assert "died during this request, and so did another" in failed.text
    assert all(reply.result().json() == [row] for row, reply in replies.items())
    assert server.metric(RESTARTS) == restarts + 2


def test_what_may_not_run_twice_fails_only_if_it_had_started(server):
    running = server.post_later("/upload", files={"file": ("a.txt", b"private")})
    held = server.gate.next()
    queued = server.post_later("/once", {"row": "a"})
    server.wait_for_metric(QUEUED, 1)
    os.kill(held.pid, signal.SIGKILL)
    assert running.result().status_code == 500
    assert "A worker of Model.upload died during this request." in running.result().text
    assert queued.result().text == "a"
    assert not Path(held.value).exists()


@pytest.mark.full
def test_a_method_can_ask_to_be_retried(server):
    reply = server.post_later("/again", {"row": "hold"})
    os.kill(server.gate.next().pid, signal.SIGKILL)
    server.gate.let_through()
    assert reply.result().text == "hold"


def test_a_stream_that_has_begun_is_broken_off_and_not_repeated(server):
    with server.http.stream("POST", "/stream", json={}) as reply:
        chunks = reply.iter_text()
        assert next(chunks) == "first "
        os.kill(server.gate.next().pid, signal.SIGKILL)
        with pytest.raises(httpx.RemoteProtocolError):
            next(chunks)


@pytest.mark.full
def test_calls_that_a_restart_made_too_late_are_answered_or_refused(server):
    (server.folder / "slow-start").touch()
    server.children()["Model:1"].kill()
    loading = server.gate.next()
    replies = [server.post_later("/hurried", {"rows": [str(n)]}) for n in range(4)]
    server.wait_for_metric("bentoml_service_request_in_progress", 4, endpoint="/hurried")
    ask(server, "clock", headers={"X-Deadline-Ms": "200"}).result()  # Past their 100 ms.
    loading.release()
    for n, reply in enumerate(each.result() for each in replies):
        is_refused = reply.status_code == 503 and "Retry-After" in reply.headers
        assert is_refused or reply.json() == [str(n)]


def test_a_result_that_cannot_be_serialised_is_one_message_and_no_death(server):
    restarts, before = server.metric(RESTARTS), len(server.log)
    reply = server.post("/lock", {})
    assert reply.status_code == 500
    server.wait_for_log("The result of Model.lock cannot be sent .*'_thread.lock'")
    assert "Traceback" not in server.log[before:]
    assert server.metric(RESTARTS) == restarts


def test_hung_workers_are_replaced_and_slow_ones_are_not(tmp_path):
    with faulty(tmp_path, batch_timeout_s=1) as server:
        slow = [server.post_later("/once", {"row": "sleep0.4"}) for _ in range(4)]
        assert [each.result().status_code for each in slow] == [200] * 4
        assert server.metric(RESTARTS) == 0

        assert "died during" in server.post("/once", {"row": "spin"}).text
        server.wait_for_log("Model:1 hung for longer than batch_timeout_s")
        server.wait_for_log("is ready again")
        assert ask(server, "a").result().json() == ["a"]

        worker = server.children()["Model:1"]
        suspend(worker)  # While it is idle, so this call never starts.
        wait_until(lambda: worker.status() == "stopped", "the signal has arrived")
        assert server.post("/once", {"row": "b"}).text == "b"
        assert server.metric(RESTARTS) == 2


def test_a_crash_loop_backs_off_shows_in_readyz_and_ends_with_a_fix(tmp_path):
    with faulty(tmp_path) as server:
        (tmp_path / "weights").unlink()
        server.children()["Model:1"].kill()
        server.wait_for_log(r"Trying again in 0.4 s\.\n")
        server.wait_for_log(r"Trying again in 0.8 s\. Model:1 is in a crash loop")
        ready = server.get("/readyz")
        assert ready.status_code == 503
        assert "Model:1 is in a crash loop: it has failed" in ready.text
        assert "weights" in server.log and "weights" not in ready.text
        assert server.get("/livez").status_code == 200
        (tmp_path / "weights").write_text("!")
        server.process.send_signal(signal.SIGHUP)
        wait_for_readiness(server, 200)
        assert ask(server, "a").result().json() == ["a!"]


@pytest.mark.full
def test_an_input_that_kills_a_dependency_fails_alone_in_its_callers_batch(tmp_path):
    with faulty(tmp_path, service="Front", workers=2) as server:
        ask(server, "first-time-hold")
        held = server.gate.next()
        replies = {row: ask(server, row) for row in ("a", "b", "exit", "c")}
        wait_for_accepted(server, 5)
        held.release()
        assert "died during this request" in replies.pop("exit").result().text
        assert all(reply.result().json() == [row] for row, reply in replies.items())


@pytest.mark.full
def test_a_poison_from_one_api_server_condemns_no_request_of_another(tmp_path):
    with faulty(tmp_path, "--api-workers", "2") as server:
        for _ in range(3):
            for _ in range(30):  # It learns that the model is too quick to announce its batches.
                ask(server, "a").result()
            rows = [*map(str, range(20)), "exit", *map(str, range(20, 40))]
            replies = {row: ask(server, row) for row in rows}
            assert replies.pop("exit").result().status_code == 500
            assert {row: each.result().json() for row, each in replies.items()} == {
                row: [row] for row in replies
            }


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
def test_a_worker_killed_by_a_signal_that_has_no_name_is_replaced(server):
    server.children()["Model:1"].send_signal(signal.SIGRTMIN + 1)
    server.wait_for_log(f"was killed by signal {signal.SIGRTMIN + 1}")


def test_abandoned_requests_do_not_pile_up_for_a_worker_that_reads_nothing(server):
    api, worker = (server.children()[name] for name in ("api:1", "Model:1"))
    data = request("/once", b'{"row": "%b"}' % (b"x" * 16_000_000))
    sizes_bytes = []
    suspend(worker)
    try:
        for _ in range(2):  # The first round fills the link.
            samples_bytes = []
            for _ in range(6):
                with Line(server, data):
                    server.wait_for_metric(IN_PROGRESS, 1, endpoint="/once")
                server.wait_for_metric(IN_PROGRESS, 0, endpoint="/once")
                samples_bytes.append(api.memory_info().rss)
            sizes_bytes.append(max(samples_bytes))  # Now and then, freed memory is given back.
        patient = [ask(server, row) for row in "abc"]
        wait_for_accepted(server, 3)
    finally:
        worker.resume()
    assert [reply.result().json() for reply in patient] == [["a"], ["b"], ["c"]]
    assert sizes_bytes[1] - sizes_bytes[0] < 48_000_000
