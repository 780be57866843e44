"""The manual's code runs, its YAML loads, and its links lead somewhere."""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from corkserve.configuration.resolve import resolve
from corkserve.framework.services.keywords import ApiKeywords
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
from tests.support.serving import ROOT, serve, serve_source


def pages_with(language):
    """The tutorial is left out, since it has a test of its own."""
    pages = [page for page in PAGES if blocks(page, language) and page.name != "tutorial.md"]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pages_with("python")
def test_python_runs_and_services_are_served(page, tmp_path):
    source = ""
    for lines_above, code in blocks(page, "python"):  # A traceback gives the page's line numbers.
        source += "\n" * (lines_above - source.count("\n")) + code
    (tmp_path / "page.py").write_text(source, "utf-8")
    env = {"BENTOML_HOME": str(tmp_path / "home")}
    alias = "import corkserve; corkserve.alias_bentoml(); " * ("\nimport bentoml" in source)
    command = [sys.executable, "-c", f"{alias}import page"]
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


def test_the_readme_and_the_index_list_every_page():
    pages = {page.name for page in DOCS.glob("*.md")}
    assert set(re.findall(r"\]\(docs/([\w-]+\.md)\)", prose(ROOT / "README.md"))) == pages
    assert {"index.md", *re.findall(r"\]\(([\w-]+\.md)\)", prose(DOCS / "index.md"))} == pages


@pytest.mark.parametrize("module", re.findall(r"^## `(.+)`$", prose(DOCS / "api.md"), re.M))
def test_the_api_reference_lists_exactly_what_a_module_exports(module):
    rows = [row for _, *rows in tables(section(DOCS / "api.md", f"`{module}`")) for row in rows]
    listed = [name.removeprefix(f"{module}.") for row in rows for name in names(row[0])]
    assert sorted(listed) == sorted(importlib.import_module(module).__all__)


def test_the_tutorial_can_be_followed(tmp_path):
    """Its files and commands as written, but on a free port and with less load.

    tests/bundles/test_manual.py follows its last step.
    """
    page = DOCS / "tutorial.md"
    for _, code in blocks(page, "python", "yaml"):
        (tmp_path / code.split()[1]).write_text(code, "utf-8")  # It begins with "# NAME".
    lines = [line for _, code in blocks(page, "sh") for line in code.splitlines()]
    # One server does for both of the page's, as the model takes seconds to load.
    _, second_start = (line for line in lines if "corkserve serve" in line)
    setting, _, _, target, *flags = second_start.split()
    lighter = ["--concurrency", "2", "--rate", "30", "--duration", "0.3", "--warmup", "0"]
    with serve(target, tmp_path, *flags, env=dict([setting.split("=")])) as server:
        server.wait_for_log(r"POST /embed: max_batch_size=32 max_latency_ms=1000 ")
        send_curl_lines(page, server)
        assert len(server.post("/embed", {"texts": ["A cork floats."]}).json()[0]) == 384
        assert "Embedder" in server.get("/status.json").text
        for line in dict.fromkeys(lines):
            words = re.sub(r"\S*localhost:3000", server.url, line).split()
            if words[0] == "python":
                subprocess.run([sys.executable, *words[1:]], cwd=tmp_path, check=True)
            elif words[0] == "corkserve" and words[1] not in ("serve", "build", "containerize"):
                words += lighter if words[1] == "bench" else []
                subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, check=True)


def test_the_architecture_names_only_files_that_exist_and_every_package():
    named = [name for name in names(prose(DOCS / "architecture.md")) if name.endswith((".py", "/"))]
    package = ROOT / "corkserve"
    assert [name for name in named if not (package / name).exists()] == []
    packages = {f"{path.parent.name}/" for path in package.glob("*/__init__.py")}
    assert packages <= set(named)


def test_the_manual_lists_exactly_the_arguments_of_api():
    [(_, *rows)] = tables(section(DOCS / "services.md", "`@api`"))
    listed = [name for row in rows for name in names(row[0])]
    assert set(listed) == set(ApiKeywords.__annotations__)
