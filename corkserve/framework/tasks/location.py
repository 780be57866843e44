"""Decides at start-up where a service's tasks are kept, and checks that they can be."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from corkserve.configuration.environment import home_folder
from corkserve.exceptions import ConfigurationError
from corkserve.framework.application import Application
from corkserve.framework.tasks.database import Database, StoreUnavailable, parse_url
from corkserve.observability.logs import log
from corkserve.runners.deployment import Deployment


def with_task_store(application: Application, deployment: Deployment, is_test: bool) -> Deployment:
    """The deployment with `tasks.url` set. By default a test's tasks end with it."""
    settings, server = deployment.settings, deployment.settings.server
    if unreached := {name for name, _ in application.tasks if not deployment.reaches(name)}:
        names = ", ".join(sorted(unreached))
        log.warning("The tasks of %s will not run, unless this server has it in --depends.", names)
    path = deployment.folder / "tasks.sqlite" if is_test else _default_path(application)
    url = parse_url(server.tasks.url or "sqlite:///tasks")
    url = url if server.tasks.url else url.set(database=str(path))
    tasks = replace(server.tasks, url=url.render_as_string(hide_password=False))
    with contextlib.closing(Database(tasks.url or "")) as database:
        try:
            with database.writing():
                log.info("Tasks are kept in %s", database)
        except StoreUnavailable as error:
            raise ConfigurationError(
                f"Tasks cannot be kept in {database}: {error.cause}. Make it writable, or set "
                "api_server.tasks.url."
            ) from None
    return replace(deployment, settings=replace(settings, server=replace(server, tasks=tasks)))


def _default_path(application: Application) -> Path:
    """Two projects may each have a `Service.predict`, and must not run each other's tasks."""
    entry = application.entry
    source = os.path.realpath(getattr(inspect.getmodule(entry.factory), "__file__", None) or ".")
    digest = sha256(os.fsencode(f"{source}:{entry.name}")).hexdigest()[:12]
    name = re.sub(r"\W", "_", entry.name, flags=re.ASCII)[:64]
    return home_folder() / "corkserve-tasks" / f"{name}-{digest}.sqlite"
