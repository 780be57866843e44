"""A load generator light enough to share two cores with the server that it measures.

It is one thread on plain sockets. Event loops round their timers to a millisecond, so it waits in
`select`, which does not. Replies are only stored while the clock runs; callers check them after.
A call is timed from when it was due, so a late generator counts against the figure, never for it.
"""

import contextlib
import gc
import math
import random
import select
import selectors
import socket
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter

import httptools

MAX_CONNECTIONS = 2000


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


def poisson(rate: float, seconds: float, seed: int) -> list[float]:
    """The arrival times of a Poisson process."""
    rng = random.Random(seed)
    times = [0.0]
    while (due_s := times[-1] + rng.expovariate(rate)) < seconds:
        times.append(due_s)
    return times[1:]


def open_loop(
    port: int, schedule: Iterable[tuple[float, bytes]], *, connections: int, patience_s: float
) -> list[Call]:
    """Send each request at its time, whatever has become of the earlier ones."""
    calls = [Call(request, due_s) for due_s, request in schedule]
    with _pool(port, connections) as pool:
        for call in calls:
            while (wait_s := call.due_s - pool.now()) > 0:
                pool.poll(wait_s)
            pool.send(call)
        give_up_s = pool.now() + patience_s
        while pool.in_flight and (wait_s := give_up_s - pool.now()) > 0:
            pool.poll(wait_s)
    return calls


def closed_loop(
    port: int,
    requests: Iterable[bytes],
    *,
    callers: int,
    seconds: float = math.inf,
    patience_s: float = 60,
) -> list[Call]:
    """Have each caller send again once answered, until the requests or the seconds run out."""
    calls: list[Call] = []
    unsent = iter(requests)
    with _pool(port, callers) as pool:
        due: Sequence[float] = [0.0] * callers
        while True:
            for due_s in due:
                if due_s < seconds and (request := next(unsent, None)) is not None:
                    calls.append(Call(request, due_s))
                    pool.send(calls[-1])
            if not pool.in_flight or pool.now() > calls[-1].due_s + patience_s:
                return calls
            due = [call.done_s for call in pool.poll(patience_s)]


class _Connection:
    """A keep-alive socket, and the callbacks of its HTTP parser."""

    def __init__(self, port: int) -> None:
        self.socket = socket.socket()
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        self.socket.connect_ex(("127.0.0.1", port))
        self.parser = httptools.HttpResponseParser(self)
        self.call: Call | None = None
        self.unsent = memoryview(b"")
        self.events = selectors.EVENT_READ
        self.reusable = True

    def on_body(self, chunk: bytes) -> None:
        if self.call:
            self.call.body += chunk

    def on_message_complete(self) -> None:
        self.reusable = self.parser.should_keep_alive()
        if self.call:
            self.call.status = self.parser.get_status_code()


class _Pool:
    def __init__(self, port: int) -> None:
        self.port = port
        self.selector = selectors.DefaultSelector()
        self.idle: deque[_Connection] = deque()
        self.ended: list[Call] = []
        self.in_flight = 0
        self.epoch = perf_counter()

    def now(self) -> float:
        return perf_counter() - self.epoch

    def connect(self) -> None:
        connection = _Connection(self.port)
        self.selector.register(connection.socket, connection.events, connection)
        self.idle.append(connection)

    def send(self, call: Call) -> None:
        if not self.idle:
            if self.in_flight >= MAX_CONNECTIONS:
                return  # The server is far behind; the call counts as unanswered.
            self.connect()
        connection = self.idle.popleft()
        connection.call, connection.unsent = call, memoryview(call.request)
        self.in_flight += 1
        call.sent_s = self.now()
        self._write(connection)

    def poll(self, timeout_s: float) -> list[Call]:
        """Wait for the sockets, and return the calls that have ended since the last poll."""
        if not self.ended:
            select.select([self.selector], [], [], timeout_s)
        for key, events in self.selector.select(0):
            if events & selectors.EVENT_READ:
                self._read(key.data)
            else:
                self._write(key.data)
        ended, self.ended = self.ended, []
        return ended

    def _write(self, connection: _Connection) -> None:
        try:
            connection.unsent = connection.unsent[connection.socket.send(connection.unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            self._drop(connection)
            return
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.unsent else 0)
        if events != connection.events:
            connection.events = events
            self.selector.modify(connection.socket, events, connection)

    def _read(self, connection: _Connection) -> None:
        try:
            data = connection.socket.recv(65536)
        except OSError:
            data = b""
        connection.parser.feed_data(data)
        if not data or not connection.reusable:
            self._drop(connection)
        elif connection.call and connection.call.status:
            self._end(connection, connection.call)
            self.idle.append(connection)

    def _end(self, connection: _Connection, call: Call) -> None:
        call.done_s = self.now()
        connection.call = None
        self.in_flight -= 1
        self.ended.append(call)

    def _drop(self, connection: _Connection) -> None:
        if connection.call:
            self._end(connection, connection.call)
        else:
            self.idle.remove(connection)
        self.selector.unregister(connection.socket)
        connection.socket.close()


@contextlib.contextmanager
def _pool(port: int, connections: int) -> Iterator[_Pool]:
    pool = _Pool(port)
    gc.disable()  # A collection would stall the schedule for milliseconds.
    try:
        for _ in range(connections):
            pool.connect()
        pool.poll(connections * 0.0003)  # Time for the server to accept them.
        pool.epoch = perf_counter()
        yield pool
    finally:
        gc.enable()
        for key in list(pool.selector.get_map().values()):
            key.data.socket.close()
        pool.selector.close()
