"""Starting, pausing and ending the servers under test. All listen on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import psutil

from benchmarks import collector, peers, wire
from corkserve.tuning import load

APPS = Path(__file__).with_name("apps")
NAMES = {
    "corkserve": "corkserve",
    "bentoml": "BentoML",
    "mosec": "Mosec",
    "triton": "Triton",
    "litserve": "LitServe",
    "mlserver": "MLServer",
    "infinity": "infinity",
    "llama": "llama.cpp",
    "transformers": "transformers serve",
}
IMAGE_SHAPE = (3, 224, 224)
Settings = dict[str, Any]
Ports = tuple[int, ...]  # The first is for requests. Some servers listen on up to two more.

# These use the CPU while idle, so they are paused while another server is measured.
_POLLERS = {"bentoml", "infinity", "litserve", "llama", "mlserver", "transformers", "triton"}
_LOOPBACK = ("127.0.0.1", "::ffff:127.0.0.1")  # gRPC binds the second for the first.
_START_TIMEOUT_S = 300  # The first start may download a model.


@dataclass(frozen=True)
class Setup:
    """What to start: a server, a model of `apps/models.py`, and the server's settings."""

    server: str
    model: str
    settings: Settings = field(default_factory=dict, hash=False)
    apps: ClassVar[Path] = APPS

    @property
    def protocol(self) -> str:
        """The server whose requests it takes. With `repository`, corkserve takes Triton's."""
        return "triton" if self.settings.get("repository") else self.server

    @property
    def python(self) -> Path:
        if "sample_rate" in self.settings:
            return peers.python_of("corkserve-otlp")
        has_extras = self.server != self.protocol
        return peers.python_of("corkserve-triton" if has_extras else self.server)

    def with_headers(self, payload: load.Payload) -> load.Payload:
        """`payload`, with the `headers` that this setup's callers send."""
        headers = {**payload.headers, **self.settings.get("headers", {})}
        return load.Payload(payload.path, payload.body, headers)

    @property
    def target(self) -> str:
        """The service that corkserve or BentoML is to serve."""
        return "decorated_app:" + ("Pipeline" if self.model == "pipeline" else "Model")

    @property
    def app_settings(self) -> Settings:
        return {"server": self.server, "model": self.model, **self.settings}

    def prepare(self) -> None:
        """Make the files that the model is loaded from, if it has any."""

    def probe(self) -> Any:
        """An input that the model answers."""
        is_tensor = self.model in ("tensor", "resnet")
        return np.zeros(IMAGE_SHAPE, np.float32) if is_tensor else "hello"

    def encode(self, row: Any) -> load.Payload:
        return wire.encode(self.protocol, row)

    def decode(self, body: bytes) -> Any:
        return wire.decode(self.protocol, self.model, body)

    def environment(self, ports: Ports) -> dict[str, str]:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("BENTOML_", "CORKSERVE_", "MOSEC_", "OTEL_", "PYTHONPATH"))
        }
        own = {
            "BENCHMARK_SETTINGS": json.dumps(self.app_settings | {"ports": ports}),
            "BENTOML_DO_NOT_TRACK": "True",
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "OMP_NUM_THREADS": "1",
            "TOKENIZERS_PARALLELISM": "false",
        }
        if checkout := self.settings.get("checkout"):
            own["PYTHONPATH"] = checkout
        if self.settings.get("batching") is False:
            own["BENTOML_CONFIG_OPTIONS"] = "runners.batching.enabled=false"
        if self.settings.get("metrics") is False:
            own["BENTOML_CONFIG_OPTIONS"] = "services.metrics.enabled=false"
        if rate := self.settings.get("sample_rate"):
            own["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = collector.running().url
            own["BENTOML_CONFIG_OPTIONS"] = f"tracing.sample_rate={rate}"
        return inherited | own

    def arguments(self, port: int) -> list[str]:
        if self.protocol == "triton":
            return [str(APPS / "repository_app.py")]
        if "link" in self.settings:
            return [str(APPS / "split_app.py")]
        if self.server in ("corkserve", "bentoml"):
            address = ["--host", "127.0.0.1", "--port", str(port)]
            folder = ["--working-dir", str(self.apps)]
            return ["-m", self.server, "serve", self.target, *address, *folder]
        arguments = [str(self.apps / f"{self.server}_app.py")]
        if self.server == "mosec":
            arguments += ["--address=127.0.0.1", f"--port={port}", "--log-level=error"]
            arguments.append(f"--timeout={self.settings.get('timeout_ms', 60_000)}")
            flags = {"wait_ms": "--wait", "queue": "--capacity"}
            arguments += [f"{flags[key]}={v}" for key, v in self.settings.items() if key in flags]
        return arguments


class Server:
    """A server's process tree. `start` returns once it has answered a request."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def start(self) -> float:
        """Returns the seconds from launch to the first answer."""
        python = self.setup.python
        ports = self.ports = _free_ports()
        self.port = ports[0]
        self.address = load.Address("127.0.0.1", self.port)
        self._folder = Path(tempfile.mkdtemp(prefix="benchmark-"))
        # Whatever the server leaves behind is then in one folder.
        homes = dict.fromkeys(["TMPDIR", "BENTOML_HOME"], str(self._folder))
        with open(self._folder / "log", "wb") as log:
            launched = time.perf_counter()
            self._root = psutil.Popen(
                [python, *self.setup.arguments(self.port)],
                env=self.setup.environment(ports) | homes,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self.wait_for_answer(_START_TIMEOUT_S)
            start_s = time.perf_counter() - launched
            self._check_loopback()
        except BaseException:
            self.stop()
            raise
        return start_s

    def wait_for_answer(self, timeout_s: float) -> None:
        probe = self.probe()
        give_up = time.monotonic() + timeout_s
        while self._root.poll() is None and time.monotonic() < give_up:
            (call,) = load.closed_loop(self.address, [probe], callers=1, patience_s=timeout_s)
            if call.status == 200:
                return
            time.sleep(0.01)
        log = (self._folder / "log").read_text(errors="replace")
        raise RuntimeError(f"{self.setup} does not answer. Its log ends:\n{log[-4000:]}")

    def probe(self) -> bytes:
        return self.request(self.setup.probe())

    def request(self, row: Any) -> bytes:
        return self.setup.with_headers(self.setup.encode(row)).to_bytes(self.address)

    def answer(self, call: load.SentRequest) -> Any:
        """What a call was told, or None if it was refused, failed or got no reply."""
        return self.setup.decode(call.body) if call.status == 200 else None

    def memory_mb(self) -> float:
        """The proportional set size of all its processes."""
        return float(sum(process.memory_full_info().pss for process in self.processes()) / 1e6)

    def front_cpu_s(self) -> float:
        """The CPU time so far of the processes that listen on its port."""
        return sum(
            sum(process.cpu_times()[:2])
            for process in self.processes()
            if any(each.laddr.port == self.port for each in process.net_connections("tcp"))
        )

    def send_signal(self, number: int) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def stop(self) -> None:
        """End it at once: graceful exits take some servers longer than a measurement."""
        self.send_signal(signal.SIGSTOP)  # So that a supervisor replaces nothing.
        shared_memory = {
            Path(mapping.path)
            for process in self.processes()
            for mapping in _mappings(process)
            if mapping.path.startswith("/dev/shm/")
        }
        self.send_signal(signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._root.pid, signal.SIGKILL)  # Orphans of a root that died by itself.
        self._root.wait()
        for path in shared_memory:
            path.unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def processes(self) -> list[psutil.Process]:
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def _check_loopback(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                for connection in process.net_connections("tcp"):
                    if connection.status == "LISTEN" and connection.laddr.ip not in _LOOPBACK:
                        raise RuntimeError(f"{self.setup} listens on {connection.laddr}")


class Fleet:
    """Keeps servers alive between measurements, since a start takes longer than a run."""

    def __init__(self) -> None:
        self._servers: dict[Setup, Server] = {}

    def keep_only(self, setups: Iterable[Setup]) -> None:
        for setup in self._servers.keys() - set(setups):
            self._servers.pop(setup).stop()

    def start(self, setups: Iterable[Setup]) -> None:
        new = set(setups) - self._servers.keys()
        for setup in new:
            setup.prepare()
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(self._start, new))

    @contextlib.contextmanager
    def awake(self, setup: Setup) -> Iterator[Server]:
        """Lend a server, and afterwards wait until it has worked off any backlog."""
        self.start([setup])
        server = self._servers[setup]
        server.send_signal(signal.SIGCONT)
        yield server
        server.wait_for_answer(60)
        _rest(server)

    def _start(self, setup: Setup) -> None:
        server = Server(setup)
        server.start()
        self._servers[setup] = server
        # BentoML spends about twenty batches on training its dispatcher.
        load.closed_loop(server.address, [server.probe()] * 48, callers=3)
        _rest(server)


def _rest(server: Server) -> None:
    if server.setup.server in _POLLERS:
        server.send_signal(signal.SIGSTOP)


def _mappings(process: psutil.Process) -> list[Any]:
    try:
        return list(process.memory_maps())
    except psutil.NoSuchProcess:
        return []


def _free_ports() -> Ports:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        return tuple(each.getsockname()[1] for each in held)
