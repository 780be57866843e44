"""The start-up code of every supervised process, and its control socket to the supervisor."""

from __future__ import annotations

import contextlib
import gc
import mmap
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from corkserve.exceptions import CorkserveException
from corkserve.observability import user_metrics
from corkserve.observability.logs import configure_logging, flush_logs
from corkserve.runners.files import TempFolder
from corkserve.runners.processes.descendants import kill_session

READY, FAILED = "ready", "failed"
STOP, RESTART_WORKERS = b".", b"r"
SUPERVISOR_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# Imports make many objects and little garbage, so a process begins with rare collections.
IMPORTING_GC_THRESHOLD = 200_000
_PR_SET_PDEATHSIG = 1
_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_CALLERS = ("concurrent/futures", "/functools.py")
_EVENT_LOOPS = ("uvloop/", os.path.join(os.path.dirname(os.__file__), "asyncio", ""))


class Control:
    """A process's end of the socket to its supervisor, and what the supervisor gave it."""

    def __init__(
        self,
        sock: socket.socket,
        listener_fd: int,
        watchdog_fd: int,
        run_folder: Path,
        usual_gc_threshold: int,
    ) -> None:
        self._socket = sock
        self._listener_fd = listener_fd
        self._watchdog_fd = watchdog_fd
        self.run_folder = run_folder
        self._usual_gc_threshold = usual_gc_threshold
        # The thread that runs `watch` calls these.
        self._on_stop: Callable[[], object] = lambda: os._exit(0)
        self._on_restart_workers: Callable[[], object] = lambda: None

    def listener(self) -> socket.socket:
        """The socket that the supervisor bound for this process."""
        return socket.socket(fileno=self._listener_fd)

    def watchdog_cell(self) -> memoryview[float]:
        """Shared memory for the monotonic time after which the supervisor kills this process."""
        with open(self._watchdog_fd, "r+b") as file:
            return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def set_on_stop(self, on_stop: Callable[[], object]) -> None:
        self._on_stop = on_stop

    def set_on_restart_workers(self, on_restart_workers: Callable[[], object]) -> None:
        self._on_restart_workers = on_restart_workers

    def ready(self, on_stop: Callable[[], object], value: object = None) -> None:
        """Tell the supervisor that this process has started."""
        self._on_stop = on_stop
        self.collect_as_usual()
        self.report(READY, value)

    def collect_as_usual(self) -> None:
        """End the rare collections of the start, unless other code has chosen a threshold."""
        if gc.get_threshold()[0] == IMPORTING_GC_THRESHOLD:
            gc.freeze()  # Or the next collection would visit all that was imported.
            gc.set_threshold(self._usual_gc_threshold)

    def report(self, status: str, value: object) -> None:
        data = pickle.dumps((status, value))
        self._socket.sendall(len(data).to_bytes(8, "little") + data)

    def watch(self) -> None:
        """Obey the supervisor's commands until it dies, and then end this process."""
        with contextlib.suppress(ConnectionError):
            while command := self._socket.recv(1):
                with contextlib.suppress(RuntimeError):  # Its event loop has closed already.
                    (self._on_stop if command == STOP else self._on_restart_workers)()
        clean_up_run_folder(self.run_folder)  # The supervisor was killed, so nobody else will.
        kill_session(os.getpid())


def clean_up_run_folder(run_folder: Path) -> None:
    """Delete the folder, and kill what the workers started, which would outlive them."""
    with contextlib.suppress(FileNotFoundError):  # Another of its processes was quicker.
        for path in run_folder.glob("*.worker"):
            if int(path.stem) != os.getpid():
                kill_session(int(path.stem))
    shutil.rmtree(run_folder, ignore_errors=True)


def worker_mark_path(run_folder: Path, pid: int) -> Path:
    """The empty file by which `clean_up_run_folder` finds a worker."""
    return run_folder / f"{pid}.worker"


def files_path(run_folder: Path, pid: int) -> Path:
    """Where a process keeps its requests' files, which are deleted however it ends."""
    return run_folder / f"{pid}.files"


def die_with_parent() -> None:
    """For a process whose model could hold the GIL, and so keep `Control.watch` from running."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def describe_failure(error: BaseException) -> str:
    """Return the text of our own error, or the traceback of a user's from their first frame."""
    frames = error.__traceback__
    while frames is not None and _is_ours(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if isinstance(error, CorkserveException) and frames is None:
        return str(error)
    if not isinstance(error, SyntaxError):  # That names its own file and line.
        frames = frames or error.__traceback__
    described = traceback.TracebackException(type(error), error, frames, compact=True)
    if isinstance(error, CorkserveException):  # Its text says what our own frames would.
        described.stack[:] = [each for each in described.stack if not _is_ours(each.filename)]
    return "".join(described.format()).rstrip()


def _is_ours(filename: str) -> bool:
    is_machinery = "importlib" in filename or filename.startswith(_EVENT_LOOPS)
    return (
        filename.startswith(_PACKAGE) or is_machinery or any(name in filename for name in _CALLERS)
    )


def _leave_signals_to_supervisor() -> None:
    # systemd signals every process of a service at once, but they have to stop in order. These are
    # handlers, not SIG_IGN, and are reset on fork, so the user's subprocesses can still be stopped.
    numbers = SUPERVISOR_SIGNALS
    for number in numbers:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)  # The launcher held them back until now.
    os.register_at_fork(after_in_child=lambda: [signal.signal(n, signal.SIG_DFL) for n in numbers])


def _receive(sock: socket.socket, size: int) -> bytes:
    """A buffered reader would also take a command that was sent meanwhile, and lose it."""
    data = bytearray()
    while len(data) < size and (part := sock.recv(size - len(data))):
        data += part
    return bytes(data)


def main(usual_gc_threshold: int) -> None:
    name, run_folder, socket_fd, listener_fd, watchdog_fd = sys.argv[1:]
    del sys.argv[1:]  # The user's module may parse its arguments on import.
    _leave_signals_to_supervisor()
    configure_logging(name)
    TempFolder.set_parent(files_path(Path(run_folder), os.getpid()))
    user_metrics.complete_on_import()
    sock = socket.socket(fileno=int(socket_fd))
    for fd in {int(socket_fd), int(listener_fd), int(watchdog_fd)} - {-1}:
        os.set_inheritable(fd, False)
    control = Control(
        sock, int(listener_fd), int(watchdog_fd), Path(run_folder), usual_gc_threshold
    )
    entry = _receive(sock, int.from_bytes(_receive(sock, 8), "little"))
    threading.Thread(target=control.watch, name="control", daemon=True).start()
    try:
        pickle.loads(entry)(control)
    except BaseException as error:
        control.report(FAILED, (type(error).__name__, describe_failure(error)))
        flush_logs()
        os._exit(1)  # Threads that the failed start left behind must not keep it alive.
