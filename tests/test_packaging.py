"""What users install serves from outside the checkout, in an environment without torch."""

import subprocess
import sys
import zipfile

import pytest

from tests.support.serving import ROOT, serve_source

SOURCE = """
    import importlib.util

    import corkserve
    import numpy as np

    @corkserve.service
    class Installed:
        @corkserve.api(batchable=True)
        def double(self, rows: np.ndarray) -> np.ndarray:
            return rows * 2

        @corkserve.api
        def about(self) -> dict:
            return {"file": corkserve.__file__, "torch": bool(importlib.util.find_spec("torch"))}
"""


def run(*command):
    subprocess.run([sys.executable, "-m", *command], check=True)


def assert_serves_once_installed(requirement, folder):
    scripts = folder / "env/bin"
    run("venv", "--without-pip", scripts.parent)
    run("pip", "--python", scripts / "python", "install", "-q", "--no-compile", requirement)
    command = [scripts / "corkserve"]
    with serve_source(SOURCE, folder, command=command, env={"PYTHONPATH": None}) as server:
        assert server.post("/double", {"rows": [[1, 2]]}).json() == [[2, 4]]
        about = server.post("/about", {}).json()
        assert about["file"].startswith(str(scripts.parent))
        assert not about["torch"]
        for path in ("/", "/docs.json", "/metrics", "/readyz"):
            assert server.get(path).status_code == 200


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("pip", "wheel", "-q", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_whole_package_its_licence_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    files = (path for path in ROOT.glob("corkserve/**/*") if path.is_file())
    expected = {str(path.relative_to(ROOT)) for path in files if "__pycache__" not in path.parts}
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert "corkserve/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_wheel_serves(wheel, tmp_path):
    assert_serves_once_installed(wheel, tmp_path)


@pytest.mark.full
def test_an_install_from_git_serves(tmp_path):
    assert_serves_once_installed(f"git+{ROOT.as_uri()}", tmp_path)
