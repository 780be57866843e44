"""What mypy and pyright make of users' code."""

import json
import re
import subprocess
import sys

import pytest

from corkserve.configuration import schema
from corkserve.framework.services.keywords import Keywords
from tests.support.manual import DOCS, blocks
from tests.support.serving import ROOT

USER_CODE = ROOT / "tests/types/user_code.py"


def mypy(path):
    """With no option of its own, it can use the cache that `make lint` has left."""
    report = subprocess.run(
        [sys.executable, "-m", "mypy", path], cwd=ROOT, capture_output=True, text=True
    ).stdout
    assert re.search(r"(checked|no issues found in) 1 source file", report), report
    found = re.findall(rf"{path.name}:(\d+): error: (.*)", report)
    return {int(line): text for line, text in found if "[import-untyped]" not in text}


def pyright(path):
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    report = json.loads(subprocess.run([*command, path], cwd=ROOT, capture_output=True).stdout)
    assert report["summary"]["filesAnalyzed"] == 1
    errors = (each for each in report["generalDiagnostics"] if each["severity"] == "error")
    return {each["range"]["start"]["line"] + 1: each["message"] for each in errors}


@pytest.mark.parametrize("check", [mypy, pytest.param(pyright, marks=pytest.mark.full)])
def test_a_checker_finds_each_fault_and_no_other(check):
    lines = enumerate(USER_CODE.read_text("utf-8").splitlines(), 1)
    found = check(USER_CODE)
    assert sorted(found) == [number for number, line in lines if line.endswith("# wrong")], found


@pytest.mark.full
@pytest.mark.parametrize("check", [mypy, pyright])
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/*/service.py")), ids=lambda path: path.parent.name
)
def test_a_checker_accepts_an_example(check, path):
    assert check(path) == {}


@pytest.mark.full
@pytest.mark.parametrize("check", [mypy, pyright])
def test_a_checker_accepts_the_manuals_page(check, tmp_path):
    source = "\n".join(code for _, code in blocks(DOCS / "types.md", "python"))
    (tmp_path / "page.py").write_text(source, "utf-8")
    assert check(tmp_path / "page.py") == {}


def test_checkers_know_every_setting_as_a_keyword():
    section = schema.SECTIONS["services"]
    keys = [*section.keys, *section.inert, *schema.OLD_SPELLINGS]
    settings = {key.partition(".")[0] for key in keys}
    named = {"workers", "threads", "resources", "traffic"}  # In the signature itself.
    assert settings - named == set(Keywords.__annotations__) - {"image", "labels", "cmd", "methods"}
