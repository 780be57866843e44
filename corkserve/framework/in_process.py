"""A whole server as one ASGI app, for test clients. Each runner has one worker, on a thread."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import shutil
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any

from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from corkserve.exceptions import StateException
from corkserve.framework.application import Application
from corkserve.framework.server.app import ApiServer
from corkserve.framework.startup.layout import lay_out
from corkserve.framework.startup.planning import run_deployment_hooks
from corkserve.runners.deployment import Deployment
from corkserve.runners.description import RunnerDescription
from corkserve.runners.processes.dead_folders import mark_in_use
from corkserve.runners.processes.sockets import listen_unix, make_run_folder
from corkserve.runners.worker.worker import Worker


class InProcessApp:
    """An ASGI app whose lifespan starts and stops the workers. It can be started again."""

    def __init__(self, application: Application) -> None:
        application.check_routes()
        self._application = application
        self._api: ApiServer | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await Router(lifespan=self._lifespan).lifespan(scope, receive, send)
        elif self._api is None:
            raise StateException(
                f"{self._application.entry.name} has not been started, because the app's lifespan "
                "has not run. Use `with TestClient(app) as client:`."
            )
        else:
            await self._api.asgi(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _lifespan(self, _app: Any) -> AsyncIterator[None]:
        application = self._application
        if self._api is not None:
            raise StateException("This app is running already. Call to_asgi() again for another.")
        async with contextlib.AsyncExitStack() as stack:
            folder = make_run_folder()
            stack.enter_context(mark_in_use(folder))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            deployment = lay_out(application, {}, folder, is_test=True).deployment
            sockets = {name: paths[:1] for name, paths in deployment.sockets.items()}
            workers = dict.fromkeys(sockets, 1)
            deployment = dataclasses.replace(deployment, sockets=sockets, workers=workers)
            for runner in application.runners:
                for name, value in application.environment(runner.name).items():
                    os.environ[name] = value
                    stack.callback(os.environ.pop, name, None)
            await asyncio.to_thread(run_deployment_hooks, application.runners)
            for runner in reversed(application.runners):
                await stack.enter_async_context(_worker_thread(runner, deployment))
            api = ApiServer(application, 1, deployment)
            await stack.enter_async_context(api.router.running())
            for pool in api.request_path.pools.values():
                await pool.all_connected.wait()
            self._api = api
            try:
                yield
            finally:
                self._api = None


@contextlib.asynccontextmanager
async def _worker_thread(runner: RunnerDescription, deployment: Deployment) -> AsyncIterator[None]:
    worker = Worker(runner, 1, deployment)
    started: Future[None] = Future()

    def run() -> None:
        try:
            with listen_unix(deployment.sockets[runner.name][0]) as listener:
                worker.run(listener, lambda: started.set_result(None))
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=run, name=runner.name, daemon=True)
    thread.start()
    await asyncio.wrap_future(started)
    try:
        yield
    finally:
        worker.stop()
        await asyncio.to_thread(thread.join)
