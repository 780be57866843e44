"""What a server's processes say about revisions. Each connection opens with one request."""

from __future__ import annotations

import asyncio
import pickle
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from corkserve.runners.processes.plan import ProcessPlan

SOCKET = "revise.sock"  # The supervisor's, in the run folder.
SWITCHED, DRAINED = "switched", "drained"
LOST = (asyncio.IncompleteReadError, ConnectionError)


class Follow(NamedTuple):
    """Asks for each revision, from the current one. The reply to each is SWITCHED, then DRAINED.

    The follower is itself sent SWITCHED once all have.
    """


class Start(NamedTuple):
    """Starts workers. Unless they are published by then, they stop when the connection closes."""

    workers: list[ProcessPlan]


class NotStarted(NamedTuple):
    """The answer to a `Start` that failed. Otherwise it is None."""

    text: str
    socket_path: str | None  # Of the worker at fault, if one is.


class Publish(NamedTuple):
    """Answered with SWITCHED once all callers have, and DRAINED once old workers have ended."""

    revision: bytes
    sockets: frozenset[str]  # Those of all its workers.


class Channel(NamedTuple):
    """Carries pickles through a socket in the run folder, which only this user can enter."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, message: object) -> None:
        if not self.writer.is_closing():
            data = pickle.dumps(message)
            self.writer.write(len(data).to_bytes(8, "little") + data)

    async def receive(self) -> Any:
        """Raises one of `LOST` if the other end has closed."""
        size_bytes = int.from_bytes(await self.reader.readexactly(8), "little")
        return pickle.loads(await self.reader.readexactly(size_bytes))

    def close(self) -> None:
        self.writer.close()


async def serve(listener: socket.socket, accept: Callable[..., Any]) -> asyncio.Server:
    """The socket's file is the run folder's, which takes one that is missing for damage."""
    options: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}
    return await asyncio.start_unix_server(accept, sock=listener, **options)


async def ask(path: Path, request: object) -> Channel:
    channel = Channel(*await asyncio.open_unix_connection(path))
    channel.send(request)
    return channel
