"""`corkserve.load()`."""

import shutil
import sys
from pathlib import Path

import pytest

import corkserve
from corkserve.configuration import arguments, build_file
from corkserve.exceptions import ImportServiceError, StateException
from tests.bundles.projects import FORMAT_1, write

SOURCE = """
    import corkserve

    @corkserve.service
    class Inner:
        @corkserve.api
        def word(self) -> str:
            return {word!r}

    @corkserve.service
    class Outer:
        inner = corkserve.depends(Inner)

        @corkserve.api
        def say(self) -> str:
            return self.inner.word()
"""


@pytest.fixture(autouse=True)
def process(home, tmp_path, monkeypatch):
    """Undoes what loading leaves in a process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(build_file, "_project_folders", [tmp_path])
    monkeypatch.setattr(build_file, "_is_folder_target", False)
    monkeypatch.setattr(arguments, "_unread", None)
    monkeypatch.delitem(sys.modules, "service", raising=False)
    write(tmp_path, {f"{word}/service.py": SOURCE.format(word=word) for word in ("one", "two")})
    yield
    sys.modules.pop("service", None)


def test_a_target_gives_its_service(tmp_path):
    outer = corkserve.load(tmp_path / "one")
    assert outer().say() == "one" and Path.cwd() == tmp_path
    assert corkserve.load("service:Outer", "one", standalone_load=True) is outer
    assert Path.cwd() == tmp_path / "one"


def test_another_projects_module_is_never_taken_for_the_target():
    corkserve.load("one")
    with pytest.raises(ImportServiceError, match="reload=True"):
        corkserve.load("two")
    assert corkserve.load("two", reload=True)().say() == "two"


def test_a_bundle_comes_with_its_models_and_arguments_and_excludes_another(home, tmp_path):
    shutil.copytree(FORMAT_1, home)
    bundle = corkserve.bentos.get("greeter:first")
    greeter = corkserve.load("greeter:latest")
    assert greeter().greet() == "Hello, world!" and corkserve.load(bundle) is greeter
    with pytest.raises(StateException, match="models and arguments of greeter:first"):
        corkserve.load(shutil.copytree(bundle.path, tmp_path / "other"))


def test_a_model_is_not_a_service():
    with pytest.raises(ImportServiceError, match=r"Use serve\(\)"):
        corkserve.load("hf:owner/name")
