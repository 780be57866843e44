"""The batching settings that were changed while the server runs.

They are kept in one file in the run folder. Every process reads it at its start and once a second,
so a change reaches all processes and lasts until the server stops or its model is replaced. If the
file is deleted, or is restored to an older version, the next process to read it writes it again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import fcntl
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from corkserve.configuration.settings import BatchingSettings, RunnerSettings
from corkserve.exceptions import CorkserveException
from corkserve.observability.registry import wait_for_folder
from corkserve.runners.deployment import Deployment
from corkserve.runners.files import write_atomically
from corkserve.runners.processes.plan import LIVE_CHANGES_FILE

POLL_S = 1.0
_Key = tuple[str, str, tuple[str, ...]]  # A runner, its method and its sockets.


class _Changes(NamedTuple):
    """All changes so far. Of two versions, the one with the higher number is the later."""

    number: int
    fields: dict[_Key, dict[str, Any]]


_NONE = _Changes(0, {})
_latest: dict[Path, _Changes] = {}  # The latest that this process has seen, by folder.


def live_settings(deployment: Deployment, runner_name: str) -> RunnerSettings:
    settings = deployment.settings.runners[runner_name]
    changes = _read(deployment).fields
    if not changes:
        return settings
    methods = {
        name: dataclasses.replace(batching, **changes.get(_key(deployment, runner_name, name), {}))
        for name, batching in settings.methods.items()
    }
    return dataclasses.replace(settings, methods=methods)


@contextlib.contextmanager
def changing(deployment: Deployment) -> Iterator[None]:
    """Hold this from reading the settings to saving them: there may be other API servers."""
    try:
        deployment.folder.mkdir(0o700, parents=True, exist_ok=True)
        with (_checked(deployment.folder) / f"{LIVE_CHANGES_FILE}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise CorkserveException(
            f"Nothing was changed, since the server cannot write to its TMPDIR: {error.strerror}.",
            error_code=507,
        ) from None


def save(deployment: Deployment, runner_name: str, method: str, new: BatchingSettings) -> None:
    first = vars(deployment.settings.runners[runner_name].methods[method])
    changed = {key: value for key, value in vars(new).items() if value != first[key]}
    old = _read(deployment)
    changes = _Changes(
        old.number + 1, old.fields | {_key(deployment, runner_name, method): changed}
    )
    _write(deployment.folder, changes)
    _latest[deployment.folder] = changes


def _key(deployment: Deployment, runner_name: str, method: str) -> _Key:
    """A model that is loaded again has new sockets, and may not take the batches that it did."""
    is_controlled = runner_name in deployment.peers  # A rollout's workers keep the changes.
    return runner_name, method, deployment.sockets.get(runner_name, ()) if is_controlled else ()


def _read(deployment: Deployment) -> _Changes:
    if deployment.settings.server.admin_token is None:
        return _NONE
    folder, saved = deployment.folder, _NONE
    if folder not in _latest:  # This process is starting, and knows of no change to fall back on.
        wait_for_folder(folder)
    known = _latest.get(folder, _NONE)
    with contextlib.suppress(OSError):
        saved = pickle.loads((_checked(folder) / LIVE_CHANGES_FILE).read_bytes())
    if saved.number < known.number:  # It was deleted, and new processes will need it.
        with contextlib.suppress(OSError):
            _write(folder, known)
        return known
    _latest[folder] = saved
    return saved


def _write(folder: Path, changes: _Changes) -> None:
    write_atomically(_checked(folder) / LIVE_CHANGES_FILE, pickle.dumps(changes))


def _checked(folder: Path) -> Path:
    """Check its owner: if it was deleted, another user could remake it and put a pickle there."""
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "its folder belongs to someone else")
    return folder
