"""`corkserve.serve()`."""

import subprocess
import sys

import httpx
import psutil
import pytest

import corkserve
from corkserve.exceptions import CorkserveException, ImportServiceError
from tests.support.serving import PATIENCE_S, wait_until

SCRIPT = """
import pathlib, sys
import corkserve

@corkserve.service
class Echo:
    @corkserve.api
    def echo(self, text: str) -> str:
        return text

    @corkserve.on_shutdown
    def note(self):
        pathlib.Path("stopped").touch()

if __name__ == "__main__":
    print(corkserve.serve(Echo, host="127.0.0.1", port=0).url, flush=True)
    sys.stdin.read()
"""


def test_it_is_ready_on_return_and_stops_cleanly(tmp_path):
    (tmp_path / "service.py").write_text(SCRIPT)
    with corkserve.serve(working_dir=tmp_path, production=False, port=0, backlog=None) as server:
        assert httpx.get(f"{server.url}/readyz").status_code == 200 and server.running
    assert not server.running and (tmp_path / "stopped").exists()
    server.stop()


@pytest.mark.full
def test_a_script_serves_its_own_class_and_takes_the_server_with_it_when_killed(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, **pipes) as script:
        url = script.stdout.readline().strip()
        assert httpx.post(f"{url}/echo", json={"text": "a"}, timeout=PATIENCE_S).text == "a"
        [supervisor] = psutil.Process(script.pid).children()
        script.kill()
    wait_until(lambda: not supervisor.is_running() or supervisor.status() == "zombie")
    assert (tmp_path / "stopped").exists()


def test_a_failed_start_raises_with_its_cause_and_a_call_on_import_does_not_recur(tmp_path):
    (tmp_path / "service.py").write_text("import corkserve\ncorkserve.serve(port=0)")
    with pytest.raises(CorkserveException, match=r"(?s)service\.py.*Put the call under"):
        corkserve.serve(working_dir=tmp_path, production=False, port=0)


def test_a_missing_file_is_named_with_no_traceback(tmp_path):
    with pytest.raises(CorkserveException, match="There is no file") as raised:
        corkserve.serve("missing.py", working_dir=tmp_path, host="127.0.0.1", port=0)
    assert "Traceback" not in str(raised.value)


def test_an_unknown_keyword_is_named():
    with pytest.raises(CorkserveException, match=r"No such option.*--prot"):
        corkserve.serve(prot=1)


def test_a_service_that_workers_cannot_import_is_refused():
    with pytest.raises(ImportServiceError, match="top level of a file"):
        corkserve.serve(corkserve.service(type("Local", (), {})))
