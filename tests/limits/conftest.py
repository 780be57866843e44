import contextlib
import resource
from pathlib import Path

import pytest

from tests.support.gate import Gate
from tests.support.serving import serve

_MEMORY_CAP_BYTES = 512 * 2**20  # Of address space, above what a process has at its start.


@pytest.fixture(scope="session")
def gate():
    with Gate() as gate:
        yield gate


@pytest.fixture(scope="session")
def limited(gate):
    """Starts limited_service.py with these `api_server` keys, and caps its API server's memory."""

    @contextlib.contextmanager
    def start(env=(), **keys):
        options = " ".join(f"api_server.{key}={value}" for key, value in keys.items())
        env = {**gate.env, **dict(env), "CORKSERVE_CONFIG_OPTIONS": options}
        env |= {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
        with serve("limited_service.py", Path(__file__).parent, env=env) as server:
            server.api = server.children()["api:1"]
            if hasattr(server.api, "rlimit"):
                cap = server.api.memory_info().vms + _MEMORY_CAP_BYTES
                server.api.rlimit(resource.RLIMIT_AS, (cap, cap))
            yield server
            unexpected = server.log.count("Traceback") - server.log.count("A request to /")
            assert unexpected <= 0 and "Exception in" not in server.log, server.log

    return start
