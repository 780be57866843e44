import re
import subprocess
import sys

import psutil
import pytest

from examples.classifier.waves import KINDS, random_waves
from tests.support.examples import alone_and_batched, serve_merging
from tests.support.serving import ROOT


def test_batched_answers_are_the_unbatched_ones_and_right():
    signals, kinds = random_waves(40, seed=500)
    bodies = [{"signals": signals[at : at + 2].tolist()} for at in range(0, 40, 2)]
    # The file's latency target is lifted, since the test stops the worker to make a queue.
    options = "services.Classifier.batching.max_latency_ms=60000"
    with serve_merging("classifier", {"BENTOML_CONFIG": "configuration.yaml"}, options) as server:
        server.wait_for_log("max_batch_size=64")
        alone, batched = alone_and_batched(server, "/classify", bodies)
        assert server.post("/classify", {"signals": [[0.5] * 3]}).status_code == 400
    alone, batched = (
        [verdict for each in answers for verdict in each] for answers in (alone, batched)
    )
    assert [verdict["kind"] for verdict in alone] == [KINDS[kind] for kind in kinds]
    assert batched == [pytest.approx(verdict, abs=1e-4) for verdict in alone]


def test_the_demo_shows_what_was_learned_and_stops_its_server():
    command = [sys.executable, ROOT / "examples/demo.py", "--seconds", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as demo:
        assert "Serving" in demo.stdout.readline()
        started = psutil.Process(demo.pid).children(recursive=True)
        shown = demo.stdout.read()
    assert demo.returncode == 0
    assert all(re.search(rf"{kind} +{kind} +\d+%", shown) for kind in KINDS)
    assert re.search(r"33-64 .* \d", shown)
    assert sum(map(float, re.search(r"takes (\S+) ms \+ (\S+) ms x rows", shown).groups())) > 0
    assert started and not any(process.is_running() for process in started)
