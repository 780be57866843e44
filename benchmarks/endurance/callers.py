"""Callers that tag every row, check every answer, and account for every request that they send."""

import asyncio
import json
import random
import socket
import struct
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import psutil

# The service's timeout, and some time for the reply to travel.
PATIENCE_S = 22.0
_HEAD = b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: %d"


@dataclass
class Tally:
    """Each request that is sent ends in exactly one of the other counts."""

    sent: int = 0
    right: int = 0
    wrong: int = 0
    unanswered: int = 0  # No reply in time, or a connection that the server dropped.
    reset: int = 0  # Dropped because the API server that held the connection was killed.
    abandoned: int = 0  # The caller left on purpose.
    errors: Counter[str] = field(default_factory=Counter)
    spans_s: list[tuple[float, float]] = field(default_factory=list)  # Of the right answers.

    def counts(self) -> dict[str, Any]:
        counts = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        ended = sum(counts.values()) - self.sent + self.errors.total()
        return {**counts, "errors": dict(self.errors), "unaccounted": self.sent - ended}


def expected(rows: list[str]) -> list[str]:
    return [row.upper()[::-1] for row in rows]


def make_rows(tag: int, rng: random.Random) -> list[str]:
    """Mostly one row. Some requests are split over batches and workers, and some rows are long."""
    draw = rng.random()
    count = 1 if draw < 0.7 else rng.randint(2, 8) if draw < 0.99 else rng.randint(65, 200)
    filler = "x" * (100_000 if count == 1 and rng.random() < 0.002 else rng.randrange(40))
    return [f"tag{tag}.{index}.{filler}" for index in range(count)]


class Callers:
    """Each sends again as soon as it is answered. Only the first `active` of them send."""

    def __init__(self, port: int, seed: int, leaving_share: float, patience_s: float = PATIENCE_S):
        self.tally = Tally()
        self.active = 0
        self._port = port
        self._rng = random.Random(seed)
        self._leaving_share = leaving_share
        self._patience_s = patience_s
        self._doomed_ports: set[int] = set()
        self._is_over = False
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, count: int) -> None:
        self._tasks = [asyncio.create_task(self._call(index)) for index in range(count)]

    async def stop(self) -> None:
        self._is_over = True
        await asyncio.gather(*self._tasks)

    def excuse(self, api_server: psutil.Process) -> None:
        """Note the connections that a stopped API server holds: they will die with it."""
        links = api_server.net_connections("tcp")
        self._doomed_ports |= {link.raddr.port for link in links if link.raddr}

    async def _call(self, index: int) -> None:
        while not self._is_over:
            if index >= self.active:
                await asyncio.sleep(0.05)
                continue
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
            port = writer.get_extra_info("sockname")[1]
            try:
                while not self._is_over and index < self.active and await self._ask(reader, writer):
                    pass
            except (OSError, asyncio.IncompleteReadError):
                if port in self._doomed_ports:
                    self.tally.reset += 1
                else:
                    self.tally.unanswered += 1
            finally:
                self._doomed_ports.discard(port)
                writer.close()

    async def _ask(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Whether the connection can be used again."""
        tally, rng = self.tally, self._rng
        tally.sent += 1
        rows = make_rows(tally.sent, rng)
        body = json.dumps({"rows": rows}).encode()
        request = _HEAD % len(body) + b"\r\n\r\n" + body
        if rng.random() < self._leaving_share:
            await self._leave(writer, request)
            return False
        sent_s = time.monotonic()
        writer.write(request)
        timer = asyncio.get_running_loop().call_later(
            self._patience_s, reader.set_exception, _NoReply()
        )
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].partition(b"\r")[0])
            reply = json.loads(await reader.readexactly(length))
        except _NoReply:
            tally.unanswered += 1
            return False
        finally:
            timer.cancel()
        if (status := int(head[9:12])) != 200:
            said = reply[0] if isinstance(reply, list) else reply
            tally.errors[f"{status} {said.get('reason') or said['error']}"] += 1
        elif reply == expected(rows):
            tally.right += 1
            tally.spans_s.append((sent_s, time.monotonic()))
        else:
            tally.wrong += 1
        return b"connection: close" not in head

    async def _leave(self, writer: asyncio.StreamWriter, request: bytes) -> None:
        """In mid-request or in mid-batch, with a reset or a clean close."""
        rng = self._rng
        self.tally.abandoned += 1
        if rng.random() < 0.5 and not writer.is_closing():
            linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        if not writer.is_closing():
            writer.write(request[: rng.randrange(len(request))] if rng.random() < 0.3 else request)
        await asyncio.sleep(rng.uniform(0, 0.01))


class _NoReply(Exception):
    pass
