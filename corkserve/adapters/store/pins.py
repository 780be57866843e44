"""Makes `latest` the same version in all of a server's processes, including restarted ones.

The first process to ask records its answer in the server's folder. A rollout gives the workers that
it starts their own answers.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable

from corkserve.configuration.environment import PINS_VARIABLE, server_folder
from corkserve.runners import loaded_models, pin_files
from corkserve.runners.worker.current import current_worker


def pinned_version(name: str, find_latest: Callable[[], str]) -> str:
    own: dict[str, str] = json.loads(os.environ.get(PINS_VARIABLE, "{}"))
    version = own.get(name) or _agreed_version(name, find_latest)
    loaded_models.add_latest(name, version)
    return version


def unpin(name: str) -> None:
    if folder := server_folder():
        pin_files.path_of(folder, name).unlink(missing_ok=True)


def is_serving() -> bool:
    """Whether this code runs in a worker that has finished starting."""
    worker = current_worker()
    return bool(worker and worker.is_serving)


def _agreed_version(name: str, find_latest: Callable[[], str]) -> str:
    if (folder := server_folder()) is None:
        return find_latest()
    while True:
        with contextlib.suppress(FileNotFoundError):
            return os.readlink(pin_files.path_of(folder, name))
        pin_files.add(folder, {name: find_latest()})
