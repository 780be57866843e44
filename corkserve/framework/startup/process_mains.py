"""The main function of each process that the planner can ask for. Each imports only what it needs.

A deployment comes as a pickle. Its settings may name a class of the user's, which can be unpickled
only once the target's folder is on the path.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from corkserve.configuration.environment import ROLLOUT_VARIABLE
from corkserve.exceptions import ConfigurationError
from corkserve.framework.startup.serve_options import Target
from corkserve.runners.processes.child import Control, die_with_parent

if TYPE_CHECKING:
    from corkserve.runners.deployment import Deployment
    from corkserve.runners.description import RunnerDescription
    from corkserve.runners.ray.plan import RayPlan


def serve_http(target: Target, deployment: bytes, index: int, control: Control) -> None:
    from corkserve.framework.server.main import run_api_server
    from corkserve.framework.startup.targets import import_target

    application = import_target(*target)
    run_api_server(application, index, pickle.loads(deployment), control)


def serve_revised_http(folder: Path, first: bytes, index: int, control: Control) -> None:
    from corkserve.framework.server.main import run_api_server

    sys.path.insert(0, str(folder))
    revision = pickle.loads(first)
    run_api_server(revision.application(), index, revision.deployment, control)


def serve_revised_runner(
    folder: Path, pickled: bytes, name: str, index: int, control: Control
) -> None:
    from corkserve.framework.codecs.limits import adopt_limits
    from corkserve.runners.worker.main import run_worker

    _become_worker(control)
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    revision = pickle.loads(pickled)
    adopt_limits(revision.deployment.settings.server.limits)
    run_worker(revision.application().runner(name), index, revision.deployment, control)


def drive_ray(plan: RayPlan, _index: int, control: Control) -> None:
    from corkserve.runners.ray.driver import run_driver

    run_driver(plan, control)


def serve_shipped_folder(
    folder_name: str, deployment: bytes, name: str, index: int, control: Control
) -> None:
    """An app or a model is named after its folder, and Ray gives its copy another name."""
    link = control.run_folder / "target" / folder_name
    link.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):  # An earlier worker made it.
        link.symlink_to(Path.cwd())
    serve_runner(Target(str(link), Path()), deployment, name, index, control)


def serve_runner(
    target: Target, deployment: bytes, name: str, index: int, control: Control
) -> None:
    from corkserve.framework.codecs.limits import adopt_limits
    from corkserve.framework.startup.targets import enter_target
    from corkserve.runners.worker.main import run_worker

    _become_worker(control)
    application = enter_target(*target)
    # On Ray it was planned on another host.
    here = dataclasses.replace(pickle.loads(deployment), folder=control.run_folder)
    if ROLLOUT_VARIABLE in os.environ:
        here = _in_rollout(here, application.runner(name))
    adopt_limits(here.settings.server.limits)  # IO descriptors read their bodies here.
    run_worker(application.runner(name), index, here, control)


def _in_rollout(deployment: Deployment, runner: RunnerDescription) -> Deployment:
    # A saved model's signatures are its runner's methods, and each needs settings.
    for each in (runner, *runner.dependencies):
        methods = {name for name, method in each.methods.items() if not method.is_internal}
        if changed := methods ^ deployment.settings.runners[each.name].methods.keys():
            raise ConfigurationError(
                f"{each.name} has gained or lost methods: {', '.join(sorted(changed))}. That needs "
                "a restart of the server."
            )
    number, is_second, sockets = json.loads(os.environ.pop(ROLLOUT_VARIABLE))
    sockets = {name: tuple(paths) for name, paths in sockets.items()}
    return dataclasses.replace(deployment, rollout=number, is_second_set=is_second, sockets=sockets)


def _become_worker(control: Control) -> None:
    die_with_parent()
    control.collect_as_usual()  # Loading a model may leave large garbage.
