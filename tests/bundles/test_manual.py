"""docs/bundles.md lists the build settings that the code has, and its example loads."""

import msgspec

from corkserve.bundles.settings import BuildSettings, read_project
from tests.support.manual import DOCS, blocks, names, section, tables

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
