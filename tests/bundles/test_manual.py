"""docs/bundles.md lists the build settings that the code has, and its example loads."""

import msgspec
import pytest

from corkserve.bundles.settings import BuildSettings, read_project
from tests.bundles.projects import run, write
from tests.support.manual import DOCS, blocks, names, section, shell_lines, tables
from tests.support.serving import serve

PAGE = DOCS / "bundles.md"


def keys(kind, prefix=""):
    for field in msgspec.structs.fields(kind):
        if isinstance(field.type, type) and issubclass(field.type, msgspec.Struct):
            yield from keys(field.type, f"{field.name}.")
        else:
            yield prefix + field.name


def test_exactly_the_keys_that_have_an_effect_are_listed():
    [(_, *rows)] = tables(section(PAGE, "Build settings"))
    assert sorted(name for row in rows for name in names(row[0])) == sorted(keys(BuildSettings))


def test_every_key_of_the_example_has_an_effect(tmp_path):
    [(_, text)] = blocks(PAGE, "yml")
    (tmp_path / "bentofile.yaml").write_text(text, "utf-8")
    project = read_project(tmp_path, None, {})
    assert project.settings.name == "sentiment" and project.unused == []


@pytest.mark.full
def test_the_tutorials_image_has_its_target_and_its_model(tmp_path, home):
    """Up to the engine, which would install torch. What it would copy is served with no Hub."""
    tutorial, context = DOCS / "tutorial.md", tmp_path / "context"
    files = {code.split()[1]: code for _, code in blocks(tutorial, "python", "yaml", "yml")}
    unlocked = files["bentofile.yaml"].replace("python:\n", "python:\n  lock_packages: false\n")
    folder = write(tmp_path / "project", files | {"bentofile.yaml": unlocked})
    for line in shell_lines(tutorial):
        if line.startswith(("corkserve build", "corkserve containerize")):
            flags = ["--write", context] if "containerize" in line else []
            assert "Notice" not in run(*line.split()[1:], *flags, cwd=folder).stderr
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    with serve(".", context, env=offline) as server:
        server.wait_for_log("max_latency_ms=1000 ")
        assert len(server.post("/embed", {"texts": ["A cork floats."]}).json()[0]) == 384
