import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from corkserve import models, picklable_model
from corkserve.cli import main


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("CORKSERVE_HOME", str(tmp_path))
    monkeypatch.delenv("BENTOML_HOME", raising=False)
    for tag in ("a:1", "b:1", "a:2"):
        picklable_model.save_model(tag, bytes(2048), metadata={"note": "hi"})


def run(*args, input=None):
    return CliRunner().invoke(main, args, input=input)


def tags():
    return [str(model.tag) for model in models.list()]


def test_list_shows_the_newest_first():
    header, *rows = run("models", "list").output.splitlines()
    assert header.split() == ["TAG", "MODULE", "SIZE", "CREATED", "STORE"]
    assert [row.split()[0] for row in rows] == ["a:2", "b:1", "a:1"]
    assert "KiB" in rows[0]
    listed = json.loads(run("models", "list", "a", "-o", "json").output)
    assert [each["tag"] for each in listed] == ["a:2", "a:1"]


def test_get_shows_the_manifest_or_the_folder():
    manifest = yaml.safe_load(run("models", "get", "a:latest").output)
    assert (manifest["version"], manifest["metadata"]) == ("2", {"note": "hi"})
    assert json.loads(run("models", "get", "a", "-o", "json").output) == manifest
    assert Path(run("models", "get", "a", "-o", "path").output.strip(), "model.yaml").is_file()


def test_delete_asks_first_and_a_wrong_tag_deletes_nothing():
    assert "Delete a:1, a:2?" in run("models", "delete", "a", input="n\n").output
    result = run("models", "delete", "-y", "a", "c")
    assert result.exit_code == 1 and "There is no model c" in result.output
    assert run("models", "delete", "-y", "").exit_code == 1  # As from a variable that is not set.
    assert tags() == ["a:1", "a:2", "b:1"]
    assert run("models", "delete", "a:latest,b", "b", input="y\n").exit_code == 0
    assert tags() == ["a:1"]
    run("models", "delete", "--yes", "a")
    assert "There are no models" in run("models", "list").output


def test_a_model_is_exported_to_this_folder_and_imported_in_another_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("models", "export", "a").output == f"Exported a:2 to {tmp_path}/a-2.bentomodel\n"
    monkeypatch.setenv("CORKSERVE_HOME", str(tmp_path / "other"))
    assert run("models", "import", "a-2.bentomodel").output == "Imported a:2\n"
    assert picklable_model.load_model("a") == bytes(2048)
    result = run("models", "import", "a-3.bentomodel")
    assert result.exit_code == 1 and result.output.startswith("Error: There is no file")


def test_a_bad_tag_is_an_error_without_a_traceback():
    result = run("models", "get", "../a")
    assert result.exit_code == 1 and result.output.startswith("Error: '../a' cannot be")


@pytest.mark.parametrize(
    "command",
    ["deploy --help", "push a", "models pull a"],
)
def test_cloud_commands_say_that_they_are_absent(command):
    result = run(*command.split())
    assert result.exit_code == 1 and "is not part of corkserve" in result.output
    assert "deploy" not in run("--help").output
