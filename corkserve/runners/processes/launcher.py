"""Starts a supervised process on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import pickle
import shutil
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

from corkserve.exceptions import CorkserveException
from corkserve.runners.processes import descendants
from corkserve.runners.processes.child import (
    IMPORTING_GC_THRESHOLD,
    READY,
    RESTART_WORKERS,
    STOP,
    SUPERVISOR_SIGNALS,
    files_path,
    worker_mark_path,
)
from corkserve.runners.processes.plan import USER_METRICS_VARIABLE, ProcessPlan

_BOOT = (
    f"import gc; usual = gc.get_threshold()[0]; gc.set_threshold({IMPORTING_GC_THRESHOLD}); "
    "from corkserve.runners.processes.child import main; main(usual)"
)
_DEADLINE = struct.Struct("d")


class StartFailure(CorkserveException):
    """A process could not start. The text is all that the user needs to see."""

    socket_path: str | None = None  # Of that process, if it is one of several.
    cause = "failed"  # Such as "raised KeyError". It holds no text of the user's code.


class LocalProcess:
    """A child process, with the socket that controls it and the deadline of its watchdog."""

    _running: ClassVar[dict[int, LocalProcess]] = {}  # This process's children, by id.
    _launch_count = 0  # Children whose ids are not known yet.

    def __init__(
        self,
        plan: ProcessPlan,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        their_socket: socket.socket,
        watchdog: IO[bytes],
        run_folder: Path,
    ) -> None:
        self.pid = process.pid
        self._running[self.pid] = self
        self._is_worker = plan.is_worker
        self._name = plan.name
        self._user_metrics = plan.env.get(USER_METRICS_VARIABLE)
        self._process = process
        self._reader, self._writer, self._their_socket = reader, writer, their_socket
        self._watchdog = watchdog
        self._run_folder = run_folder
        # Unlike an API server, a worker accepts nothing until it is ready.
        self._can_drain = not plan.is_worker
        self._is_stopping = False
        self._make_files()
        self._end = asyncio.ensure_future(self._clean_up())

    @classmethod
    async def start(
        cls, plan: ProcessPlan, listener: socket.socket | None, run_folder: Path
    ) -> LocalProcess:
        with contextlib.ExitStack() as on_failure:
            watchdog = on_failure.enter_context(_nameless_file())
            watchdog.write(_DEADLINE.pack(math.inf))
            ours, theirs = map(on_failure.enter_context, socket.socketpair())
            fds = [
                theirs.fileno(),
                -1 if listener is None else listener.fileno(),
                watchdog.fileno(),
            ]
            # The launch is the last wait, so that a cancellation leaves no process behind.
            reader, writer = await asyncio.open_connection(sock=ours)
            on_failure.callback(writer.close)
            with cls._launching():
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-c", _BOOT, plan.name, str(run_folder), *map(str, fds)),
                    env={"PYTHONUNBUFFERED": "1", **os.environ, **plan.env},
                    pass_fds=[fd for fd in fds if fd >= 0],
                    # Ctrl-C then reaches only the supervisor, and all descendants can be found.
                    start_new_session=True,
                )
            on_failure.pop_all()
        writer.write(len(plan.entry).to_bytes(8, "little") + plan.entry)
        return cls(plan, process, reader, writer, theirs, watchdog, run_folder)

    @classmethod
    def reap_orphans(cls) -> None:
        """PID 1, as in a container, inherits every process whose parent has ended."""
        if os.getpid() == 1 and not cls._launch_count:
            descendants.reap_orphans(cls._running)

    @classmethod
    def restore_files(cls) -> None:
        """Make each child's own files again, if a cleaner of temporary files has deleted them."""
        for each in cls._running.values():
            each._make_files()

    @classmethod
    @contextlib.contextmanager
    def _launching(cls) -> Iterator[None]:
        # The child inherits the mask, so these cannot end it before it has set its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, SUPERVISOR_SIGNALS)
        cls._launch_count += 1
        try:
            yield
        finally:
            cls._launch_count -= 1
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SUPERVISOR_SIGNALS)

    async def ready(self) -> Any:
        """Wait until it serves, and return what it reported. Raises `StartFailure`."""
        try:
            size = int.from_bytes(await self._reader.readexactly(8), "little")
            status, value = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            how = await self.ended()
            raise _failure(f"{self._name} {how} while starting.", how) from None
        finally:
            # Close it only then, since a child takes a closed socket for the supervisor's death.
            self._end.add_done_callback(lambda _: self._writer.close())
        if status != READY:
            type_name, text = value
            if "\n" in text and text.startswith("Traceback"):
                text = f"{self._name} could not start.\n{text}"
            raise _failure(text, f"raised {type_name}")
        self._can_drain = True
        return value

    async def ended(self) -> str:
        """Wait until it is gone, and say how it ended."""
        return await asyncio.shield(self._end)

    def is_hung(self) -> bool:
        """Whether a batch has run for longer than `batch_timeout_s`."""
        if self._watchdog.closed:
            return False
        (ends_s,) = _DEADLINE.unpack(os.pread(self._watchdog.fileno(), _DEADLINE.size, 0))
        return bool(ends_s < time.monotonic())

    def stop(self) -> None:
        """Ask it to finish its work and exit."""
        if not self._can_drain:
            self.kill()
        elif not (self._end.done() or self._is_stopping):
            self._is_stopping = True
            self._writer.write(STOP)

    def restart_workers(self) -> None:
        if not self._end.done():
            self._writer.write(RESTART_WORKERS)

    def kill(self) -> None:
        if not self._end.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)  # `_clean_up` ends the rest of its session.

    async def _clean_up(self) -> str:
        code = await self._process.wait()
        del self._running[self.pid]
        descendants.kill_session(self.pid)
        self._watchdog.close()
        # A daemon that it forked may hold the socket open, and `ready` would then wait for ever.
        with self._their_socket, contextlib.suppress(OSError):
            self._their_socket.shutdown(socket.SHUT_WR)
        with contextlib.suppress(OSError):  # An error here must not hide that it has ended.
            self._remove_files()
        if code >= 0:
            return f"exited with status {code}"
        hint = " (out of memory?)" if -code == signal.SIGKILL else ""
        names = {each.value: each.name for each in signal.Signals}  # Real-time ones have none.
        return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"

    def _make_files(self) -> None:
        with contextlib.suppress(OSError):  # It serves even if the folder is full or missing.
            if not (files := files_path(self._run_folder, self.pid)).exists():
                files.mkdir(0o700)
            if self._is_worker and not (mark := worker_mark_path(files.parent, self.pid)).exists():
                mark.touch()

    def _remove_files(self) -> None:
        shutil.rmtree(files_path(self._run_folder, self.pid), ignore_errors=True)
        worker_mark_path(self._run_folder, self.pid).unlink(missing_ok=True)
        if self._user_metrics and any(Path(self._user_metrics).glob(f"gauge_live*_{self.pid}.db")):
            from prometheus_client.multiprocess import mark_process_dead

            mark_process_dead(self.pid, self._user_metrics)  # type: ignore[no-untyped-call]


def _failure(text: str, cause: str) -> StartFailure:
    failure = StartFailure(text)
    failure.cause = cause
    return failure


def _nameless_file() -> IO[bytes]:
    """Prefer memory, so that a full or deleted folder cannot keep a worker from starting."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("corkserve-watchdog"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
