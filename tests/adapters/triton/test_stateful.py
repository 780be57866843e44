"""Stateful sequences through two API servers, to a model with two instances of two slots."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.serving import PATIENCE_S, serve, wait_until
from tests.support.stateful import body, told, write_sums

HELD, BACKLOG = "corkserve_stateful_sequences", "corkserve_backlogged_sequences"
SUMS, BRIEF = "/v2/models/sums/infer", "/v2/models/brief/infer"
LABEL = "/v2/models/sums/versions/1/infer"
# The settings ask for retries, which must have no effect.
CONFIG = """
api_server: {workers: 2, api_keys: {ann: key-of-ann-0123456789, bob: key-of-bob-0123456789}}
runners: {batching: {retry_on_crash: true}}
"""
ANN, BOB = ({"authorization": f"Bearer key-of-{name}-0123456789"} for name in ("ann", "bob"))


@pytest.fixture(scope="module")
def running(tmp_path_factory, gate):
    root = tmp_path_factory.mktemp("stateful")
    write_sums(root / "models/sums", instances=2)
    write_sums(root / "models/brief", "oldest { max_candidate_sequences: 1 }", idle_s=0.05)
    (root / "config.yaml").write_text(CONFIG)
    with serve(
        "models", root, env=gate.env | {"CORKSERVE_CONFIG": str(root / "config.yaml")}
    ) as server:
        server.http.headers.update(ANN)
        yield server


@pytest.fixture
def server(running):
    yield running
    running.wait_for_metric(HELD, 0)  # No slot is left behind.


@pytest.fixture(scope="module")
def doors(running):
    """Like `send`, through one API server each."""
    others = (running.children()[name] for name in ("api:2", "api:1"))
    return [functools.partial(send_past, running, other) for other in others]


def send_past(server, other, *arguments, **options):
    other.suspend()
    try:
        wait_until(lambda: other.status() == psutil.STATUS_STOPPED)
        with httpx.Client(headers=ANN, timeout=PATIENCE_S, verify=False) as client:
            return client.post(server.url + SUMS, json=body(*arguments, **options))
    finally:
        other.resume()


def send(server, *arguments, **options):
    return server.post(SUMS, body(*arguments, **options))


def later(server, *arguments, **options):
    return server.post_later(SUMS, body(*arguments, **options))


def is_unknown(reply):
    return reply.status_code == 400 and "must specify the START flag" in reply.json()["error"]


def test_a_sequence_keeps_its_state_and_its_worker_through_either_api_server(server, doors):
    first, second = doors
    answers = [told(first("s", 1, start=True)), told(second("s", 2)), told(first("s", 3))]
    answers.append(told(second("s", 4, end=True)))
    assert [each["sum"] for each in answers] == [1, 3, 6, 10]
    assert len({each["pid"] for each in answers}) == 1
    assert is_unknown(first("s"))


def test_an_id_that_is_used_again_elsewhere_is_followed_there(server, doors):
    first, second = doors
    before = told(first(1, 5, start=True))["pid"]
    told(second(1, end=True))
    others = {told(second(n, start=True))["pid"]: n for n in (2, 3)}
    told(second(others.pop(next(pid for pid in others if pid != before)), end=True))
    assert told(second(1, 7, start=True))["pid"] != before
    assert told(first(1, 1))["sum"] == 8
    assert told(first(1, 2, start=True))["sum"] == 2  # A second start takes the first one's place.
    assert told(second(1, 1, end=True))["sum"] == 3
    told(first(others[before], end=True))


def test_every_slot_is_used_before_a_sequence_waits_and_any_slot_will_do(server):
    held = {n: told(send(server, n, start=True)) for n in (1, 2, 3, 4)}
    assert len({(each["pid"], each["place"]) for each in held.values()}) == 4
    late = send(server, 9, start=True, timeout=1000)
    assert (late.status_code, late.json()["reason"]) == (503, "no_slot")
    for leaving in (1, 2, 3, 4):
        waiting = later(server, 10 + leaving, 5, start=True)
        server.wait_for_metric(BACKLOG, 1)
        told(send(server, leaving, end=True))
        answer, before = told(waiting.result()), held[leaving]
        assert (answer["sum"], answer["pid"], answer["place"]) == (
            5,
            before["pid"],
            before["place"],
        )
    assert [told(send(server, n, end=True))["sum"] for n in (11, 12, 13, 14)] == [6] * 4


def test_each_api_key_and_each_type_of_id_has_its_own_sequences(server):
    told(send(server, 1, 10, start=True))
    assert is_unknown(server.post(SUMS, body(1), headers=BOB))
    assert is_unknown(send(server, "1"))
    assert told(server.post(SUMS, body(1, 5, start=True, end=True), headers=BOB))["sum"] == 5
    assert told(send(server, 1, end=True))["sum"] == 11


def test_requests_of_one_sequence_run_in_turn_and_a_failure_leaves_its_state(server, gate):
    told(send(server, 1, start=True))
    first, busy = later(server, 1, 10, hold=1), gate.next()
    others = [later(server, 1, x) for x in (100, -1, 100, -2)]
    server.wait_for_metric("bentoml_service_request_in_progress", 5, endpoint=LABEL)
    busy.release()
    assert told(first.result())["sum"] == 11
    assert sorted(told(each.result())["sum"] for each in others[::2]) == [111, 211]
    assert [each.result().status_code for each in others[1::2]] == [500, 500]
    assert told(send(server, 1, end=True))["sum"] == 212


def test_a_caller_who_leaves_ends_the_sequence_and_its_slot_outlasts_the_model(server, gate):
    told(send(server, 1, start=True))
    with pytest.raises(httpx.ReadTimeout):
        server.post(SUMS, body(1, hold=1), timeout=httpx.Timeout(PATIENCE_S, read=0.5))
    busy = gate.next()
    server.wait_for_metric("bentoml_service_request_total", 1, http_response_code="499")
    assert server.metric(HELD) == 1
    busy.release()
    assert is_unknown(send(server, 1))


def test_a_caller_who_leaves_behind_a_running_request_ends_the_sequence_too(server, gate):
    first, busy = later(server, 1, start=True, hold=1), gate.next()
    left = server.metric("bentoml_service_request_total", http_response_code="499")
    with pytest.raises(httpx.ReadTimeout):
        server.post(SUMS, body(1), timeout=httpx.Timeout(PATIENCE_S, read=0.5))
    server.wait_for_metric("bentoml_service_request_total", left + 1, http_response_code="499")
    busy.release()
    assert told(first.result())["sum"] == 1
    assert is_unknown(send(server, 1))


def test_an_idle_sequence_ends_and_a_busy_one_does_not(server, gate):
    first, busy = server.post_later(BRIEF, body(1, start=True, hold=1)), gate.next()
    waiting = server.post_later(BRIEF, body(2, 7, start=True))
    server.wait_for_metric(BACKLOG, 1)
    assert server.post(BRIEF, body(3, start=True, timeout=100_000)).status_code == 503
    busy.release()
    assert (told(first.result())["sum"], told(waiting.result())["sum"]) == (1, 7)
    assert is_unknown(server.post(BRIEF, body(1)))


@pytest.mark.parametrize(
    ("sent", "text"),
    [
        (body(0, start=True), "non-zero or non-empty"),
        (body("", start=True), "non-zero or non-empty"),
        (body(1, start=True, shape=(2, 1)), "batch-size 1"),
        *((body(bad), "sequence_id must be") for bad in (-1, 2**64, 1.5, True, [1], "a" * 1025)),
        (body(1, start=1), "sequence_start must be true or false"),
    ],
)
def test_a_wrong_request_is_told_why(running, sent, text):
    reply = running.post(SUMS, sent)
    assert reply.status_code == 400 and text in reply.json()["error"]


def test_many_more_sequences_than_slots_each_get_their_own_sums(server):
    def run(sequence_id):
        values = random.Random(sequence_id).choices(range(100), k=1 + sequence_id % 5)
        for n, x in enumerate(values):
            sent = body(sequence_id, x, start=n == 0, end=n == len(values) - 1)
            reply = server.post(SUMS, sent, headers={"connection": "close"})
            assert told(reply)["sum"] == sum(values[: n + 1])

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(run, range(1, 61)))


def test_only_the_sequences_of_a_dead_worker_are_lost_and_none_starts_afresh(server, doors, gate):
    pids = {n: told(doors[0](n, 10, start=True))["pid"] for n in (1, 2, 3, 4)}
    running, busy = later(server, 1, hold=1), gate.next()
    (worker,) = (each for each in server.children().values() if each.pid == busy.pid)
    worker.kill()
    assert running.result().status_code == 500
    assert "state is lost" in running.result().json()["error"]
    # Only one API server has seen the death for certain. This makes each ask every worker.
    assert all(is_unknown(door(99)) for door in doors)
    lost = [n for n in pids if pids[n] == busy.pid]
    assert all("its worker has died" in doors[0](n).json()["error"] for n in lost[1:])
    fresh = [later(server, n, start=True) for n in (5, 6)]  # Only its replacement has room.
    assert [told(each.result())["sum"] for each in fresh] == [1, 1]
    assert all(is_unknown(door(n)) for n in lost for door in doors)
    sums = [told(send(server, n, end=True))["sum"] for n in range(1, 7) if n not in lost]
    assert sums == [11, 11, 2, 2]
