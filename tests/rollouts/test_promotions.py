"""Promotions that come at a bad time, each on a server of its own."""

import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.manual import DOCS
from tests.support.rollouts import TOKEN, Operator, environment, save
from tests.support.serving import serve

pytestmark = pytest.mark.full


@pytest.fixture
def server(tmp_path, gate):
    """It gets its token as the manual says."""
    line = re.search(r"\$ (\w+)=(\S+) corkserve serve", (DOCS / "rollouts.md").read_text())
    token = {line[1]: line[2].replace("$CORKSERVE_ADMIN_TOKEN", TOKEN)}
    env = environment(tmp_path) | gate.env | {"BENTOML_CONFIG_OPTIONS": None} | token
    save(tmp_path, "m:first")
    with serve("one_service.py", Path(__file__).parent, env=env) as server:
        save(tmp_path, "m:second")
        yield server


def test_promoting_an_untried_canary_warns_and_gives_the_way_back(server):
    operator = Operator(server)
    operator.run("start", "m")
    output = operator.run("promote")
    assert "Warning: the canary had answered no request" in output
    for command in re.findall("`corkserve rollout (.*?)`", output):
        operator.run(*command.split())
    operator.wait_for_end()
    assert server.post("/ask", {}).text == "first"


def test_an_api_server_that_waits_for_the_old_workers_is_ready_after_a_promotion(server, tmp_path):
    operator = Operator(server)
    operator.run("start", "m")
    shutil.rmtree(next(tmp_path.glob("*/m/first")))
    server.children()["Scorer:1"].kill()
    server.wait_for_log("Trying again")
    for name, process in server.children().items():
        if name.startswith("api:"):
            process.kill()
            server.wait_for_log(f"{name} was killed")
    operator.run("promote")
    server.wait_for_log("api:1 is ready again")


def test_sighup_leaves_a_dropped_worker_to_finish(server, gate):
    operator = Operator(server)
    stream, held = server.post_later("/stream", {"count": 2, "is_held": True}), gate.next()
    operator.run("start", "m")
    operator.run("promote")
    server.send_signal(signal.SIGHUP)
    server.wait_for_log("All workers have been replaced")
    held.release()
    assert stream.result().text.split() == ["first"] * 2
    assert server.log.count("Loaded m:first") == 1
