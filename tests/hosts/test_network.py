"""Split processes on hosts of their own, whose clocks are days apart."""

import sys

import pytest

from tests.support.callers import Callers
from tests.support.serving import wait_until
from tests.support.tls import certificate

IMPATIENT = "runners.heartbeat_timeout_s=2"
PORT = "--port=3001"


def test_deadlines_hold_between_clocks_that_are_days_apart(network, servers):
    behind, middle, ahead = hosts = [network.add_host() for _ in range(3)]
    command = (sys.executable, "-c", "import time; print(time.monotonic())")
    clocks_s = [float(host.run(*command, capture_output=True).stdout) for host in hosts]
    assert clocks_s[0] + 80_000 < clocks_s[1] < clocks_s[2] - 80_000
    for host in (behind, ahead):
        runner = servers.runner(host.name, on=host)
        api = servers.api(runner.address, on=middle)
        in_time = api.post("/run", {"rows": ["x"]}, headers={"x-deadline-ms": "20000"})
        assert in_time.json() == [f"x {host.name}"]

        blocking = api.post_later("/run", {"rows": ["hold"]})
        held = servers.gate.next()
        late = api.post("/run", {"rows": ["x"]}, headers={"x-deadline-ms": "300"})
        held.release()
        # The worker's own refusal, by its own clock. The API server would give 504 after 60 s.
        assert (late.status_code, "300 ms allowed" in late.text) == (503, True)
        assert blocking.result().is_success
        runner.wait_for_metric("corkserve_queue_wait_seconds_count", 2)
        assert 0 <= runner.metric("corkserve_queue_wait_seconds_sum") < 1000


@pytest.mark.parametrize("scheme", ["tcp", "tls"])
def test_a_partition_and_its_healing_lose_nothing(network, servers, scheme):
    front, near, far = (network.add_host() for _ in range(3))
    cert, key = certificate(servers.folder, "models")
    flags = [f"--ssl-certfile={cert}", f"--ssl-keyfile={key}"] if scheme == "tls" else []
    servers.runner("near", PORT, *flags, on=near, config=IMPATIENT)
    cut = servers.runner("far", PORT, *flags, on=far, config=IMPATIENT)
    network.name("models", near.ip, far.ip)
    api = servers.api(f"{scheme}://models:3001", on=front, config=IMPATIENT)
    with Callers(api) as callers:
        callers.wait_for("near", "far")
        far.cut_off()
        api.wait_for_log(rf"\({far.ip}\) was silent for 2 s")
        callers.wait_for("near")
        assert api.get("/readyz").status_code == 200
        far.reconnect()
        callers.wait_for("near", "far")

        far.cut_off()  # Healed before anyone gives up, so TCP itself sends the rest.
        callers.wait_for("near", answers=5)
        far.reconnect()
        callers.wait_for("near", "far")
    assert callers.faults == []
    cut.wait_for_metric("corkserve_queued_requests", 0)


def test_a_call_that_may_have_run_behind_a_partition_is_not_run_again(network, servers):
    front, back = network.add_host(), network.add_host()
    runner = servers.runner("a", on=back, config=IMPATIENT)
    api = servers.api(runner.address, on=front, config=IMPATIENT)
    first = api.post_later("/run", {"rows": ["hold first"]})
    held = servers.gate.next()
    queued = api.post_later("/once", {"row": "hold second"})
    runner.wait_for_metric("corkserve_queued_requests", 1)

    back.cut_off()
    held.release()  # The second call starts, but the notice of that is lost.
    assert servers.gate.let_through() == [("a", "hold second")]
    assert queued.result().status_code == 500
    hopeless = api.post("/run", {"rows": ["x"]}, headers={"x-deadline-ms": "100"})
    assert hopeless.status_code == 503

    back.reconnect()
    assert servers.gate.let_through() == [("a", "hold first")]
    assert first.result().json() == ["hold first a"]


def test_a_name_is_looked_up_again_as_servers_come_and_go(network, servers):
    front, old, new = (network.add_host() for _ in range(3))
    api = servers.api("tcp://models:3001", on=front, ready=False)
    api.wait_for_log("its name cannot be looked up")
    servers.runner("old", PORT, on=old)
    servers.runner("new", PORT, on=new)
    network.name("models", old.ip)
    reply = api.post_later("/run", {"rows": ["hold"]})
    held = servers.gate.next()

    network.name("models", new.ip)
    api.wait_for_log(rf"Linked to Model at tcp://models:3001 \({new.ip}\)")
    with Callers(api) as callers:
        callers.wait_for("new")
        held.release()  # A server that has left the name still brings its answers.
        assert reply.result().json() == ["hold old"]
        network.name("models")
        api.wait_for_log("its name cannot be looked up", count=2)
        callers.wait_for("new")
    assert (callers.faults, set(callers.served_by)) == ([], {"new"})


def test_a_runner_server_can_stop_while_a_caller_is_cut_off(network, servers):
    front, back = network.add_host(), network.add_host()
    runner = servers.runner("a", on=back, config=IMPATIENT)
    servers.api(runner.address, on=front)
    front.cut_off()
    assert runner.stop() == 0
    assert "outlasted" not in runner.log
    wait_until(lambda: back.temporary_files() == [], "its folder is gone")
