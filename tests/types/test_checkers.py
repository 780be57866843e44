"""What mypy and pyright make of users' code."""

import json
import shutil
import subprocess
import sys

import pytest

from corkserve.configuration import schema
from corkserve.framework.services.keywords import ServiceKeywords
from tests.support.manual import DOCS, blocks
from tests.support.serving import ROOT

USER_CODE = ROOT / "tests/types/user_code.py"
# The project's own strict settings also want every line, and every library, to have types.
DEMAND_ANNOTATIONS = {"import-untyped", "no-any-return", "no-untyped-call", "no-untyped-def"}


def mypy(*paths):
    """With no option of its own, it can use the cache that `make lint` has left."""
    command = [sys.executable, "-m", "mypy", "--output", "json", *paths]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode in (0, 1) and not done.stderr, done
    found = map(json.loads, filter(None, done.stdout.splitlines()))
    return {
        (ROOT / each["file"], each["line"]): each["message"]
        for each in found
        if each["severity"] == "error" and each["code"] not in DEMAND_ANNOTATIONS
    }


def pyright(*paths):
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    done = subprocess.run([*command, *paths], cwd=paths[0].parent, capture_output=True)
    report = json.loads(done.stdout)
    assert report["summary"]["filesAnalyzed"] == len(paths)
    return {
        (ROOT / each["file"], each["range"]["start"]["line"] + 1): each["message"]
        for each in report["generalDiagnostics"]
        if each["severity"] == "error"
    }


@pytest.mark.parametrize("check", [mypy, pytest.param(pyright, marks=pytest.mark.full)])
def test_a_checker_finds_each_fault_and_no_other(check):
    lines = enumerate(USER_CODE.read_text("utf-8").splitlines(), 1)
    wrong = [(USER_CODE, number) for number, line in lines if line.endswith("# wrong")]
    found = check(USER_CODE)
    assert sorted(found) == wrong, found


@pytest.mark.full
@pytest.mark.parametrize("check", [mypy, pyright])
def test_a_checker_accepts_the_examples_and_the_manuals_page(check, tmp_path):
    """In one folder, since each run takes seconds to read torch's types."""
    services = [tmp_path / "page_service.py"]
    code = (code for _, code in blocks(DOCS / "types.md", "python"))
    services[0].write_text("\n".join(code), "utf-8")
    for path in ROOT.glob("examples/*/*.py"):
        if path.name == "service.py":
            services.append(tmp_path / f"{path.parent.name}_service.py")
        shutil.copy(path, services[-1] if path.name == "service.py" else tmp_path)
    # By name, since mypy's cache repeats an error with the path of the run that found it.
    assert {at: text for at, text in check(*services).items() if "_service" in at[0].name} == {}


def test_checkers_know_every_setting_as_a_keyword():
    section = schema.SECTIONS["services"]
    keys = [*section.keys, *section.inert, *schema.OLD_SPELLINGS]
    settings = {key.partition(".")[0] for key in keys}
    named = {"workers", "threads", "resources", "traffic"}  # In the signature itself.
    assert settings - named == set(ServiceKeywords.__annotations__) - {"image", "labels", "cmd"}
