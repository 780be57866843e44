"""The supervisor's part: it keeps the current revision, and starts and stops its workers."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence

from corkserve.configuration.settings import ServerSettings
from corkserve.exceptions import CorkserveException
from corkserve.runners.processes.launcher import StartFailure
from corkserve.runners.processes.plan import ProcessPlan
from corkserve.runners.processes.run_folder import RunFolder
from corkserve.runners.processes.supervised_process import HOOKS_S, SupervisedProcess, start_all
from corkserve.runners.revisions.messages import (
    DRAINED,
    LOST,
    SOCKET,
    SWITCHED,
    Channel,
    NotStarted,
    Publish,
    Start,
)
from corkserve.runners.revisions.server import ChannelServer


class RevisionKeeper(ChannelServer):
    """Answers the requests in `messages`."""

    def __init__(
        self,
        revision: bytes,
        settings: ServerSettings,
        folder: RunFolder,
        add: Callable[[ProcessPlan], SupervisedProcess],
        remove: Callable[[SupervisedProcess], None],
    ) -> None:
        """`add` and `remove` change the supervisor's processes, and neither start nor stop one."""
        super().__init__(folder, SOCKET)
        self._current = 0, revision
        self._settings = settings
        self.add, self._remove = add, remove
        self._workers: dict[str | None, SupervisedProcess] = {}  # By socket.
        self._published: frozenset[str] = frozenset()
        # The last revision that each follower has switched to, and the last that it has drained.
        self._followers: dict[Channel, Counter[str]] = {}
        self._progress = asyncio.Condition()

    async def switch_to(self, revision: bytes) -> int:
        """Returns its number, once every follower has it."""
        number = self._current[0] + 1
        self._current = number, revision
        for follower in self._followers:
            follower.send(self._current)
        await self._in_time(self.wait_until_all_have(SWITCHED, number))
        for follower in self._followers:
            follower.send(SWITCHED)
        return number

    async def wait_until_all_have(self, stage: str, number: int) -> None:
        async with self._progress:
            await self._progress.wait_for(
                lambda: all(reached[stage] >= number for reached in self._followers.values())
            )

    async def retire(self, workers: Sequence[SupervisedProcess]) -> None:
        timeout_s = self._settings.graceful_shutdown_s + HOOKS_S
        await asyncio.gather(*(worker.stop(timeout_s) for worker in workers))
        for worker in workers:
            self._remove(worker)

    async def _answer(self, channel: Channel) -> None:
        request = await channel.receive()
        if isinstance(request, Start):
            await self._start(request.workers, channel)
        elif isinstance(request, Publish):
            await self._publish(request, channel)
        else:
            await self._inform(channel)

    async def _start(self, plans: list[ProcessPlan], channel: Channel) -> None:
        async def start() -> None:
            try:
                for plan in plans:
                    self._workers[plan.socket_path] = self.add(plan)
                await start_all([self._workers[plan.socket_path] for plan in plans])
            except CorkserveException as error:
                path = error.socket_path if isinstance(error, StartFailure) else None
                channel.send(NotStarted(str(error), path))
            else:
                channel.send(None)

        starting = asyncio.create_task(start())
        try:
            with contextlib.suppress(*LOST):
                await channel.reader.read()
        finally:
            starting.cancel()
            await asyncio.wait([starting])
        await self._retire({plan.socket_path for plan in plans} - self._published)

    async def _publish(self, request: Publish, channel: Channel) -> None:
        dropped, self._published = self._published - request.sockets, request.sockets
        for path in dropped & self._workers.keys():
            self._workers[path].is_dropped = True
        number = await self.switch_to(request.revision)
        channel.send(SWITCHED)
        if dropped:
            await self._in_time(self.wait_until_all_have(DRAINED, number))
            await self._retire(dropped)
        channel.send(DRAINED)

    async def _inform(self, follower: Channel) -> None:
        reached = self._followers[follower] = Counter()
        follower.send(self._current)
        try:
            with contextlib.suppress(*LOST):
                while True:
                    stage, reached[stage] = await follower.receive()
                    await self._notify()
        finally:
            del self._followers[follower]
        await self._notify()

    async def _notify(self) -> None:
        async with self._progress:
            self._progress.notify_all()

    async def _in_time(self, wait: Awaitable[None]) -> None:
        """A follower that is hung holds a change up only until its requests have timed out."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait, self._settings.traffic.timeout_s)

    async def _retire(self, sockets: Iterable[str | None]) -> None:
        await self.retire([self._workers.pop(path) for path in sockets if path in self._workers])
