"""Cuts a streamed body into items, wherever the network happened to cut it."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator
from typing import Any

from corkserve.exceptions import RemoteException
from corkserve.framework.clients.replies import restore
from corkserve.framework.codecs import media
from corkserve.framework.codecs.schemas import Schema
from corkserve.framework.codecs.values import read_msgpack


class StreamReader:
    """corkserve frames each item. BentoML sends bare text, or JSON values back to back."""

    def __init__(self, content_type: str, schema: Schema) -> None:
        self._is_framed = media.media_type(content_type.encode()) == media.MSGPACK_FRAMES
        self._schema = schema
        self._bytes = bytearray()
        self._text = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")()

    def feed(self, data: bytes) -> Iterator[Any]:
        if self._is_framed:
            self._bytes += data
            yield from self._frames()
        elif self._schema.get("format") == "binary" or self._schema.get("type") == "file":
            yield data
        else:
            self._text += self._utf8.decode(data)
            yield from self._values()

    def _frames(self) -> Iterator[Any]:
        while (end := 4 + int.from_bytes(self._bytes[:4], "big")) <= len(self._bytes):
            frame = self._bytes[4:end]
            del self._bytes[:end]
            yield restore(read_msgpack(frame), self._schema)

    def _values(self) -> Iterator[Any]:
        is_unhinted = "type" not in self._schema and "anyOf" not in self._schema
        while text := self._text:
            is_prose = is_unhinted and not text.startswith(("{", "["))
            if is_prose or self._schema.get("type") == "string":
                self._text = ""
                yield text
                return
            try:
                value, end = json.JSONDecoder().raw_decode(text)
            except ValueError:
                return  # The rest of it has not come yet.
            self._text = text[end:].lstrip()
            yield restore(value, self._schema)

    def finish(self) -> None:
        if self._bytes or self._text or self._utf8.getstate()[0]:
            raise RemoteException("The stream ended in the middle of an item.")
