"""Advice for a server whose store no longer agrees with what it serves."""

import re
import signal

import pytest
from click.testing import CliRunner

from corkserve.cli import main
from tests.support.advice import follows
from tests.support.rollouts import Operator, environment, save
from tests.support.serving import ROOT, serve
from tests.support.status import findings_of, snapshot_of


@pytest.fixture
def start(tmp_path):
    save(tmp_path, "m:v1")
    save(tmp_path, "m:v2")
    return lambda: serve("one_service.py", ROOT / "tests/rollouts", env=environment(tmp_path))


@pytest.fixture
def run(tmp_path):
    return lambda *words: CliRunner().invoke(main, words, env={"CORKSERVE_HOME": str(tmp_path)})


def version(server):
    return server.post("/ask", {}).text


@pytest.mark.full
@follows("restart_changes_version")
def test_deleting_the_versions_that_it_names_keeps_the_served_one(start, run, advice, tmp_path):
    with start() as server:
        operator = Operator(server)
        for tag in ("m:v3", "m:v4"):
            save(tmp_path, tag, fault="load")
            operator.run("start", tag, exit_code=1)
        command = re.search("`corkserve (models delete .*)`", operator.run("status"))[1]
        advice.read(server, command, "api_server")
        assert run("doctor", server.url, "--strict").exit_code == 1
        assert run(*command.split(), "--yes").exit_code == 0
        assert not advice.is_given(server, "api_server")

        save(tmp_path, "m:v5")  # Nothing says that this one is unwanted.
        assert findings_of(server, "api_server")[advice.id]["severity"] == "note"
        assert run("models", "delete", "m:v5", "m:v2", "--yes").exit_code == 0
        advice.read(server, "Import it again", "api_server")
        save(tmp_path, "m:v2")
        assert not advice.is_given(server, "api_server")
    with start() as server:
        assert version(server) == "v2"


@follows("reload_failed")
def test_a_reload_succeeds_once_its_cause_is_fixed(start, run, advice, tmp_path):
    with start() as server:
        run("models", "delete", "m:v2", "--yes")
        server.send_signal(signal.SIGHUP)
        server.wait_for_log("The old Scorer:1 keeps serving")
        advice.read(server, "Fix its cause, and send SIGHUP again", "Scorer")
        assert "raised NotFound" in findings_of(server, "Scorer")[advice.id]["evidence"]
        assert run("doctor", server.url, "--strict").exit_code == 1
        assert "There is no model m:v2" in server.log
        assert "There is no model" not in server.get("/status.json").text
        save(tmp_path, "m:v2")
        server.send_signal(signal.SIGHUP)
        server.wait_for_log("All workers have been replaced")
        assert snapshot_of(server)["health"] == "healthy"


@pytest.mark.full
@follows("worker_cannot_start")
def test_a_worker_starts_once_its_cause_is_fixed(start, run, advice, tmp_path):
    with start() as server:
        run("models", "delete", "m:v2", "--yes")
        server.children()["Scorer:1"].kill()
        server.wait_for_log("Trying again")
        advice.read(server, "SIGHUP makes it try at once", "Scorer")
        findings = server.get("/status.json").json()["findings"]
        (finding,) = (each for each in findings if each["severity"] == "warning")
        assert "raised NotFound" in finding["evidence"] and "There is no model m:v2" in server.log
        save(tmp_path, "m:v2")
        server.send_signal(signal.SIGHUP)
        server.wait_for_log("All workers have been replaced")
        assert not advice.is_given(server, "Scorer") and version(server) == "v2"
