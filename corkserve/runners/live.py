"""The batching settings that were changed while the server runs.

They lie in one file in the server's own folder. Every process looks at it when it starts and once
a second, so a change reaches all, and outlives any of them but not the server.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import pickle
from collections.abc import Iterator
from typing import Any

from corkserve.configuration.settings import BatchingSettings, RunnerSettings
from corkserve.runners.deployment import Deployment

POLL_S = 1.0
FILE = "live-changes"

_Changes = dict[tuple[str, str], dict[str, Any]]  # Fields, by runner and method.


def live_settings(deployment: Deployment, runner_name: str) -> RunnerSettings:
    settings = deployment.settings.runners[runner_name]
    changes = _read(deployment)
    if not changes:
        return settings
    methods = {
        name: dataclasses.replace(batching, **changes.get((runner_name, name), {}))
        for name, batching in settings.methods.items()
    }
    return dataclasses.replace(settings, methods=methods)


@contextlib.contextmanager
def changing(deployment: Deployment) -> Iterator[None]:
    """Hold this from reading the settings to saving them: there may be other API servers."""
    with (deployment.folder / f"{FILE}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def save(deployment: Deployment, runner_name: str, method: str, new: BatchingSettings) -> None:
    first = vars(deployment.settings.runners[runner_name].methods[method])
    changes = _read(deployment)
    changes[runner_name, method] = {k: value for k, value in vars(new).items() if value != first[k]}
    draft = deployment.folder / f"{FILE}.new"
    draft.write_bytes(pickle.dumps(changes))
    draft.replace(deployment.folder / FILE)


def _read(deployment: Deployment) -> _Changes:
    if deployment.settings.server.admin_token is None:
        return {}
    try:
        changes: _Changes = pickle.loads((deployment.folder / FILE).read_bytes())
    except FileNotFoundError:
        return {}
    return changes
