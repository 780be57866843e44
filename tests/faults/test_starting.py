"""A start that cannot work says why once, with nothing of the framework's own frames."""

import os
import signal

import pytest

from tests.support.gate import Gate
from tests.support.serving import serve_source


@pytest.mark.parametrize(
    ("source", "target", "said"),
    [
        ("import nosuchlib", "service.py", ['service.py", line 1', "No module named 'nosuchlib'"]),
        ("def f(:", "service.py", ['service.py", line 1', "SyntaxError"]),
        ("", "elsewhere:Model", ["There is no module 'elsewhere'"]),
    ],
)
def test_a_target_that_cannot_be_loaded(tmp_path, source, target, said):
    with serve_source(source, tmp_path, target=target, wait=False) as server:
        assert server.wait_for_exit() == 1
    assert [server.log.count(text) for text in said] == [1] * len(said), server.log
    assert server.log.count('File "') <= 1, server.log


def test_a_dependency_that_dies_while_its_caller_loads_is_replaced(tmp_path):
    source = """
        import os

        import corkserve
        from tests.support.gate import hold

        @corkserve.service
        class Model:
            @corkserve.api
            def pid(self) -> int:
                return os.getpid()

        @corkserve.service
        class Front:
            model = corkserve.depends(Model)

            def __init__(self):
                self.model.pid()  # By its answer to the next one, it has reported that it is ready.
                hold(self.model.pid())

            @corkserve.api
            def pid(self) -> int:
                return self.model.pid()
    """
    how = {"target": "service:Front", "wait": False}
    with Gate() as gate, serve_source(source, tmp_path, env=gate.env, **how) as server:
        loading = gate.next()
        os.kill(loading.value, signal.SIGKILL)
        server.wait_for_log("Model:1 is ready again")
        loading.release()
        server.wait_until_serving()
        assert server.post("/pid", {}).json() == server.children()["Model:1"].pid
