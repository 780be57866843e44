"""podman with a store of its own, and a base image that is made here, so that none is pulled."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.serving import ROOT

BASE_IMAGE = "localhost/debian-python:12"
_BASE = ROOT / "benchmarks/.peers/debian-python.tar"
_CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"
# These let podman run where the tests are in a container themselves.
_CONFIG = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
netns = "host"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "{folder}/tmp"
"""
_STORAGE = '[storage]\ndriver = "overlay"\ngraphroot = "{folder}/images"\nrunroot = "{folder}/run"'


def _make_base():
    with tempfile.TemporaryDirectory() as root:
        packages = "--include=python3,python3-pip,ca-certificates"
        subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", root], check=True)
        shutil.copy(f"/{_CERTIFICATES}", Path(root, _CERTIFICATES))  # For an index behind a proxy.
        _BASE.parent.mkdir(exist_ok=True)
        draft = _BASE.with_suffix(".partial")
        subprocess.run(["tar", "-cf", draft, "--exclude=*.deb", "-C", root, "."], check=True)
        draft.rename(_BASE)


def podman(*words, check=True):
    done = subprocess.run(["podman", *words], capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout.strip() if check else done


@contextlib.contextmanager
def own_podman():
    if os.geteuid() or not all(map(shutil.which, ("podman", "buildah", "runc", "debootstrap"))):
        pytest.skip("needs root, and the Debian packages podman, buildah, runc and debootstrap")
    if not _BASE.exists():
        _make_base()
    # pytest's own folders are too long for podman's sockets.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name, text in (("CONTAINERS_CONF", _CONFIG), ("CONTAINERS_STORAGE_CONF", _STORAGE)):
            Path(folder, name).write_text(text.format(folder=folder))
            patch.setenv(name, f"{folder}/{name}")
        patch.setenv("BUILDAH_ISOLATION", "chroot")
        try:
            podman("import", "--change=ENV PATH=/usr/local/bin:/usr/bin:/bin", _BASE, BASE_IMAGE)
            yield
        finally:
            podman("rm", "--all", "--force", "--time=0", check=False)
            subprocess.run(["umount", f"{folder}/images/overlay"], capture_output=True)
