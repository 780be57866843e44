"""The store, on a bundle of format 1 as it was first written."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml

from corkserve import bentos, models
from corkserve.bundles.layout import MANIFEST
from corkserve.bundles.serving import find_bundle
from corkserve.framework.startup.serve_options import Target
from tests.bundles.projects import FORMAT_1, error_of, invoke, write
from tests.support.serving import serve


@pytest.fixture(autouse=True)
def folder(home):
    shutil.copytree(FORMAT_1, home)
    return home / "corkserve-bundles/greeter/first"


def tags():
    return [str(bundle.tag) for bundle in bentos.list()]


def test_format_1_is_served(home, tmp_path):
    with serve("greeter:first", tmp_path, env={"CORKSERVE_HOME": str(home)}) as server:
        assert server.post("/greet", {}).text == "Hello, world!"


def test_list_and_get(folder):
    header, row = invoke("list").output.splitlines()
    assert header.split() == ["TAG", "SIZE", "CREATED", "MODELS"]
    assert row.startswith("greeter:first ") and row.endswith(" greeting:1")
    assert json.loads(invoke("list", "greeter", "-o", "json").output)[0]["path"] == str(folder)
    assert invoke("get", "greeter:latest", "-o", "path").output == f"{folder}\n"
    assert yaml.safe_load(invoke("get", "greeter").output)["models"]["saved"] == ["greeting:1"]
    for words in ("get greeter:second", "config greeter:second", "config other:latest"):
        assert "There is no bundle" in error_of(*words.split())


def test_delete_asks_first_and_a_mistyped_tag_deletes_nothing():
    assert invoke("delete", "greeter", input="n\n").exit_code == 1
    assert "no bundle other" in error_of("delete", "-y", "greeter", "other")
    assert tags() == ["greeter:first"]
    assert invoke("delete", "-y", "greeter:latest").output == "Deleted greeter:first\n"
    assert "There are no bundles" in invoke("list").output


@pytest.mark.parametrize("name", ["", "a.zip", "a.bento"])
def test_what_is_exported_is_imported_without_what_serving_left(folder, tmp_path, name):
    before = bentos.get("greeter").info
    write(folder, {"src/monitoring/inputs.log": "a caller's data"})
    archive = invoke("export", "greeter", tmp_path / name).output.split()[-1]
    assert Path(archive).name == (name or "greeter-first.bundle")
    bentos.delete("greeter")
    for _ in range(2):
        assert invoke("import", archive).output == "Imported greeter:first\n"
    assert bentos.get("greeter").info == before and not (folder / "src/monitoring").exists()
    assert (folder / "models/greeting/1/text").read_text() == "Hello"


def test_a_bundle_that_was_changed_goes_nowhere(folder, tmp_path):
    write(folder, {"src/service.py": "changed"})
    assert "'src/service.py' in greeter:first" in error_of("export", "greeter", tmp_path)
    assert "has changed" in error_of("containerize", "greeter", "--write", tmp_path / "context")


def test_an_import_replaces_no_bundle(folder, tmp_path):
    archive = bentos.export_bento("greeter", tmp_path)
    text = (folder / MANIFEST).read_text()
    (folder / MANIFEST).write_text(text.replace("digest: ", "digest: other"))
    assert "greeter:first exists" in error_of("import", archive)


def archive_with(folder, path, name, data=b"", **attributes):
    with tarfile.open(path, "w") as tar:
        tar.add(folder, ".")
        member = tarfile.TarInfo(name)
        member.size = len(data)
        for key, value in attributes.items():
            setattr(member, key, value)
        tar.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize(
    ("name", "attributes", "cause"),
    [
        ("../../../../outside", {}, "is refused"),
        ("src/link", {"type": tarfile.SYMTYPE, "linkname": "../../../../.."}, "is refused"),
        ("src/service.py", {"data": b"changed"}, "has changed"),
        ("checksums.json", {"data": b'{"../../../../home": "folder"}'}, "has changed"),
        ("checksums.json", {"data": b"{}"}, "has changed"),
        (MANIFEST, {"data": b"format_version: 2"}, "upgrade corkserve"),
        (MANIFEST, {"data": b"[unfinished"}, "is damaged"),
    ],
)
def test_a_bad_archive_leaves_nothing(folder, home, tmp_path, name, attributes, cause):
    archive = archive_with(folder, tmp_path / "bad.tar", name, **attributes)
    bentos.delete("greeter")
    result = invoke("import", archive)
    assert result.exit_code == 1 and cause in result.output
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == [archive]


def test_a_missing_file_and_another_kind_of_archive(folder, tmp_path):
    assert "There is no file" in error_of("import", tmp_path / "gone.bundle")
    archive = archive_with(folder / "src", tmp_path / "theirs.bento", "bento.yaml")
    assert "run `corkserve build` on its source" in error_of("import", archive)


def test_a_damaged_bundle_is_skipped_in_a_list_and_can_be_deleted(folder, caplog):
    (folder / MANIFEST).write_text("")
    assert tags() == [] and "is damaged" in caplog.text
    assert invoke("delete", "-y", "greeter:first").exit_code == 0 and not folder.exists()


@pytest.mark.parametrize(
    ("files", "target", "is_bundle"),
    [
        ({}, "greeter", True),
        ({}, "greeter:latest", True),
        ({}, "home/corkserve-bundles/greeter/first", True),
        ({}, "other:first", False),
        ({"other.py": "from api import *"}, "other:latest", False),
        ({"greeter.py": "tag = 'model:latest'"}, "greeter:latest", True),
        ({"greeter/service.py": ""}, "greeter:first", True),
        ({"greeter/service.py": ""}, "greeter", False),
        ({"greeter.py": ""}, "greeter:Greeter", False),
        ({"greeter.py": ""}, "greeter:First", False),
        ({"greeter.py": "first = object()"}, "greeter:first", False),
        ({"greeter/__init__.py": "from .api import latest"}, "greeter:latest", False),
    ],
)
def test_a_modules_attribute_comes_before_a_tag(tmp_path, files, target, is_bundle):
    found = find_bundle(Target(target, write(tmp_path, files)))
    assert (found is not None) == is_bundle


def test_an_archive_that_is_given_to_the_wrong_command_gets_the_right_one(tmp_path):
    archive = bentos.export_bento("greeter", tmp_path)
    assert f"`corkserve import {archive}`" in error_of("serve", archive, "--port=0")
    with models.create("lone:v1"):
        pass
    archive = models.export_model("lone", tmp_path)
    assert f"`corkserve models import {archive}`" in error_of("import", archive)
