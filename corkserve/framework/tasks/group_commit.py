"""Lets many writes share the one wait for the disk."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Of a group, so that a write that is too large for the disk's free room fails few others.
_MOST_BYTES = 4 * 1024 * 1024


class GroupCommit(Generic[Item, Result]):
    """The items that come while one group is being written make the next. Nothing else waits."""

    def __init__(self, write: Callable[[list[Item]], Awaitable[list[Result]]]) -> None:
        self._write = write
        self._waiting: deque[tuple[Item, int, asyncio.Future[Result]]] = deque()
        self._writing: asyncio.Task[None] | None = None

    async def add(self, item: Item, size_bytes: int) -> Result:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, size_bytes, future))
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write_all())
        return await asyncio.shield(future)

    async def _write_all(self) -> None:
        waiting = self._waiting
        while waiting:
            items: list[Item] = []
            futures, total_bytes = [], 0
            while waiting and (not items or total_bytes + waiting[0][1] <= _MOST_BYTES):
                item, size_bytes, future = waiting.popleft()
                items.append(item)
                futures.append(future)
                total_bytes += size_bytes
            try:
                results = await self._write(items)
            except Exception as error:
                for future in futures:
                    future.set_exception(error)
            else:
                for future, result in zip(futures, results, strict=True):
                    future.set_result(result)
