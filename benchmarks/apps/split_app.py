"""Starts a runner server for each of `slowness`, with one worker each, then the API server."""

import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path
from threading import Thread

import models

LINK = models.SETTINGS["link"]  # "tcp" or "tls"


def command(name, port, *more):
    where = ["--host=127.0.0.1", f"--port={port}", f"--working-dir={Path(__file__).parent}"]
    return [sys.executable, "-m", "corkserve", name, "decorated_app:Model", *where, *more]


def certify():
    """Makes a self-signed certificate, trusts it, and returns the flags that serve it."""
    certificate, key = Path("certificate.pem").absolute(), Path("key.pem").absolute()
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=runner",
        "-days",
        "1",
    ]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(request, check=True)
    os.environ["CORKSERVE_RUNNER_CA_FILE"] = str(certificate)
    return [f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}"]


def start_runner(slowness, flags):
    return subprocess.Popen(
        command("start-runner-server", 0, "--runner-name=Model", *flags),
        env=os.environ | {"BENCHMARK_SLOWNESS": str(slowness)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def port_of(runner):
    for line in runner.stdout:
        print(line, end="", flush=True)
        if found := re.search(r"Serving on \S+:(\d+)", line):
            Thread(target=shutil.copyfileobj, args=(runner.stdout, sys.stdout), daemon=True).start()
            return found[1]
    sys.exit("A runner server did not start.")


if __name__ == "__main__":
    os.environ["CORKSERVE_RUNNER_TOKEN"] = secrets.token_hex()
    flags = certify() if LINK == "tls" else []
    runners = [start_runner(slowness, flags) for slowness in models.SETTINGS.get("slowness", [1])]
    depends = [f"--depends=Model={LINK}://127.0.0.1:{port_of(runner)}" for runner in runners]
    sys.exit(subprocess.call(command("start-http-server", models.PORT, *depends)))
