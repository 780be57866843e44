"""The manual's code runs, its YAML loads, and its links lead somewhere."""

import inspect
import os
import re
import subprocess
import sys
import textwrap
import typing

import pytest

import corkserve
from corkserve.configuration.resolve import resolve
from tests.support.serving import ROOT, serve_source

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """Each block's code, with the number of lines above it."""
    text = page.read_text("utf-8")
    return [
        (text.count("\n", 0, found.start(2)), textwrap.dedent(found[2]))
        for found in FENCE.finditer(text)
        if found[1] == language
    ]


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


@pages_with("python")
def test_python_runs_and_services_are_served(page, tmp_path):
    source = ""
    for lines_above, code in blocks(page, "python"):  # A traceback gives the page's line numbers.
        source += "\n" * (lines_above - source.count("\n")) + code
    (tmp_path / "page.py").write_text(source, "utf-8")
    env = {"BENTOML_HOME": str(tmp_path / "home")}
    command = [sys.executable, "-c", "import page"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | env, check=True, timeout=120)
    for _, code in blocks(page, "python"):
        if code.startswith("# service.py\n"):
            with serve_source(code, tmp_path, env=env) as server:
                assert server.get("/readyz").status_code == 200


@pages_with("yaml")
def test_yaml_loads_as_a_configuration_file(page, tmp_path):
    for lines_above, text in blocks(page, "yaml"):
        (tmp_path / page.name).write_text("\n" * lines_above + text, "utf-8")
        assert resolve([], environ={"BENTOML_CONFIG": str(tmp_path / page.name)}).values


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "examples/README.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_to_files_and_headings_that_exist(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub("`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs typing.get_overloads")
def test_the_manual_lists_exactly_the_arguments_of_api():
    section = prose(ROOT / "docs/services.md").split("## `@api`")[1].split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)))
    assert set(listed) == set(inspect.signature(typing.get_overloads(corkserve.api)[-1]).parameters)
