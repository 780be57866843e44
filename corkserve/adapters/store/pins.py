"""Gives `latest` one meaning in all of a server's processes, including those that are restarted.

The first process to ask leaves its answer in the server's folder, as a link that only one can make.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from corkserve.configuration.environment import PIN_PREFIX, server_folder


def pinned_version(name: str, find_latest: Callable[[], str]) -> str:
    pin = _pin(name)
    if pin is None:
        return find_latest()
    with contextlib.suppress(FileNotFoundError):
        return os.readlink(pin)
    version = find_latest()
    try:
        pin.symlink_to(version)
    except FileExistsError:
        return pinned_version(name, find_latest)
    return version


def unpin(name: str) -> None:
    if pin := _pin(name):
        pin.unlink(missing_ok=True)


def is_serving() -> bool:
    # Looked up, not imported: a training script has no use for the worker's modules.
    workers = sys.modules.get("corkserve.runners.worker.worker")
    worker = workers and workers.current_worker()
    return bool(worker and worker.is_serving)


def _pin(name: str) -> Path | None:
    folder = server_folder()
    return None if folder is None else folder / f"{PIN_PREFIX}{name}"
