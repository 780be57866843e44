"""One line for each request, written once for each turn of the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import sys

from corkserve.configuration.settings import AccessLogSettings
from corkserve.framework.codecs.base import Headers
from corkserve.observability.logs import line_prefix

_LONGEST_FIELD = 200


class AccessLog:
    def __init__(self, settings: AccessLogSettings, process_name: str) -> None:
        self._settings = settings
        self._process_name = process_name
        self._lines: list[str] = []

    def covers(self, path: str) -> bool:
        return not any(path == p or path.startswith(f"{p}/") for p in self._settings.skip_paths)

    def add(
        self,
        request: tuple[str, str, str, Headers],
        response: tuple[int, bytes, int],
        duration_s: float,
        request_id: int,
    ) -> None:
        address, method, path, headers = request
        status, content_type, body_bytes = response
        settings = self._settings
        # What a client wrote is quoted and escaped, so that it cannot pass for a field or a line.
        line = f"{address} {method} {path[:_LONGEST_FIELD]!a} {status} {duration_s * 1000:.1f}ms"
        if settings.request_content_type:
            line += f" request_type={_quoted(headers.get(b'content-type', b''))}"
        if settings.request_content_length:
            line += f" request_bytes={headers.get(b'content-length', b'-').strip().decode()}"
        if settings.response_content_type:
            line += f" response_type={_quoted(content_type)}"
        if settings.response_content_length:
            line += f" response_bytes={body_bytes}"
        self._lines.append(f"{line} id={request_id:016x}\n")
        if len(self._lines) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        lines, self._lines = self._lines, []
        prefix = line_prefix(self._process_name)
        with contextlib.suppress(OSError):  # A closed pipe must not stop the serving.
            sys.stderr.write(prefix + prefix.join(lines))


def _quoted(value: bytes) -> str:
    return repr(value[:_LONGEST_FIELD])[1:]
