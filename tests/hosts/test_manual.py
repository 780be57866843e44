"""The manual's commands for several hosts and for Ray, run as they are written."""

import contextlib
import os
import shlex
import subprocess

import httpx
import pytest

from tests.hosts.conftest import TOKEN
from tests.support.manual import DOCS, shell_lines
from tests.support.ray_cluster import Cluster
from tests.support.serving import ROOT, wait_until


def follow(page, hosts, env):
    """Each command on the next host. The last one's answers."""
    lines = [line for line in shell_lines(DOCS / page) if line.startswith("corkserve ")]
    url = f"http://{hosts[-1].ip}:3000"

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/readyz", trust_env=False).is_success

    with contextlib.ExitStack() as stack:
        for host, line in zip(hosts, lines, strict=True):
            command = [*host.corkserve, *shlex.split(line)[1:]]
            stack.enter_context(
                subprocess.Popen(command, cwd=ROOT, env=os.environ | host.env | env)
            )
            stack.callback(host.lose)
        wait_until(is_ready, "the server is ready")
        reply = httpx.post(f"{url}/review", json={"text": "I love it"}, trust_env=False)
    assert reply.json()["is_positive"] is True


def test_several_hosts(network):
    scorer, front = network.add_host(), network.add_host()
    network.name("scorers", scorer.ip)
    follow("hosts.md", [scorer, front], {"CORKSERVE_RUNNER_TOKEN": TOKEN})


@pytest.mark.full
def test_ray(network):
    pytest.importorskip("ray", reason="needs the extra `ray`")
    cluster = Cluster(network, {})
    cluster.add_node(cpus=2)
    follow("ray.md", [cluster.add_node(cpus=1)], cluster.env)
