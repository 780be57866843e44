"""Decides at start-up where a service's tasks are kept, and checks that they can be."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import re
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import sqlalchemy as sql

from corkserve.configuration.arguments import given_arguments
from corkserve.configuration.bundled import served_bundle
from corkserve.configuration.environment import home_folder
from corkserve.exceptions import ConfigurationError
from corkserve.framework.application import Application
from corkserve.framework.tasks.database import Database, StoreUnavailable, parse_url
from corkserve.framework.tasks.store import count_unended
from corkserve.observability.logs import log
from corkserve.runners.deployment import Deployment


def with_task_store(application: Application, deployment: Deployment, is_test: bool) -> Deployment:
    """The deployment with `tasks.url` set. By default a test's tasks end with it."""
    settings, server = deployment.settings, deployment.settings.server
    if unreached := {name for name, _ in application.tasks if not deployment.reaches(name)}:
        names = ", ".join(sorted(unreached))
        log.warning("The tasks of %s will not run, unless this server has it in --depends.", names)
    path = deployment.folder / "tasks.sqlite" if is_test else _default_path(application)
    url = parse_url(server.tasks.url or _url_of(path))
    tasks = replace(server.tasks, url=url.render_as_string(hide_password=False))
    with contextlib.closing(Database(tasks.url or "")) as database:
        try:
            with database.writing():
                log.info("Tasks are kept in %s", database)
            _warn_of_lost_methods(application, database)
        except StoreUnavailable as error:
            text = f"Tasks cannot be kept in {database}: {error.cause.rstrip('.')}."
            if server.tasks.url:
                raise ConfigurationError(f"{text} Check api_server.tasks.url.") from None
            log.warning("%s They get 503 until it is writable, or tasks.url is set.", text)
    if not (is_test or server.tasks.url):
        _warn_of_other_stores(path)
    return replace(deployment, settings=replace(settings, server=replace(server, tasks=tasks)))


def _warn_of_lost_methods(application: Application, database: Database) -> None:
    methods = {f"{name}.{route.method}" for name, route in application.tasks}
    runners = {runner.name for runner in application.runners}
    for method, count in count_unended(database).items():
        if method not in methods and method.rpartition(".")[0] in runners:
            log.warning("%d tasks wait for %s, which is not a task any more.", count, method)


def _warn_of_other_stores(own: Path) -> None:
    """The project may have moved, or have other arguments than before. Only its user knows."""
    for path in sorted({*own.parent.glob(f"{own.stem.rpartition('-')[0]}-*.sqlite")} - {own}):
        url = _url_of(path)
        with (
            contextlib.suppress(StoreUnavailable, ConfigurationError),
            contextlib.closing(Database(url)) as database,
        ):
            if count := sum(count_unended(database).values()):
                log.warning(
                    "%d tasks of a service with this name, but another folder or other arguments, "
                    "have not ended. To run them here, set api_server.tasks.url to %s",
                    count,
                    url,
                )


def _url_of(path: Path) -> str:
    return sql.URL.create("sqlite", database=str(path)).render_as_string()


def _default_path(application: Application) -> Path:
    """Two projects may each have a `Service.predict`, and must not run each other's tasks.

    Nor must one project that is served with two sets of arguments. A bundle's versions do,
    if they have the same arguments.
    """
    entry = application.entry
    source = os.path.realpath(getattr(inspect.getmodule(entry.factory), "__file__", None) or ".")
    identity = served_bundle().name or source, entry.name, given_arguments()
    digest = sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]
    name = re.sub(r"\W", "_", entry.name, flags=re.ASCII)[:64]
    return home_folder() / "corkserve-tasks" / f"{name}-{digest}.sqlite"
