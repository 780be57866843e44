"""Mounted apps, as a worker runs them: beside the instance, on the loop of its async methods.

A request goes to an internal generator, whose items are the ASGI messages that the app sends.
An HTTP body comes whole with the request. A WebSocket's messages are asked for one at a time, so a
client cannot send faster than the app reads.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from corkserve.exceptions import ConfigurationError
from corkserve.framework.context_variables import set_variables
from corkserve.framework.scopes import restore_scope
from corkserve.framework.web import NEEDS_ONE_WORKER, Mount
from corkserve.runners.description import MethodDescription, RunnerDescription
from corkserve.runners.worker.batch import current_batch
from corkserve.runners.worker.current import CurrentWorker, current_worker

MOUNT_METHOD = "__asgi__"
WANTS_MESSAGE = "corkserve.receive"
_ASGI = {"version": "3.0", "spec_version": "2.3"}

Message = dict[str, Any]


def with_mounts(runner: RunnerDescription, mounts: Sequence[Mount]) -> RunnerDescription:
    """`runner`, able to serve `mounts`. Their lifespans run inside those of its own hooks."""
    if not mounts:
        return runner
    hosts: weakref.WeakKeyDictionary[CurrentWorker, _Host] = weakref.WeakKeyDictionary()

    def host() -> _Host:
        worker = current_worker()
        assert worker is not None
        return hosts.get(worker) or hosts.setdefault(worker, _Host(mounts))

    tunnel = MethodDescription(MOUNT_METHOD, lambda _: host().serve, True, True, is_internal=True)
    if any(inspect.getattr_static(each.app, NEEDS_ONE_WORKER, False) for each in mounts):
        tunnel = dataclasses.replace(tunnel, uses_one_worker=True)
    return dataclasses.replace(
        runner,
        methods={**runner.methods, MOUNT_METHOD: tunnel},
        on_startup=[*runner.on_startup, lambda _: host().start()],
        on_shutdown=[lambda _: host().stop(), *runner.on_shutdown],
    )


class _Host:
    def __init__(self, mounts: Sequence[Mount]) -> None:
        self._mounts = mounts
        self._state: dict[str, Any] = {}
        self._lifespans = contextlib.AsyncExitStack()

    async def start(self) -> None:
        for mount in {id(each.app): each for each in self._mounts}.values():
            await self._lifespans.enter_async_context(_lifespan(mount, self._state))

    async def stop(self) -> None:
        await self._lifespans.aclose()

    async def serve(
        self, index: int, scope: Mapping[str, Any], body: bytes
    ) -> AsyncIterator[Message]:
        batch = current_batch.get()
        assert batch is not None
        scope = {**restore_scope(scope), "asgi": _ASGI}
        scope["state"] = self._state | scope["state"]
        is_http = scope["type"] == "http"
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        batch.inbox.put_nowait(
            {"type": "http.request", "body": body} if is_http else {"type": "websocket.connect"}
        )
        is_asked = is_over = False

        async def receive() -> Any:
            nonlocal is_asked
            if batch.inbox.empty() and is_over:
                return {"type": "http.disconnect"}
            if batch.inbox.empty() and not (is_http or is_asked):
                is_asked = True  # Stays so if this wait is cancelled, as by a timeout.
                outbox.put_nowait({"type": WANTS_MESSAGE})
            message = await batch.inbox.get()
            is_asked = False
            return message

        async def send(message: Message) -> None:
            nonlocal is_over
            outbox.put_nowait(dict(message))
            if message["type"] == "http.response.body" and not message.get("more_body"):
                is_over = True
                batch.inbox.put_nowait({"type": "http.disconnect"})
            await outbox.join()

        set_variables(scope)
        task = asyncio.ensure_future(self._mounts[index].app(scope, receive, send))
        task.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while (message := await outbox.get()) is not None:
                yield message
                outbox.task_done()
            task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])


@contextlib.asynccontextmanager
async def _lifespan(mount: Mount, state: dict[str, Any]) -> AsyncIterator[None]:
    """An app that raises or returns without a word has no lifespan, as the ASGI spec says."""
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    outbox: asyncio.Queue[Message] = asyncio.Queue()

    async def run() -> None:
        scope = {"type": "lifespan", "asgi": _ASGI, "state": state}
        with contextlib.suppress(Exception):  # One that has a lifespan has reported the error.
            await mount.app(scope, inbox.get, outbox.put)

    async def announce(event: str) -> None:
        if task.done():
            return
        inbox.put_nowait({"type": f"lifespan.{event}"})
        answer = await outbox.get()
        if answer["type"].endswith(".failed"):
            where, why = mount.path or "/", answer.get("message", "")
            raise ConfigurationError(f"The {event} of the app mounted at {where} failed:\n{why}")

    task = asyncio.create_task(run())
    task.add_done_callback(lambda _: outbox.put_nowait({"type": "none"}))
    await announce("startup")
    try:
        yield
    finally:
        await announce("shutdown")
