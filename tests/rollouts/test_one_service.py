"""One server goes through many rollouts. Each test leaves none under way."""

import os
import re
import signal
from collections import Counter
from pathlib import Path

import httpx
import pytest

from tests.support.rollouts import Operator, environment, save
from tests.support.serving import serve, wait_until


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    save(home, "m:first")
    return home


@pytest.fixture(scope="module")
def server(home, gate):
    with serve("one_service.py", Path(__file__).parent, env=environment(home) | gate.env) as server:
        save(home, "m:faulty", fault="requests")
        save(home, "m:broken", fault="load")
        save(home, "m:stuck", fault="slow load")
        save(home, "unused:first")
        save(home, "m:second")
        yield server


@pytest.fixture
def operator(server):
    return Operator(server)


def ask(server, fault=""):
    response = server.post("/ask", {"fault": fault})
    return response.text if response.is_success else response.status_code


def start(operator, *words):
    operator.run("start", *words)
    wait_until(lambda: ask(operator.server) == words[0].partition(":")[2], "the canary answers")


def test_the_version_is_in_the_log_the_metrics_and_the_status(server):
    server.wait_for_log(r"Scorer:1.*Loaded m:first")
    labels = {"runner_name": "Scorer", "worker_index": "1", "model": "m", "version": "first"}
    assert server.metric("corkserve_model_info", **labels) == 1
    assert [each["models"] for each in server.get("/status.json").json()["workers"]] == [
        ["m:first"]
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["start", "m:nope"], "There is no model m:nope"),
        (["start", "m:nope"], "its versions: broken, faulty, first, second, stuck."),
        (["start", "m:first"], "m:first is being served"),
        (["start", "unused"], "no worker asks for unused:latest"),
        (["start", "m:second", "m:faulty"], "Name one version of m"),
        (["start", "../m"], "400"),
        (["promote"], "No rollout is under way"),
        (["rollback"], "No rollout is under way"),
        (["share", "50%"], "No rollout is under way"),
    ],
)
def test_a_command_that_cannot_be_carried_out_says_why(operator, words, cause):
    assert cause in operator.run(*words, exit_code=1)


@pytest.mark.parametrize("share", ["101", "-1", "nan", "half"])
def test_a_share_is_a_percentage(operator, share):
    assert "from 0 to 100" in operator.run("start", "m", f"--share={share}", exit_code=2)


@pytest.mark.parametrize("words", [["status"], ["start", "m"], ["promote"]])
def test_it_needs_the_admin_token(operator, words):
    assert "admin_token" in operator.run(*words, token="wrong", exit_code=1)


def test_a_canary_that_cannot_load_is_rolled_back(server, operator):
    output = operator.run("start", "m:broken", exit_code=1)
    assert "It failed to load." in output and "the weights are cut short" in output
    assert "cut short" not in server.get("/status.json").text  # That needs no admin token.
    assert ask(server) == "first"


def test_callers_are_spared_a_faulty_canary_which_is_rolled_back(server, operator, gate):
    start(operator, "m:faulty", "--share", "100")
    assert "is under way" in operator.run("start", "m:second", exit_code=1)
    assert [ask(server, "invalid") for _ in range(10)] == [400] * 10
    assert server.post("/charge").status_code == 500  # Nothing says that it may run twice.
    assert [ask(server, "raise"), ask(server, "unsendable")] == ["first", "first"]
    canary = operator.status()["canary"]
    assert (canary["invalid"], canary["errors"], canary["retries"]) == (10, 3, 2)
    assert server.metric("corkserve_rollout_requests_total", side="canary", outcome="error") == 3

    operator.run("share", "0")
    assert server.post("/slow").text == "first"  # Now it is known how long that takes.
    operator.run("share", "100")
    reply = server.post_later("/slow")
    stuck = gate.next()
    assert reply.result().text == "first"
    stuck.release()

    assert {ask(server, "raise") for _ in range(3)} == {"first"}
    operator.wait_for_end()
    assert "was rolled back. It failed 6 of" in operator.run("status")
    assert operator.workers() == {"Scorer:1"}


@pytest.mark.full
def test_errors_that_both_versions_have_do_not_count(server, operator):
    start(operator, "m:second", "--share", "50")
    assert {ask(server, "raise in all") for _ in range(60)} == {500}
    assert operator.status()["state"] == "serving"
    operator.run("rollback")


@pytest.mark.full
def test_without_retries_callers_see_errors_up_to_the_bound(server, operator):
    start(operator, "m:faulty", "--share", "100", "--no-retry", "--max-error-rate", "2")
    assert [ask(server, "raise") for _ in range(5)] == [500, 500, 500, "first", "first"]
    operator.wait_for_end()


