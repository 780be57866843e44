"""The Dockerfile, and what an engine is asked. The engines are scripts that record that."""

import http.server
import os
import shutil
import threading

import msgspec
import pytest

from corkserve import bentos
from corkserve.bundles.dockerfile import dockerfile
from corkserve.bundles.health_check import is_ready, served_port
from corkserve.bundles.manifest import Variable
from tests.bundles.projects import FORMAT_1, error_of, invoke


@pytest.fixture(autouse=True)
def engine(home, tmp_path):
    """Adds an engine to a PATH that has nothing else, and gives the file of its arguments."""
    shutil.copytree(FORMAT_1, home)
    (folder := tmp_path / "bin").mkdir()
    os.environ["PATH"] = str(folder)

    def add(name, status=0):
        (folder / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > "$0.args"\nexit {status}\n')
        (folder / name).chmod(0o755)
        return folder / f"{name}.args"

    return add


def test_a_missing_engine_or_bundle_is_one_sentence(engine):
    assert "install docker, podman or buildah" in error_of("containerize", "greeter")
    assert "podman is not on the PATH" in error_of("containerize", "greeter", "--backend=podman")
    engine("docker", status=1)
    assert "so start docker" in error_of("containerize", "greeter")
    assert "docker ended with status 1" in error_of("containerize", "greeter", "--backend=docker")
    assert "There is no bundle other:latest" in error_of("containerize", "other")


def test_the_first_engine_that_works_builds(engine):
    engine("docker", status=1)
    asked = engine("podman")
    assert "podman run --rm -p 3000:3000 greeter:first" in invoke("containerize", "greeter").output
    assert {"build", "--format=docker", "--tag=greeter:first"} <= set(asked.read_text().split())


@pytest.mark.parametrize(
    "line",
    [
        "greeter:latest -t a:1 --no-cache --platform linux/arm64 --opt pull=never",
        "--no-cache --platform linux/arm64 -t a:1 --opt pull=never greeter:latest",
        "--no-cache greeter:latest --image-tag a:1 --opt pull=never --platform=linux/arm64",
    ],
)
def test_other_flags_go_to_the_engine(engine, line):
    asked = engine("docker")
    assert invoke("containerize", *line.split()).exit_code == 0
    flags = asked.read_text().replace("--platform\n", "--platform=").split()[2:-1]
    assert flags == ["--tag=a:1", "--no-cache", "--platform=linux/arm64", "--pull=never"]


def test_write_needs_no_engine_and_copies_only_what_is_there(tmp_path):
    folder = tmp_path / "context"
    assert invoke("containerize", "greeter", "--write", folder, "--base-image=a:1").exit_code == 0
    lines = (folder / "Dockerfile").read_text().splitlines()
    copied = [line.split('"')[1] for line in lines if line.startswith("COPY")]
    assert copied == ["env/python", "models", "src", "corkserve-bundle.yaml"]
    assert all((folder / name).exists() for name in copied) and '"a:1"' in lines[0]
    assert not any(line.startswith("RUN") for line in lines[lines.index("USER 10001:10001") - 3 :])
    assert "is in use" in error_of("containerize", "greeter", "--write", folder)


@pytest.mark.parametrize("flag", ["--base-imgae=a:1", "--opt=no-cache"])
def test_write_refuses_flags_that_only_an_engine_would_take(tmp_path, flag):
    result = invoke("containerize", "greeter", "--write", tmp_path / "context", flag)
    assert result.exit_code == 2 and "--write runs no engine" in result.output
    assert not (tmp_path / "context").exists()


def test_users_text_stays_text(tmp_path):
    info = bentos.get("greeter").info
    info.labels = {"note": 'a "b" $HOME\nUSER root\\'}
    info.envs = [Variable("LINES", "a\nUSER root")]
    info.image = msgspec.structs.replace(info.image, post_commands=["true\nUSER root"])
    lines = dockerfile(info, tmp_path).splitlines()
    assert [line for line in lines if line.startswith("USER")] == ["USER root", "USER 10001:10001"]
    assert lines[-1].startswith(r'LABEL "note"="a \"b\" \$HOME USER root\\" ')


@pytest.mark.parametrize("status", [200, 503])
def test_the_health_check_follows_readyz(status):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status if self.path == "/readyz" else 404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        assert is_ready(server.server_port) == (status == 200)


@pytest.mark.parametrize(
    ("flags", "written", "port"),
    [
        ("--grpc-port 1", "", 3000),
        ("--production", " 2 ", 2),
        ("", "tcp://10.0.0.1:80", 3000),
        ("--port 3", "2", 3),
        ("--port=3", "", 3),
        ("-p3", "", 3),
    ],
)
def test_the_health_check_asks_the_port_that_is_served(flags, written, port):
    os.environ["CORKSERVE_PORT"] = written
    assert served_port(["python3", "corkserve", "serve", *flags.split(), ""], "3000") == port
