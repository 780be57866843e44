"""A `Path` between services means the same file wherever the two run."""

import shutil
from pathlib import Path

import pytest

from tests.hosts.test_loopback import wait_for_workers

NAMES = "abcde"  # More than a batch, so the call is split, and spread if there are two workers.


@pytest.fixture(autouse=True)
def source(servers):
    shutil.copy(Path(__file__).with_name("files.py"), servers.folder)


def check_files(api):
    reply = api.post("/run", files=[("files", (f"{name}.txt", name.encode())) for name in NAMES])
    shouted = [f"{name}.txt {name.upper()}" for name in NAMES]
    assert reply.json() == [*shouted, shouted[0], "name.txt /usr"]


def test_on_one_host(servers):
    check_files(servers.start("serve", target="files.py"))


def test_between_hosts_with_temporary_folders_of_their_own(network, servers):
    front, back = network.add_host(), network.add_host()
    runner = servers.runner("a", target="files.py", on=back, config="runners.workers=2")
    api = servers.api(runner.address, target="files.py", on=front)
    wait_for_workers(runner, 2)
    check_files(api)
