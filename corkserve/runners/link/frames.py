"""One end of a link: messages in, messages out, over any stream socket.

A frame is an 8-byte little-endian word, then that many bytes. If the word's top bit is set, they
are a raw buffer for a message that follows. Otherwise they are a msgpack list of messages: all that
were sent in one turn of the event loop, so a batch of replies costs one write.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
from collections.abc import Sequence
from typing import cast

import msgspec

from corkserve.runners.link.messages import Message
from corkserve.runners.link.payload import Buffer

_WORD = struct.Struct("<Q")
_IS_RAW = 1 << 63
_READ_BYTES = 64 * 1024
# Room for a few images, so that a tensor crosses in one write and not in turns with the reader.
_SOCKET_BUFFER_BYTES = 4 * 1024 * 1024

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Message]).decode


class Link(asyncio.BufferedProtocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._outbox: list[Message] = []
        self._inbox = memoryview(bytearray(_READ_BYTES))
        self._inbox_bytes = 0
        # A frame that is read straight into memory of its own, and what is still missing of it.
        self._large = bytearray()
        self._large_is_raw = False
        self._missing: memoryview | None = None
        self._buffers: list[Buffer] = []

    def on_messages(self, messages: list[Message]) -> None:
        raise NotImplementedError

    @property
    def is_open(self) -> bool:
        return self._transport is not None

    @property
    def is_mid_frame(self) -> bool:
        return self._missing is not None or bool(self._inbox_bytes or self._buffers)

    def take_buffers(self, count: int) -> Sequence[Buffer]:
        """Must be called for each message that has buffers, in order."""
        taken = self._buffers[:count]
        del self._buffers[:count]
        return taken

    def send(self, message: Message, buffers: Sequence[Buffer] = ()) -> None:
        if self._transport is None:
            return
        self._outbox.append(message)
        if buffers:
            for buffer in buffers:
                self._transport.writelines((_WORD.pack(len(buffer) | _IS_RAW), buffer))
            self.flush()
        elif len(self._outbox) == 1:
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and self._transport is not None and not self._transport.is_closing():
            body = _encode(messages)
            self._transport.writelines((_WORD.pack(len(body)), body))

    def close(self) -> None:
        if self._transport is not None:
            self.flush()
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        with contextlib.suppress(OSError):  # Some systems refuse a size that others would cap.
            transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox[self._inbox_bytes :] if self._missing is None else self._missing

    def buffer_updated(self, nbytes: int) -> None:
        if self._missing is None:
            self._read_frames(self._inbox_bytes + nbytes)
        elif nbytes < len(self._missing):
            self._missing = self._missing[nbytes:]
        else:
            frame, self._large, self._missing = self._large, bytearray(), None
            if self._large_is_raw:
                self._buffers.append(frame)
            else:
                self.on_messages(_decode(frame))

    def _read_frames(self, end: int) -> None:
        inbox, start = self._inbox, 0
        while end - start >= _WORD.size:
            (word,) = _WORD.unpack_from(inbox, start)
            start += _WORD.size
            size, is_raw = word & ~_IS_RAW, word >= _IS_RAW
            if start + size > end:
                self._large, self._large_is_raw = bytearray(size), is_raw
                self._large[: end - start] = inbox[start:end]
                self._missing = memoryview(self._large)[end - start :]
                start = end
            elif is_raw:
                self._buffers.append(bytearray(inbox[start : start + size]))
                start += size
            else:
                self.on_messages(_decode(inbox[start : start + size]))
                start += size
        self._inbox_bytes = end - start
        if start < end:  # Part of the next frame's word.
            inbox[: end - start] = bytes(inbox[start:end])
