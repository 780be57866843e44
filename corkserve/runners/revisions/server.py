"""A socket of the supervisor's, on which its other processes ask for changes."""

from __future__ import annotations

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any

from corkserve.runners.processes.run_folder import RunFolder
from corkserve.runners.revisions.messages import LOST, Channel, serve


class ChannelServer(ABC):
    """Answers each connection in a task of its own. `close` cancels every task that it has."""

    def __init__(self, folder: RunFolder, socket_name: str) -> None:
        self._folder, self._socket_name = folder, socket_name
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        async def answer(channel: Channel) -> None:
            with contextlib.closing(channel), contextlib.suppress(*LOST):
                await self._answer(channel)

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._spawn(answer(Channel(reader, writer)))

        listener = self._folder.listen(str(self._folder.path / self._socket_name))
        self._server = await serve(listener, accept)

    def close(self) -> None:
        self._server.close()
        for task in self._tasks:
            task.cancel()

    @abstractmethod
    async def _answer(self, channel: Channel) -> None:
        """It may raise one of `LOST`. The channel is closed afterwards."""

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
