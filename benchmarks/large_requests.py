"""Whether time and memory grow linearly with a request's size, up to ten times a usual one."""

import asyncio
import contextlib
import json
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import uvloop

from benchmarks.tables import markdown, number

_APPS = Path(__file__).with_name("apps")
_REPEATS = 5
_JSON = "application/json"
_Line = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _Case(NamedTuple):
    usual: int
    # For a size: the requests to send at once, and the answer to each.
    make: Callable[[int], tuple[list[bytes], Any]]
    is_held: bool = False  # The model waits until all have been accepted.


def _request(path: str, body: bytes, content_type: str = _JSON) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def _texts(path: str, count: int) -> bytes:
    return _request(path, json.dumps({"texts": ["a" * 200] * count}).encode())


def _bytes(count: int) -> tuple[list[bytes], int]:
    return [_request("/body", bytes(count), "application/octet-stream")], count


def _form(count: int) -> bytes:
    part = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n%b\r\n'
    body = part % (b"a" * 20_000) * count + b"--b--\r\n"
    return _request("/parts", body, "multipart/form-data; boundary=b")


_CASES = {
    "rows of 200 characters": _Case(10_000, lambda n: ([_texts("/rows", n)], [200] * n)),
    "body bytes": _Case(10_000_000, _bytes),
    "body bytes, near the limit": _Case(24_000_000, _bytes),
    "multipart parts of 20 kB": _Case(100, lambda n: ([_form(n)], n)),
    "queued requests": _Case(500, lambda n: ([_texts("/queued", 1)] * n, [200]), is_held=True),
}


def run() -> dict[str, Any]:
    return uvloop.run(_run())


async def _run() -> dict[str, Any]:
    rows = []
    for name, case in _CASES.items():
        # A server for each case, and the smaller size first, since freed memory is kept for reuse.
        with _serve() as (port, processes):
            await _time(port, case, 1)
            resting_mb = _memory_mb(processes, "VmRSS")
            for size in (case.usual, 10 * case.usual):
                times_s = [await _time(port, case, size)]
                added_mb = _memory_mb(processes, "VmHWM") - resting_mb
                times_s += [await _time(port, case, size) for _ in range(_REPEATS - 1)]
                time_ms = 1000 * statistics.median(times_s)
                rows.append({"case": name, "size": size, "ms": time_ms, "mb": added_mb})
    return {"repeats": _REPEATS, "rows": rows}


def table(stored: dict[str, Any]) -> str:
    rows = stored["rows"]
    lines = [
        [
            usual["case"],
            f"{usual['size']:,} → {large['size']:,}",
            *(
                f"{number(usual[key])} → {number(large[key])} ({large[key] / usual[key]:.1f}x)"
                for key in ("ms", "mb")
            ),
        ]
        for usual, large in zip(rows[::2], rows[1::2], strict=True)
    ]
    text = markdown(["What grows", "Size", "Time, ms", "Added memory, MB"], lines)
    return f"{text}\n\nTimes are medians of {stored['repeats']} runs on {stored['machine']}."


async def _time(port: int, case: _Case, size: int) -> float:
    """Seconds from the first byte sent to the last answer, on connections opened beforehand."""
    requests, expected = case.make(size)
    control, *lines = [
        await asyncio.open_connection("127.0.0.1", port) for _ in range(len(requests) + 1)
    ]
    await _set_gate(control, False)
    began_s = time.perf_counter()
    for (_, writer), request in zip(lines, requests, strict=True):
        writer.write(request)
    if case.is_held:
        await _set_gate(control, True)  # Sent last, so the server reads it last.
    bodies = [await _answer(reader) for reader, _ in lines]
    elapsed_s = time.perf_counter() - began_s
    for _, writer in (control, *lines):
        writer.close()
    if wrong := [body for body in bodies if json.loads(body) != expected]:
        raise RuntimeError(f"A wrong answer, so the timing means nothing: {wrong[0][:200]!r}")
    return elapsed_s


async def _set_gate(line: _Line, is_open: bool) -> None:
    line[1].write(_request("/gate", json.dumps({"is_open": is_open}).encode()))
    await _answer(line[0])


async def _answer(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readuntil(b"\r\n\r\n")
    return await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))


def _memory_mb(processes: list[psutil.Process], field: str) -> float:
    texts = [Path(f"/proc/{process.pid}/status").read_text() for process in processes]
    return sum(int(re.findall(rf"{field}:\s*(\d+)", text)[0]) for text in texts) * 1024 / 1e6


@contextlib.contextmanager
def _serve() -> Iterator[tuple[int, list[psutil.Process]]]:
    command = [sys.executable, "-m", "corkserve", "serve", "large_requests_app.py"]
    command += ["--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(
        command, cwd=_APPS, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            log = ""
            for line in server.stdout or ():
                log += line
                if found := re.search(r"Serving on \S+:(\d+)", line):
                    yield int(found[1]), psutil.Process(server.pid).children()
                    return
            raise RuntimeError(f"The server did not start:\n{log}")
        finally:
            server.send_signal(signal.SIGINT)
