"""Keep-alive connections that carry one call at a time, and are opened as calls need them."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import cast

import httptools

from corkserve.tuning.load.wire import Address

_RECONNECT_PAUSE_S = 0.01  # Or a closed loop would spin on a server that has died.


@dataclass(slots=True)
class Call:
    """One request. Times are seconds since the load began; status 0 means that no reply came."""

    request: bytes
    due_s: float
    sent_s: float = math.inf
    done_s: float = math.inf
    status: int = 0
    body: bytes = b""

    @property
    def latency_ms(self) -> float:
        return (self.done_s - self.due_s) * 1000


class Pool:
    def __init__(self, address: Address, on_end: Callable[[Call], None], keep_bodies: bool) -> None:
        self.keep_bodies = keep_bodies
        self.in_flight = 0
        self.idle: deque[_Connection] = deque()
        self.open: set[_Connection] = set()
        self.epoch_s = perf_counter()
        self._address = address
        self._on_end = on_end
        self._connecting: set[asyncio.Task[None]] = set()
        self.is_closed = False

    def now_s(self) -> float:
        return perf_counter() - self.epoch_s

    async def fill(self, count: int, patience_s: float) -> None:
        """Open connections ahead of the load, then start the clock."""
        for _ in range(count):
            self._connect(None)
        if self._connecting:
            await asyncio.wait(self._connecting, timeout=patience_s)
        await asyncio.sleep(count * 0.0003)  # Time for the server to accept them.
        self.epoch_s = perf_counter()

    def send(self, call: Call) -> None:
        self.in_flight += 1
        call.sent_s = perf_counter() - self.epoch_s
        if self.idle:
            self.idle.popleft().send(call)
        else:
            self._connect(call)

    def end(self, call: Call) -> None:
        if not self.is_closed:
            call.done_s = perf_counter() - self.epoch_s
            self.in_flight -= 1
            self._on_end(call)

    async def close(self) -> None:
        self.is_closed = True
        for task in self._connecting:
            task.cancel()
        await asyncio.gather(*self._connecting, return_exceptions=True)
        for connection in list(self.open):
            connection.transport.abort()
        while self.open:
            await asyncio.sleep(0)

    def _connect(self, call: Call | None) -> None:
        task = asyncio.ensure_future(self._connect_and_send(call))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    async def _connect_and_send(self, call: Call | None) -> None:
        address = self._address
        try:
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: _Connection(self), address.host, address.port, ssl=address.tls
            )
        except OSError:
            connection = None
        if connection is None or connection not in self.open:
            if call is not None:
                await asyncio.sleep(_RECONNECT_PAUSE_S)
                self.end(call)
        elif call is None:
            self.idle.append(connection)
        else:
            connection.send(call)


class _Connection(asyncio.Protocol):
    """A socket, and the callbacks of its HTTP parser."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._parser = httptools.HttpResponseParser(self)
        self._call: Call | None = None
        self._chunks: list[bytes] = []
        self._status = 0  # Of a reply that has all arrived.
        self._is_reusable = True

    def send(self, call: Call) -> None:
        self._call = call
        self.transport.write(call.request)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._pool.open.add(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.abort()
            return
        if self._status and (call := self._call) is not None:
            call.status, self._status, self._call = self._status, 0, None
            if self._chunks:
                call.body, self._chunks = b"".join(self._chunks), []
            if self._is_reusable:
                self._pool.idle.append(self)
            else:
                self.transport.close()
            self._pool.end(call)

    def connection_lost(self, error: Exception | None) -> None:
        pool = self._pool
        pool.open.discard(self)
        if self._call is not None:
            pool.end(self._call)
        elif self in pool.idle:
            pool.idle.remove(self)

    def on_body(self, chunk: bytes) -> None:
        if self._pool.keep_bodies:
            self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status, self._is_reusable = status, self._parser.should_keep_alive()