@pytest.mark.full
def test_a_canary_that_hangs_while_it_loads(server, operator, gate):
    operator.start_later("m:stuck")
    assert gate.next().value == "loading"
    server.send_signal(signal.SIGHUP)
    server.wait_for_log("All workers have been replaced")
    assert ask(server) == "first"
    assert "cannot be promoted yet" in operator.run("promote", exit_code=1)
    operator.run("rollback")
    operator.wait_for_end()
    assert "did not load in 0.01 s" in operator.run(
        "start", "m:stuck", "--load-timeout", "0.01", exit_code=1
    )
    operator.wait_for_end()
    assert operator.workers() == {"Scorer:1"}


@pytest.mark.full
def test_a_method_that_is_not_retried_moves_only_if_it_has_not_started(server, operator, gate):
    operator.start_later("m:stuck", share=1)
    gate.next().release()
    wait_until(lambda: ask(server) == "stuck")
    running, held = server.post_later("/ship"), gate.next()
    queued = server.post_later("/ship")
    wait_until(lambda: server.metric("bentoml_service_request_in_progress", endpoint="/ship") == 2)
    os.kill(held.pid, signal.SIGKILL)
    loading = gate.next()
    answers = running.result().status_code, queued.result().text
    operator.run("rollback")
    loading.release()
    operator.wait_for_end()
    assert answers == (500, "first")


@pytest.mark.full
def test_a_canary_gets_no_requests_while_one_that_cannot_move_is_overdue(server, operator, gate):
    start(operator, "m:faulty", "--share", "100")
    operator.run("share", "0")
    assert server.post("/ship").text == "first"  # Now it is known how long that takes.
    operator.run("share", "100")
    reply, held = server.post_later("/ship"), gate.next()
    wait_until(lambda: ask(server) == "first")
    held.release()
    assert reply.result().text == "faulty"
    wait_until(lambda: ask(server) == "faulty")
    operator.run("rollback")


@pytest.mark.full
def test_a_stream_on_the_side_that_stays_keeps_no_dropped_worker(server, operator, gate):
    operator.run("start", "m", "--share", "0")
    stream, held = server.post_later("/stream", {"count": 2, "is_held": True}), gate.next()
    assert "A restart would load m:second" in operator.run("rollback")
    operator.wait_for_end()
    held.release()
    assert stream.result().text.split() == ["first"] * 2


@pytest.mark.full
def test_an_endless_stream_keeps_a_dropped_worker_for_the_drain_timeout(server, operator, gate):
    start(operator, "m:second", "--share", "100", "--drain-timeout", "0.1")
    stream, held = server.post_later("/stream", {"count": 2, "is_held": True}), gate.next()
    operator.run("rollback")
    server.wait_for_log("outlasted --drain-timeout")
    with pytest.raises(httpx.RemoteProtocolError):
        stream.result()
    held.release()
    operator.wait_for_end()


def test_a_promotion_lets_a_stream_end_on_its_version(server, operator, gate):
    stream = server.post_later("/stream", {"count": 100, "is_held": True})
    held = gate.next()
    operator.run("start", "m", "--share", "25")
    wait_until(lambda: ask(server) == "second")
    answers = Counter(ask(server) for _ in range(100))
    assert answers.keys() == {"first", "second"} and abs(answers["second"] - 25) <= 2
    workers = server.get("/status.json").json()["workers"]
    assert [each["models"] for each in workers] == [["m:first"], ["m:second"]]
    assert server.metric("corkserve_model_info", version="second", worker_set="2") == 1
    heading, since, _, stable, canary = operator.run("share", "100").splitlines()
    assert since == "Since the rollout began:"
    assert heading.endswith("m:second gets 100% of the requests.")
    assert (stable.split()[:2], canary.split()[:2]) == (
        ["stable", "m:first"],
        ["canary", "m:second"],
    )
    # It is longer than a stream's window, so the canary must be granted more.
    assert server.post("/stream", {"count": 100}).text.split() == ["second"] * 100

    assert not re.search("restart|Warning", operator.run("promote"))
    assert {ask(server) for _ in range(5)} == {"second"}
    held.release()
    assert stream.result().text.split() == ["first"] * 100
    operator.wait_for_end()
    assert len(operator.workers()) == 1 and server.get("/readyz").is_success
    assert "corkserve rollout start m:first --share 100" in operator.run("rollback", exit_code=1)

    pid = server.post("/pid").json()
    rounds = server.log.count("All workers have been replaced")
    server.send_signal(signal.SIGHUP)
    server.wait_for_log(r"SIGHUP keeps `latest` at m:second.*`corkserve rollout start m`")
    server.wait_for_log("All workers have been replaced", rounds + 1)
    assert ask(server) == "second" and server.post("/pid").json() != pid
