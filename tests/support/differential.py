"""One service's source on real BentoML and on corkserve, with no edit."""

import contextlib
import os
import signal
import socket
import subprocess
import textwrap
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.peers import python_of
from tests.support.serving import PATIENCE_S, serve_source, wait_until


def bentoml_environment(folder):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("BENTOML_")}
    return {**inherited, "BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(folder / "home")}


@dataclass
class Pair:
    theirs: httpx.Client
    ours: httpx.Client

    def send(self, method, path, **options):
        return tuple(side.request(method, path, **options) for side in (self.theirs, self.ours))

    def agree(self, method, path, *, view=None, **options):
        """Asserts that statuses, media types and bodies are equal. `view` picks from a response."""
        seen = [
            (reply.status_code, _media_type(reply), (view or _body)(reply))
            for reply in self.send(method, path, **options)
        ]
        assert seen[0] == seen[1], f"BentoML: {seen[0]}\ncorkserve: {seen[1]}"
        return seen[1]

    def metric_names(self):
        """For each side, the name of every sample, with the names of its labels."""
        return tuple(
            {
                (sample.name, frozenset(sample.labels))
                for family in text_string_to_metric_families(reply.text)
                for sample in family.samples
            }
            for reply in self.send("GET", "/metrics")
        )


def _media_type(reply):
    return reply.headers.get("content-type", "").partition(";")[0]


def _body(reply):
    try:
        return reply.json()
    except ValueError:
        return reply.content


@contextlib.contextmanager
def serve_with_bentoml(source, folder, target):
    """Gives an httpx client for the server."""
    (folder / "service.py").write_text(textwrap.dedent(source))
    with socket.create_server(("127.0.0.1", 0)) as free:  # BentoML does not say what port 0 became.
        port = free.getsockname()[1]
    command = [python_of("bentoml"), "-m", "bentoml", "serve", target, "--host", "127.0.0.1"]
    log = folder / "log.txt"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--port", str(port)],
            cwd=folder,
            env=bentoml_environment(folder) | {"BENTOML_CONFIG_OPTIONS": "api_server.workers=1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return client.get("/readyz").status_code == 200

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S) as client:
            wait_until(is_ready, f"BentoML is ready (see {log})")
            yield client
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def both(source, folder, target):
    """`source` says `import bentoml`, and `target` is like "service:Name"."""
    for name in ("bentoml_side", "corkserve_side"):
        (folder / name).mkdir()
    with (
        serve_source(source, folder / "corkserve_side", target=target) as ours,
        serve_with_bentoml(source, folder / "bentoml_side", target) as theirs,
    ):
        yield Pair(theirs, ours.http)
