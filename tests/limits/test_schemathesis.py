"""Requests generated from the server's own OpenAPI document, both fitting and not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_SEARCHED = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
SCHEMATHESIS = shutil.which("schemathesis", path=_SEARCHED)


@pytest.mark.full
@pytest.mark.skipif(SCHEMATHESIS is None, reason="schemathesis is not installed")
def test_no_request_gets_a_5xx_or_an_undocumented_answer(limited, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    with limited() as server:
        command = [SCHEMATHESIS, "run", f"{server.url}/docs.json", "--checks", checks]
        # These wait, never end, or fail on purpose.
        command += ["--exclude-path-regex", "^/(held|endless|silent|large|same_files|odd_status)$"]
        command += ["--max-examples", "25", "--seed", "1", "--phases", "coverage,fuzzing"]
        command += ["-H", "X-Deadline-Ms: 60000"]  # With 0, a 503 is the right answer.
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert run.returncode == 0, run.stdout + run.stderr
