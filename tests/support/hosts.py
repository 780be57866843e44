"""Hosts on a network of their own, which has no route out.

Each is a set of namespaces: its own address, name, processes, monotonic clock, /etc/hosts and
temporary folder. They have no names, and end with the test's process however that ends.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

_CLONE_NEWNET = 0x40000000
_SUBNET = "10.77.0"
_DAY_S = 86400
# The first process of a host. It adopts orphans, and ends when its input does.
_INIT = "echo up; cat >/dev/null"


def _unshare(clock_ahead_s):
    kinds = ["--net", "--uts", "--pid", "--mount-proc", "--time", f"--monotonic={clock_ahead_s}"]
    return ["unshare", *kinds, "--fork", "--kill-child"]


@functools.cache
def _why_not():
    if missing := [name for name in ("ip", "unshare", "nsenter") if not shutil.which(name)]:
        return f"needs {', '.join(missing)}, from iproute2 and util-linux"
    links = "ip link add one type veth peer name two && ip link add three type bridge"
    trial = subprocess.run([*_unshare(1), "sh", "-c", links], capture_output=True, text=True)
    return trial.returncode and f"cannot make network namespaces: {trial.stderr.strip()}"


class Host:
    def __init__(self, network, number):
        self.name, self.ip, self._port = f"host{number}", f"{_SUBNET}.{number}", f"port{number}"
        self.is_lost = False
        self._holder = subprocess.Popen(
            [*_unshare(number * _DAY_S), "sh", "-c", _INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        self._init = psutil.Process(self._holder.pid).children()[0]
        self.prefix = ["nsenter", f"--target={self._init.pid}", "--all", "--wd=."]
        self.corkserve = [*self.prefix, sys.executable, "-m", "corkserve"]
        self.env = {"TMPDIR": str(network.folder / "tmp")}
        _ip(f"link add {self._port} type veth peer name eth0 netns {self._init.pid}")
        _ip(f"link set {self._port} master switch up")
        self.hide(network.folder / "tmp")
        steps = [
            f"echo {self.name} > /proc/sys/kernel/hostname",
            *(f"mount --bind {network.folder / name} /etc/{name}" for name in network.FILES),
            f"ip address add {self.ip}/24 dev eth0",
            "ip link set lo up",
            "ip link set eth0 up",
        ]
        self.run("sh", "-ec", "\n".join(steps))

    def run(self, *command, **options):
        options = {"check": True, "stdin": subprocess.DEVNULL, **options}
        return subprocess.run([*self.prefix, *map(str, command)], **options)

    def hide(self, folder):
        """This host sees an empty folder of its own there."""
        self.run("mount", "-t", "tmpfs", "none", folder, cwd="/")

    def temporary_files(self):
        return os.listdir(f"/proc/{self._init.pid}/root{self.env['TMPDIR']}")

    def processes(self):
        """Each with its command line."""
        own = os.readlink(f"/proc/{self._init.pid}/ns/pid")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == own:
                    found.append((process, " ".join(process.cmdline())))
        return found

    def cut_off(self):
        """Its packets vanish, and neither side is told."""
        _ip(f"link set {self._port} nomaster")

    def reconnect(self):
        _ip(f"link set {self._port} master switch")

    def lose(self):
        """As in a power cut: no process gets to close a connection."""
        self.cut_off()
        self.close()
        self.is_lost = True

    def close(self):
        if not self.is_lost:
            self._holder.kill()
            self._holder.communicate()


class Network:
    FILES = ("hosts", "host.conf", "nsswitch.conf")

    def __init__(self, folder):
        self.folder = folder
        self.hosts = []
        self._names = {}
        (folder / "tmp").mkdir()
        (folder / "host.conf").write_text("multi on\n")
        (folder / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")
        self.name("localhost", "127.0.0.1")
        _ip("link add switch type bridge")
        _ip(f"address add {_SUBNET}.254/24 dev switch")
        _ip("link set switch address 02:00:00:00:00:fe up")  # Or it would follow its ports'.
        _ip("link set lo up")

    def add_host(self):
        host = Host(self, len(self.hosts) + 1)
        self.hosts.append(host)
        self.name(host.name, host.ip)
        return host

    def name(self, name, *ips):
        """From now on, the name resolves to these on every host."""
        self._names[name] = ips
        lines = "".join(f"{ip} {each}\n" for each, ips in self._names.items() for ip in ips)
        with open(self.folder / "hosts", "r+" if self.hosts else "w") as file:
            file.write(lines.ljust(4095) + "\n")  # In place, and never seen half empty.


@contextlib.contextmanager
def network():
    """The calling thread moves to the new network, with all that it starts, and can reach no other.

    Skips the test where namespaces cannot be made.
    """
    if reason := _why_not():
        pytest.skip(reason)
    libc = ctypes.CDLL(None, use_errno=True)
    # Short, for the sake of Unix sockets' paths.
    with (
        open("/proc/thread-self/ns/net") as home,
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
    ):
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        made = None
        try:
            made = Network(Path(folder))
            assert "default" not in _ip("route")
            yield made
        finally:
            for host in made.hosts if made else ():
                host.close()
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


def _ip(command):
    return subprocess.run(
        ["ip", *command.split()], check=True, capture_output=True, text=True
    ).stdout
