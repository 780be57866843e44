"""One end of an RPC connection, which sends and receives messages over any stream socket.

A frame is an 8-byte little-endian word, then its body. The word's top byte is the frame's kind, and
the rest is its length. Most are a msgpack list of messages: all that were sent in one turn of the
event loop, so a batch of replies costs one write. The others bring a later message's raw buffers.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

import msgspec

from corkserve.exceptions import Overloaded
from corkserve.runners.rpc.heartbeat import Heartbeat
from corkserve.runners.rpc.messages import Message
from corkserve.runners.rpc.payload import Buffer
from corkserve.runners.rpc.shared_memory import RingBuffer, map_ring

_WORD = struct.Struct("<Q")
_KIND_SHIFT = 56
_LENGTH_MASK = (1 << _KIND_SHIFT) - 1
_MESSAGES = 0
_BUFFER = 1
_RING_OFFER = 2  # A ring's address. The other end accepts it with a `_RING_FREED` of 0.
_RING_BUFFER = 3  # Two words: a buffer's start in the ring, and its length.
_RING_FREED = 4  # A word: how many buffers have been copied out.
_PLACE = struct.Struct("<QQ")
_RING_MIN_BYTES = 64 * 1024
# A few images wake the other end once, and form one batch. With more it would idle meanwhile.
_MOST_WAITING_BYTES = 2 * 1024 * 1024
_READ_BYTES = 64 * 1024
# Room for a few images, so that a tensor crosses in one write, with no wait for the reader.
_SOCKET_BUFFER_BYTES = 4 * 1024 * 1024

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Message]).decode

_NO_MEMORY = bytearray()  # Stands for a buffer that did not fit in memory.
_open_descriptors: set[int] = set()


def _drop_connections_in_child() -> None:
    """A forked child would keep its parent's connections open, and so hide the parent's death."""
    nothing = os.open(os.devnull, os.O_RDWR)
    while _open_descriptors:  # Replaced, not closed, since their objects will close them later.
        os.dup2(nothing, _open_descriptors.pop(), inheritable=False)
    os.close(nothing)


os.register_at_fork(after_in_child=_drop_connections_in_child)


class RpcProtocol(asyncio.BufferedProtocol):
    """Turns messages into frames and back. Subclasses handle them in `on_messages`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self.peer = ""  # The other end's address, once it is connected.
        self._outbox: list[Message] = []
        self._buffer_frames: list[Buffer] = []  # Of the messages in the outbox.
        self._waiting_bytes = 0  # Of those buffers, in the ring.
        self._inbox = memoryview(bytearray(_READ_BYTES))
        self._inbox_bytes = 0
        # A frame that is read straight into memory of its own, and what is still missing of it.
        self._large = bytearray()
        self._large_kind = _MESSAGES
        self._missing: memoryview | None = None
        self._skipped_bytes = 0  # What is still to come of a buffer that there is no memory for.
        self._descriptor = -1
        self._buffers: list[Buffer] = []
        self._is_local = self._may_offer_ring = False
        self._own_ring: RingBuffer | None = None
        self._their_ring: memoryview | None = None
        self._copied_out = 0
        self.heartbeat: Heartbeat | None = None  # Only between hosts.
        self.read_count = 0  # The heartbeat takes any read as a sign of life.

    def start_heartbeat(self, timeout_s: float) -> None:
        self.heartbeat = Heartbeat(self, timeout_s)

    def on_messages(self, messages: list[Message]) -> None:
        raise NotImplementedError

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    @property
    def is_mid_frame(self) -> bool:
        return self._missing is not None or bool(
            self._inbox_bytes or self._buffers or self._skipped_bytes
        )

    def take_buffers(self, count: int) -> Sequence[Buffer]:
        """Call this for each message that has buffers, in order.

        Raises `Overloaded` if one did not fit in memory, which should fail only that message.
        """
        taken = self._buffers[:count]
        del self._buffers[:count]
        for buffer in taken:
            if buffer is _NO_MEMORY:
                raise no_memory()
        return taken

    def send(self, message: Message, buffers: Sequence[Buffer] = ()) -> None:
        if self._transport is None:
            return
        self._outbox.append(message)
        if buffers and not self._add_buffers(buffers):
            self.flush()
        elif len(self._outbox) == 1:
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        messages, self._outbox = self._outbox, []
        before: Sequence[Buffer] = ()
        if self._buffer_frames:
            before, self._buffer_frames, self._waiting_bytes = self._buffer_frames, [], 0
        if messages and self._transport is not None and not self._transport.is_closing():
            body = _encode(messages)
            if self._copied_out:
                before = (*_frame(_RING_FREED, _WORD.pack(self._copied_out)), *before)
                self._copied_out = 0
            self._transport.writelines((*before, _WORD.pack(len(body)), body))

    def close(self) -> None:
        if self._transport is not None:
            self.flush()
            self._transport.close()

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.peer = str(transport.get_extra_info("peername"))
        own_socket = transport.get_extra_info("socket")
        self._descriptor = own_socket.fileno()
        _open_descriptors.add(self._descriptor)
        self._is_local = self._may_offer_ring = own_socket.family == socket.AF_UNIX
        if self._is_local:  # TCP sizes its own buffers, unless it is told a size.
            with contextlib.suppress(OSError):  # Some systems refuse a size that others would cap.
                own_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        _open_descriptors.discard(self._descriptor)
        if self._own_ring is not None:
            self._own_ring.close()
        self._transport = self._own_ring = self._their_ring = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox[self._inbox_bytes :] if self._missing is None else self._missing

    def buffer_updated(self, nbytes: int) -> None:
        self.read_count += 1
        if self._missing is None:
            self._read_frames(self._inbox_bytes + nbytes)
        elif nbytes < len(self._missing):
            self._missing = self._missing[nbytes:]
        else:
            frame, self._large, self._missing = self._large, bytearray(), None
            self._on_frame(self._large_kind, frame)

    def _add_buffers(self, buffers: Sequence[Buffer]) -> bool:
        """Whether their frames can wait for the turn's end. Only a copy in the ring stays as is."""
        frames, can_wait = self._buffer_frames, True
        for buffer in buffers:
            if len(buffer) >= _RING_MIN_BYTES:
                ring = self._own_ring
                if ring is not None and ring.is_mapped and (start := ring.put(buffer)) is not None:
                    frames += _frame(_RING_BUFFER, _PLACE.pack(start, len(buffer)))
                    self._waiting_bytes += len(buffer)
                    continue
                if self._may_offer_ring:
                    self._may_offer_ring = False
                    with contextlib.suppress(OSError, AttributeError):
                        self._own_ring = RingBuffer()
                        frames += _frame(_RING_OFFER, self._own_ring.address())
            frames += _frame(_BUFFER, buffer)
            can_wait = False
        return can_wait and self._waiting_bytes < _MOST_WAITING_BYTES

    def _read_frames(self, end: int) -> None:
        inbox, start = self._inbox, 0
        if self._skipped_bytes:
            start = min(self._skipped_bytes, end)
            self._skipped_bytes -= start
        while end - start >= _WORD.size:
            (word,) = _WORD.unpack_from(inbox, start)
            start += _WORD.size
            size, kind = word & _LENGTH_MASK, word >> _KIND_SHIFT
            if start + size > end:
                self._begin_large(kind, size, inbox[start:end])
                start = end
            elif kind == _MESSAGES:
                self.on_messages(_decode(inbox[start : start + size]))
                start += size
            else:
                self._on_frame(kind, bytearray(inbox[start : start + size]))
                start += size
        self._inbox_bytes = end - start
        if start < end:  # Part of the next frame's word.
            inbox[: end - start] = bytes(inbox[start:end])

    def _begin_large(self, kind: int, size: int, beginning: memoryview) -> None:
        try:
            self._large, self._large_kind = bytearray(size), kind
        except MemoryError:
            if kind != _BUFFER:
                raise
            self._buffers.append(_NO_MEMORY)
            self._skipped_bytes = size - len(beginning)
        else:
            self._large[: len(beginning)] = beginning
            self._missing = memoryview(self._large)[len(beginning) :]

    def _on_frame(self, kind: int, frame: bytearray) -> None:
        if kind == _MESSAGES:
            self.on_messages(_decode(frame))
        elif kind == _BUFFER:
            self._buffers.append(frame)
        elif kind == _RING_BUFFER and self._their_ring is not None:
            start, size = _PLACE.unpack(frame)
            try:
                self._buffers.append(bytearray(self._their_ring[start : start + size]))
            except MemoryError:
                self._buffers.append(_NO_MEMORY)
            self._copied_out += 1
        elif kind == _RING_FREED and self._own_ring is not None:
            self._own_ring.free(*_WORD.unpack(frame))
        elif kind == _RING_OFFER:
            if self._is_local and self._transport is not None and not self._transport.is_closing():
                self._their_ring = map_ring(bytes(frame))
                if self._their_ring is not None:
                    self._transport.writelines(_frame(_RING_FREED, _WORD.pack(0)))
        else:
            raise ValueError(f"A connection was sent a frame of kind {kind}, which it cannot take.")


P = TypeVar("P", bound=RpcProtocol)


async def attach(protocol: P, connect: Callable[..., Awaitable[object]], **where: Any) -> P:
    """Gives it a local socket's transport. `connect` is a method of the loop."""
    connecting = asyncio.ensure_future(connect(lambda: protocol, **where))
    try:
        # If it were cancelled, uvloop would close the transport and not tell the protocol.
        await asyncio.shield(connecting)
    except asyncio.CancelledError:
        await asyncio.gather(connecting, return_exceptions=True)
        protocol.abort()
        raise
    return protocol


def no_memory() -> Overloaded:
    text = "The server has too little memory for a request or a result of this size. Send less."
    return Overloaded(text, reason="out_of_memory")


def _frame(kind: int, body: Buffer) -> tuple[Buffer, Buffer]:
    return _WORD.pack(kind << _KIND_SHIFT | len(body)), body
