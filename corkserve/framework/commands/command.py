"""A service's command, as one worker sees it.

Only one server can listen on a port, so the worker that holds a lock runs the command, and the
others use it. When that worker ends, its command does, and another worker takes the lock. With
port 0, each worker has a port and so a command of its own.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import functools
import os
import pickle
import socket
import string
from collections.abc import Sequence
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path
from typing import Any

import httpx

from corkserve.exceptions import ConfigurationError
from corkserve.framework.commands.process import HOST, POLL_S, run_command, status_of
from corkserve.observability.logs import log
from corkserve.observability.metrics import identity_labels
from corkserve.observability.registry import MmapRegistry
from corkserve.runners.files import TempFolder
from corkserve.runners.processes.launcher import StartFailure
from corkserve.runners.processes.plan import ProcessPlan
from corkserve.runners.processes.supervised_process import SupervisedProcess
from corkserve.runners.worker.current import CurrentWorker


class Command:
    """Runs the command if no other worker does, and has the client that reaches it."""

    def __init__(self, worker: CurrentWorker, words: Any) -> None:
        deployment, self.service = worker.deployment, worker.runner.name
        self._settings = deployment.settings.runners[self.service].command
        self._grace_s = deployment.settings.server.graceful_shutdown_s
        if deployment.rollout and self._settings.port:  # It would call the old version's command.
            raise ConfigurationError(
                f"A rollout needs a second command of {self.service}, and the first has port "
                f"{self._settings.port}. Set http.proxy_port to 0, and have it listen on $PORT."
            )
        if self._settings.port:
            _reserve(self._settings.port, self.service, deployment.folder)
        self.port = self._settings.port or _free_port()
        self._written = checked_words(self.service, words)
        env = {"PORT": str(self.port), "BENTOML_HOST": HOST}
        words = _expanded(self.service, self._written, env)
        main = functools.partial(run_command, self.service, words, self.port, self._settings.livez)
        name = f"{self.service}:command"
        labels = identity_labels(deployment.service_name, name)
        labels["worker_index"] = str(worker.index)
        plan = ProcessPlan(name, pickle.dumps(main), env, labels=labels)

        self._stack = stack = contextlib.AsyncExitStack()
        self._lock = os.open(
            deployment.folder / f"port-{self.port}.lock", os.O_RDWR | os.O_CREAT, 0o600
        )
        stack.callback(os.close, self._lock)
        stack.callback((folder := TempFolder()).remove)
        stack.callback((registry := MmapRegistry(deployment.metrics_folder)).close)
        self._process = SupervisedProcess(plan, folder.folder(), registry=registry)
        self._has_lock = False
        self._taking_over: asyncio.Task[None] | None = None
        # No connection is used twice, so none can turn out to be closed once a request is on it.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.transport = httpx.AsyncHTTPTransport(verify=False, limits=limits)
        self.url = f"http://{HOST}:{self.port}"
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))  # All callers share it.
        self.client = httpx.AsyncClient(
            base_url=self.url, transport=self.transport, timeout=None, cookies=no_cookies
        )
        stack.push_async_callback(self.client.aclose)

    @property
    def is_down(self) -> bool:
        """Known only to the worker that runs it."""
        return self._has_lock and not self._process.is_serving

    async def start(self) -> None:
        """Return once the command answers. Raises `StartFailure`."""
        while not self._take_lock():
            if await self._answers(self._settings.livez):
                self._taking_over = asyncio.create_task(self._take_over())
                return
            await asyncio.sleep(POLL_S)
        await self._run()
        self._process.monitor()

    async def stop(self) -> None:
        if self._taking_over is not None:
            self._taking_over.cancel()
            await asyncio.wait([self._taking_over])
        await self._process.stop(self._grace_s)
        await self._stack.aclose()

    async def is_ready(self) -> bool:
        path = self._settings.readyz or self._settings.livez
        return not self.is_down and await self._answers(path)

    async def _answers(self, path: str) -> bool:
        return await asyncio.to_thread(status_of, self.port, path) < 400

    def _take_lock(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._has_lock = True
        return self._has_lock

    async def _take_over(self) -> None:
        while not self._take_lock():
            await asyncio.sleep(POLL_S)
        try:
            await self._run()
        except StartFailure as failure:
            log.error("%s\nTrying again.", failure)
        self._process.monitor()

    async def _run(self) -> None:
        # As it was written, since its variables may hold secrets.
        text, path = " ".join(self._written), self._settings.livez
        log.info("Running `%s`, and waiting for %s%s.", text, self.url, path)
        await self._process.start()


def checked_words(service: str, words: Any) -> list[str]:
    is_list = isinstance(words, list | tuple) and words
    if not (is_list and all(isinstance(word, str | os.PathLike | int | float) for word in words)):
        raise ConfigurationError(
            f'The command of {service} must be a list like ["vllm", "serve"], not {words!r}.'
        )
    return [str(word) for word in words]


def _expanded(service: str, words: Sequence[str], own: dict[str, str]) -> list[str]:
    try:
        return [string.Template(word).substitute(os.environ | own) for word in words]
    except KeyError as error:
        problem = f"uses ${error.args[0]}, which is not set. Set it, or write"
    except ValueError:
        problem = "has a $ with no variable's name after it. Write"
    raise ConfigurationError(f"The command of {service} {problem} $$ for a plain $.")


def _reserve(port: int, service: str, folder: Path) -> None:
    """Another service's workers would take this one's command for their own."""
    link = folder / f"port-{port}.service"
    with contextlib.suppress(FileExistsError):
        link.symlink_to(service)
    if (owner := os.readlink(link)) != service:
        raise ConfigurationError(
            f"The commands of {owner} and {service} both have port {port}. Give each its own "
            "http.proxy_port, or 0."
        )


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as holder:
        return int(holder.getsockname()[1])
