"""What this process may use of the machine."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> float:
    """The CPUs that this process can run on, or its cgroup's quota if that is less."""
    affinity = getattr(os, "sched_getaffinity", None)
    visible = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([float(visible), *cgroup_quotas(root)])


def cgroup_quotas(root: Path) -> Iterator[float]:
    """The CPU quota of this process's cgroup and of each above it, in cgroup v2 or v1."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        # A container sees its own cgroup at the mount's top, whatever the path says.
        for folder in (group, *group.parents):
            if controllers:
                base = mount / ("cpu" if (mount / "cpu").exists() else controllers) / folder
                fields = [_read(base / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                fields = _read(mount / folder / "cpu.max").split()
            if len(fields) == 2 and all(field.isdigit() for field in fields):  # Not "max" or -1.
                yield int(fields[0]) / int(fields[1])


def gpu_count() -> int:
    """Asks the driver's tool: importing torch to count would be slow, and would claim a device."""
    if shutil.which("nvidia-smi") is None:
        return 0
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
