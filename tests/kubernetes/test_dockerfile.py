"""examples/Dockerfile, with no container engine: its steps run in a folder, with a new venv."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.serving import ROOT, serve

LINES = (ROOT / "examples/Dockerfile").read_text("utf-8").splitlines()
STEPS = [line.split(" ", 1) for line in LINES if line and not line.startswith("#")]


def test_it_copies_just_what_the_build_context_holds():
    rules = (ROOT / ".dockerignore").read_text("utf-8").splitlines()
    copied = {source for verb, rest in STEPS if verb == "COPY" for source in rest.split()[:-1]}
    assert "*" in rules and copied == {rule[1:] for rule in rules if rule.startswith("!")}
    assert all((ROOT / source).exists() for source in copied)


@pytest.mark.full
@pytest.mark.timeout(900)  # It installs packages.
def test_its_steps_give_a_folder_that_serves_the_examples(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    path = f"{tmp_path / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"
    env, workdir = {"PATH": path, "BENTOML_HOME": str(tmp_path / "home")}, tmp_path
    for verb, written in STEPS:
        rest = written.replace("/opt/", f"{tmp_path}/opt/")
        if verb == "WORKDIR":
            (workdir := tmp_path / rest.lstrip("/")).mkdir()
        elif verb == "COPY":
            *sources, destination = rest.split()
            for source in (ROOT / each for each in sources):
                if source.is_dir():
                    shutil.copytree(source, workdir / destination)
                else:
                    (workdir / destination).mkdir(parents=True, exist_ok=True)
                    shutil.copy(source, workdir / destination)
        elif verb == "RUN" and not rest.startswith("useradd"):
            subprocess.run(rest, shell=True, cwd=workdir, env=os.environ | env, check=True)

    program, verb, default = json.loads(dict(STEPS)["CMD"])
    for target in (default, "examples/runnable", "examples/onnx", "examples/triton/models"):
        with serve(target, workdir, command=[program], verb=verb, env=env) as server:
            assert server.get("/readyz").status_code == 200
