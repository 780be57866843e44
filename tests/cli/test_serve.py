import contextlib
import re
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

import corkserve
from corkserve.cli import main
from corkserve.configuration.environment import DEVELOPMENT_VARIABLE
from tests.support.serving import Server, serve_source

SOURCE = """
import corkserve

@corkserve.service
class Greeter:
    @corkserve.api(batchable=True, max_batch_size={most})
    def greet(self, names: list[str]) -> list[str]:
        return ["{word} " + name for name in names]
"""


def source(word="hello", most=8):
    return SOURCE.format(word=word, most=most)


def test_version():
    arguments = [sys.executable, "-m", "corkserve", "--version"]
    assert subprocess.check_output(arguments, text=True) == f"corkserve {corkserve.__version__}\n"


def test_development_refuses_any_host_but_loopback(tmp_path):
    arguments = ["serve", "--development", "--host", "0.0.0.0", "--working-dir", str(tmp_path)]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert "loopback only" in result.output


def test_development_beats_the_configured_host(tmp_path):
    (tmp_path / "service.py").write_text(source())
    env = {"BENTOML_CONFIG_OPTIONS": "api_server.http.host=127.0.0.2"}
    with contextlib.closing(Server(".", tmp_path, "--development", env=env, host=None)) as server:
        server.wait_until_serving()
        assert server.url.startswith("http://127.0.0.1:")
        assert server.post("/greet", {"names": ["you"]}).json() == ["hello you"]


FAILING = """
import corkserve

@corkserve.service
class Inner:
    @corkserve.api
    def divide(self, by: int) -> float:
        return 1 / by

@corkserve.service
class Outer:
    inner = corkserve.depends(Inner)

    @corkserve.api(batchable=True)
    def invert(self, rows: list[int]) -> list[float]:
        return [self.inner.divide(row) for row in rows]
"""


def test_development_shows_the_traceback_through_every_service(tmp_path):
    with serve_source(FAILING, tmp_path, "--development") as server:
        reply = server.post("/invert", {"rows": [0]})
    assert reply.status_code == 500
    shown = reply.json()["error"]
    assert shown.index("return 1 / by") < shown.index("self.inner.divide(row)")
    assert "ZeroDivisionError" in shown


def test_production_shows_no_traceback_though_a_development_server_started_it(tmp_path):
    with serve_source(FAILING, tmp_path, env={DEVELOPMENT_VARIABLE: "1"}) as server:
        reply = server.post("/invert", {"rows": [0]})
    assert (reply.status_code, "ZeroDivision" in reply.text) == (500, False)


def test_reload_follows_edits_but_not_of_tests_and_outlives_a_broken_one(tmp_path):
    tmp_path = tmp_path / "tests"  # Only the folders within the project count.
    (tmp_path / "tests").mkdir(parents=True)
    with serve_source(source(), tmp_path, "--reload") as server:
        for name in ("a_test.py", "conftest.py", "test_service.py", "tests/data.yaml"):
            (tmp_path / name).write_text("")
        (tmp_path / "service.py").write_text("def broken(:")
        server.wait_for_log(r"(?s)SyntaxError.*Waiting for a change")
        (tmp_path / "service.py").write_text(source("howdy"))
        server.wait_until_serving(2)
        assert server.post("/greet", {"names": ["you"]}).json() == ["howdy you"]
        assert server.stop() == 0
    assert set(re.findall(r"([^/]+)' changed", server.log)) == {"service.py"}


@pytest.mark.full
def test_reload_follows_a_target_that_is_named_like_a_test(tmp_path):
    (tmp_path / "ab_test.py").write_text(source())
    with serve_source("", tmp_path, "--reload", target="ab_test:Greeter") as server:
        (tmp_path / "ab_test.py").write_text(source("howdy"))
        server.wait_for_log("ab_test.py' changed")


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        (source(most=0), [], "max_batch_size"),
        (source(), ["--api-workers", "0"], "--api-workers"),
        (source(), ["--port", "{taken}"], "is in use"),
        ("", ["--reload", "--working-dir", "{empty}"], "no file"),
    ],
)
def test_a_wrong_start_is_one_sentence_and_a_failure(tmp_path, text, flags, said):
    (tmp_path / "empty").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        values = {"taken": taken.getsockname()[1], "empty": tmp_path / "empty"}
        flags = [flag.format(**values) for flag in flags]
        with serve_source(text, tmp_path, *flags, wait=False) as server:
            assert server.wait_for_exit() == 1
    assert said in server.log
    assert "Traceback" not in server.log


def test_reload_ignores_what_the_start_writes_but_not_an_edit_of_it(tmp_path):
    writes = """
    def __init__(self):
        with open("state.yaml", "a") as file:
            file.write("started: true\\n")
"""
    with serve_source(source() + writes, tmp_path, "--reload") as server:
        server.wait_for_log("state.yaml' was written during the start")
        assert server.post("/greet", {"names": ["you"]}).json() == ["hello you"]
        assert "Restarting" not in server.log
        (tmp_path / "state.yaml").write_text("")
        server.wait_for_log("state.yaml' changed. Restarting")
