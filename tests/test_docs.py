"""The manual's code runs, its YAML loads, and its links lead somewhere."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import typing

import pytest

import corkserve
from corkserve.configuration.resolve import resolve
from tests.support.manual import (
    ALL_PAGES,
    DOCS,
    PAGES,
    blocks,
    names,
    prose,
    section,
    shell_lines,
    tables,
)
from tests.support.serving import ROOT, serve_source


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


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
                send_curl_lines(page, server)


def send_curl_lines(page, server):
    """Those that need no file or variable of the reader's."""
    for line in shell_lines(page) if shutil.which("curl") else ():
        if line.startswith("curl ") and ":3000/" in line and not re.search("[@$]", line):
            line = re.sub(r"\S+:3000(?=/)", server.url, line)
            command = [*shlex.split(line, comments=True), "--fail", "--silent", "--noproxy", "*"]
            assert subprocess.check_output(command, timeout=60), line


@pages_with("yaml")
def test_yaml_loads_as_a_configuration_file(page, tmp_path):
    for lines_above, text in blocks(page, "yaml"):
        (tmp_path / page.name).write_text("\n" * lines_above + text, "utf-8")
        assert resolve([], environ={"BENTOML_CONFIG": str(tmp_path / page.name)}).values


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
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


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", prose(ROOT / "README.md"))
    assert set(listed) == {page.name for page in DOCS.glob("*.md")}


def test_the_architecture_names_only_files_that_exist_and_every_package():
    named = [name for name in names(prose(DOCS / "architecture.md")) if name.endswith((".py", "/"))]
    package = ROOT / "corkserve"
    assert [name for name in named if not (package / name).exists()] == []
    packages = {f"{path.parent.name}/" for path in package.glob("*/__init__.py")}
    assert packages <= set(named)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs typing.get_overloads")
def test_the_manual_lists_exactly_the_arguments_of_api():
    [(_, *rows)] = tables(section(DOCS / "services.md", "`@api`"))
    listed = [name for row in rows for name in names(row[0])]
    assert set(listed) == set(inspect.signature(typing.get_overloads(corkserve.api)[-1]).parameters)
