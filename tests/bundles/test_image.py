"""A real image of a BentoML project, built by podman, and containers that run from it."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.bundles.podman import BASE_IMAGE, own_podman, podman
from tests.bundles.projects import run, save_text, write
from tests.support.serving import PATIENCE_S, wait_until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]  # It installs a system and packages.

SERVICE = """
    import getpass, importlib.metadata, os, time
    from pathlib import Path

    import bentoml
    import six

    image = (
        bentoml.images.Image(python_version="3.11")
        .run("echo before > /steps\\necho ${#BUILD_KEY} $NOTE >> /steps")
        .requirements_file("requirements.txt")
        .build_include("early.txt")
        .run_script("after.sh")
    )

    @bentoml.service(
        image=image,
        labels={"note": 'a "b" $c'},
        envs=[{"name": "BUILD_KEY", "stage": "build"}, {"name": "NOTE", "value": "$5"}],
    )
    class Shop:
        model = bentoml.models.BentoModel("prices:latest")

        @bentoml.task  # It is stored in the home folder.
        def about(self) -> dict:
            return {
                "edition": "EDITION",
                "model": Path(self.model.path_of("text")).read_text(),
                "user": [os.getuid(), getpass.getuser()],
                "steps": Path("/steps").read_text().split(),
                "packages": [each.name for each in importlib.metadata.distributions()],
            }

        @bentoml.api
        def wait(self) -> str:
            Path("waiting").touch()
            while not Path("go").exists():
                time.sleep(0.01)
            return "answered"

        @bentoml.on_shutdown
        def close(self):
            print("The hook ran")
"""
FILES = {
    "requirements.txt": "bentoml>=1.4\nsix\n",
    "early.txt": "after",
    "after.sh": b"#!/bin/sh\r\npython3 -c 'import six' && cat src/early.txt >> /steps\r\n",
    ".env": "KEY=secret",
}
KEY = "only-for-the-build"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def containerize(folder, edition, backend="podman"):
    write(folder, FILES | {"service.py": SERVICE.replace("EDITION", edition)})
    run("build", "--version", edition, cwd=folder)
    flags = ("--backend", backend, "--base-image", BASE_IMAGE, "--pull=never")
    return run("containerize", "shop:latest", *flags, env={"BUILD_KEY": KEY}).stderr


def inspect(name):
    return json.loads(podman("inspect", name))[0]


def is_healthy(container):
    return podman("healthcheck", "run", container, check=False).returncode == 0


def test_an_image_serves_as_a_user_stops_cleanly_and_keeps_its_packages(tmp_path, home):
    save_text("prices:1", "the first prices")
    with own_podman():
        assert "Successfully installed" in containerize(tmp_path / "shop", "one")
        second_log = containerize(tmp_path / "shop", "two")
        assert "Collecting" not in second_log and "Successfully installed" not in second_log
        one, two = (inspect(f"shop:{each}")["RootFS"]["Layers"] for each in ("one", "two"))
        assert one[:-2] == two[:-2] and one[-2] != two[-2]  # All but the source and the manifest.
        assert inspect("shop:two")["Labels"]["note"] == 'a "b" $c'
        assert KEY not in podman("inspect", "shop:two") + podman(
            "history", "--no-trunc", "shop:two"
        )

        port = free_port()
        where = (f"--env=CORKSERVE_PORT={port}", "--env=CORKSERVE_HOST=127.0.0.1")
        container = podman("run", "--detach", "--pull=never", "--cap-drop=ALL", *where, "shop:two")

        def log():
            done = podman("logs", container, check=False)
            return done.stdout + done.stderr

        wait_until(lambda: "Serving on" in log() or not inspect(container)["State"]["Running"])
        assert is_healthy(container), log()
        check = inspect("shop:two")["Healthcheck"]["Test"][1:]
        unserved = f"--env=CORKSERVE_PORT={free_port()}"
        assert podman("exec", unserved, container, *check, check=False).returncode == 1

        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S)
        task = {"task_id": client.post("/about/submit", json={}).json()["task_id"]}
        wait_until(lambda: client.get("/about/get", params=task).status_code != 400)
        about = client.get("/about/get", params=task).json()
        assert client.get("/").status_code == 200
        assert (about["edition"], about["model"]) == ("two", "the first prices")
        assert about["user"] == [10001, "corkserve"]
        assert about["steps"] == ["before", str(len(KEY)), "$5", "after"]
        assert {"corkserve", "six"} <= set(about["packages"]) and "bentoml" not in about["packages"]

        source = Path(f"/proc/{inspect(container)['State']['Pid']}/root/bundle/src")
        assert (source / "service.py").exists() and not (source / ".env").exists()
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(client.post, "/wait")
            wait_until((source / "waiting").exists)
            stopped = pool.submit(podman, "stop", f"--time={PATIENCE_S}", container)
            wait_until(lambda: "Stopping" in log())
            (source / "go").touch()
            assert reply.result().text == "answered" and stopped.result()
        assert inspect(container)["State"]["ExitCode"] == 0
        assert "The hook ran" in log() and not re.search("Traceback|ERROR", log())

        containerize(tmp_path / "shop", "three", "buildah")
        assert inspect("shop:three")["Healthcheck"] == inspect("shop:two")["Healthcheck"]
