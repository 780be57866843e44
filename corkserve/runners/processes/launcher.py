"""Starts a supervised process on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import shutil
import signal
import socket
import struct
import sys
import time
from pathlib import Path
from typing import Any, Protocol

from corkserve.exceptions import CorkserveException
from corkserve.runners.processes.child import READY, RENEW, STOP, files_path, pulse_path
from corkserve.runners.processes.plan import USER_METRICS_VARIABLE, ProcessPlan

_BOOT = "from corkserve.runners.processes.child import main; main()"


class StartFailure(CorkserveException):
    """A process could not start. The text is all that the user needs to see."""


class Process(Protocol):
    """All that the supervisor needs of a process, wherever it runs."""

    async def ready(self) -> Any:
        """Wait until it serves, and return what it reported. Raises `StartFailure`."""

    async def ended(self) -> str:
        """Wait until it is gone, and say how it ended."""

    def is_hung(self) -> bool:
        """Whether a call has run for longer than `batch_timeout_s`."""

    def stop(self) -> None:
        """Ask it to finish its work and end."""

    def renew_workers(self) -> None:
        """Ask it to replace the workers that it leads."""

    def kill(self) -> None:
        """End it now, with everything that it started."""


class LocalProcess:
    def __init__(
        self,
        plan: ProcessPlan,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        run_folder: Path,
    ) -> None:
        self.pid = process.pid
        self._name = plan.name
        self._user_metrics = plan.env.get(USER_METRICS_VARIABLE)
        self._process = process
        self._reader, self._writer = reader, writer
        self._pulse_path = pulse_path(run_folder, self.pid)
        self._files_path = files_path(run_folder, self.pid)
        # Unlike an API server, a worker accepts nothing until it is ready.
        self._can_drain = not plan.is_worker
        self._is_stopping = False
        self._end = asyncio.ensure_future(self._clean_up())

    @classmethod
    async def start(
        cls, plan: ProcessPlan, listener: socket.socket | None, run_folder: Path
    ) -> LocalProcess:
        ours, theirs = socket.socketpair()
        fds = [theirs.fileno(), -1 if listener is None else listener.fileno()]
        with theirs, contextlib.ExitStack() as on_failure:
            # The launch is the last wait, so that a cancellation leaves no process behind.
            reader, writer = await asyncio.open_connection(sock=ours)
            on_failure.callback(writer.close)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _BOOT, plan.name, str(run_folder), *map(str, fds)),
                env={"PYTHONUNBUFFERED": "1", **os.environ, **plan.env},
                pass_fds=[fd for fd in fds if fd >= 0],
                # Ctrl-C then reaches only the supervisor, and one signal can end all descendants.
                start_new_session=True,
            )
            on_failure.pop_all()
        writer.write(len(plan.entry).to_bytes(8, "little") + plan.entry)
        return cls(plan, process, reader, writer, run_folder)

    async def ready(self) -> Any:
        try:
            size = int.from_bytes(await self._reader.readexactly(8), "little")
            status, value = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise StartFailure(f"{self._name} {await self.ended()} while starting.") from None
        finally:
            # Not before it is gone: to a child, a closed line means that the supervisor has died.
            self._end.add_done_callback(lambda _: self._writer.close())
        if status != READY:
            is_traceback = "\n" in value and value.startswith("Traceback")
            raise StartFailure(f"{self._name} could not start.\n{value}" if is_traceback else value)
        self._can_drain = True
        return value

    async def ended(self) -> str:
        return await asyncio.shield(self._end)

    def is_hung(self) -> bool:
        try:
            (ends_s,) = struct.unpack("d", self._pulse_path.read_bytes())
        except (OSError, struct.error):  # Only workers have a pulse.
            return False
        return bool(ends_s < time.monotonic())

    def stop(self) -> None:
        if not self._can_drain:
            self.kill()
        elif not (self._end.done() or self._is_stopping):
            self._is_stopping = True
            self._writer.write(STOP)

    def renew_workers(self) -> None:
        if not self._end.done():
            self._writer.write(RENEW)

    def kill(self) -> None:
        if not self._end.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    async def _clean_up(self) -> str:
        code = await self._process.wait()
        self.kill()  # Whatever it started.
        self._pulse_path.unlink(missing_ok=True)
        shutil.rmtree(self._files_path, ignore_errors=True)
        if self._user_metrics and any(Path(self._user_metrics).glob(f"gauge_live*_{self.pid}.db")):
            from prometheus_client.multiprocess import mark_process_dead

            mark_process_dead(self.pid, self._user_metrics)  # type: ignore[no-untyped-call]
        if code >= 0:
            return f"exited with status {code}"
        hint = " (out of memory?)" if -code == signal.SIGKILL else ""
        names = {each.value: each.name for each in signal.Signals}  # Real-time ones have none.
        return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"
