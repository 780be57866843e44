"""The supervisor's sockets for revisions and rollouts."""

import asyncio
import contextlib

import pytest

from corkserve.runners.processes.run_folder import RunFolder
from corkserve.runners.revisions.messages import LOST, ask
from corkserve.runners.revisions.server import ChannelServer


class Echo(ChannelServer):
    async def _answer(self, channel):
        while True:
            channel.send(await channel.receive())


def test_closing_ends_its_connections_and_leaves_the_socket_to_the_run_folder():
    """From Python 3.13, asyncio would delete it, and the run folder would take that for damage."""

    async def main(folder):
        server, path = Echo(folder, "echo.sock"), folder.path / "echo.sock"
        await server.open()
        with contextlib.closing(await ask(path, "hello")) as channel:
            assert await channel.receive() == "hello"
            server.close()
            with pytest.raises(LOST):
                await channel.receive()
        with pytest.raises(LOST):
            await ask(path, "late")

    with contextlib.closing(RunFolder()) as folder:
        asyncio.run(main(folder))
