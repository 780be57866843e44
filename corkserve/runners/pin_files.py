"""The files in a server's folder that say which version each model's `latest` is.

Each is a symbolic link, since only one process can succeed in creating it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

_PREFIX = "latest-"


def path_of(folder: Path, name: str) -> Path:
    return folder / f"{_PREFIX}{name}"


def read(folder: Path) -> dict[str, str]:
    pins = {}
    for path in sorted(folder.glob(f"{_PREFIX}*")):
        with contextlib.suppress(FileNotFoundError):
            pins[path.name.removeprefix(_PREFIX)] = os.readlink(path)
    return pins


def add(folder: Path, pins: Mapping[str, str]) -> None:
    """A model that is pinned already stays as it is."""
    for name, version in pins.items():
        with contextlib.suppress(FileExistsError):
            path_of(folder, name).symlink_to(version)


def replace(folder: Path, pins: Mapping[str, str]) -> None:
    for name, version in pins.items():
        (new := folder / f"next-{name}").symlink_to(version)
        new.replace(path_of(folder, name))


def as_tags(pins: Mapping[str, str]) -> list[str]:
    return [f"{name}:{version}" for name, version in sorted(pins.items())]
