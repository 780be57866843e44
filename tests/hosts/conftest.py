import contextlib
import shutil
from pathlib import Path

import pytest

from tests.support import hosts
from tests.support.gate import Gate
from tests.support.serving import serve, wait_until

TOKEN = "a-token-for-these-tests"


class Servers:
    """Starts the parts of service.py, on loopback or on a `Host`, and stops them all in the end."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self._started = folder, stack, []
        self.gate = stack.enter_context(Gate())
        shutil.copy(Path(__file__).with_name("service.py"), folder)

    def runner(self, name, *flags, runner="Model", env=None, **options):
        env = {"SERVER_NAME": name, **(env or {})}
        server = self.start(
            "start-runner-server", "--runner-name", runner, *flags, env=env, **options
        )
        if server.url:
            server.address = server.url.replace("https", "tls").replace("http", "tcp")
        return server

    def api(self, *addresses, target="service:Model", runner="Model", ready=True, **options):
        flags = [f"--depends={runner}={address}" for address in addresses]
        server = self.start("start-http-server", *flags, target=target, **options)
        if ready:
            wait_until(lambda: server.get("/readyz").status_code == 200, "the API server is ready")
        return server

    def start(self, verb, *flags, target="service.py", env=None, config="", on=None, **options):
        config += " api_server.logging.access.enabled=false"
        own = {"CORKSERVE_RUNNER_TOKEN": TOKEN, "CORKSERVE_CONFIG_OPTIONS": config}
        if on is not None:
            own |= on.env
            options |= {"command": on.corkserve, "host": on.ip}
        env = {**self.gate.env, **own, **(env or {})}
        starting = serve(target, self.folder, *flags, verb=verb, env=env, **options)
        self._started.append(self._stack.enter_context(starting))
        return self._started[-1]

    def finish(self):
        self.gate.release_all()
        for server in self._started:
            print(server.log)  # pytest shows it if the test has failed.


@pytest.fixture
def network():
    with hosts.network() as made:
        yield made


@pytest.fixture
def servers(tmp_path):
    with contextlib.ExitStack() as stack:
        made = Servers(tmp_path, stack)
        yield made
        made.finish()
