"""Keeps the folder that a server's processes share usable, though it lies in the temporary folder.

A deleted file lives on while it is open, and on Linux it can still be opened or connected to as
/proc/PID/fd/N. So the supervisor holds every file open, and puts a symlink to that path in place of
one that is deleted. The processes that use the file notice nothing.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import socket
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from corkserve.exceptions import CorkserveException
from corkserve.observability.logs import log
from corkserve.observability.registry import registry_paths
from corkserve.runners.files import write_atomically
from corkserve.runners.processes.dead_folders import mark_in_use
from corkserve.runners.processes.plan import LIVE_CHANGES_FILE, USER_METRICS_FOLDER
from corkserve.runners.processes.sockets import listen_unix, make_run_folder, no_room

_LASTING = re.compile(rf".*\.(?:sock|values|index|json)|{LIVE_CHANGES_FILE}")
_OF_PROCESS = re.compile(r"\w+_(\d+)\.db")  # Users' metrics, kept while that process lives.


class FolderLost(CorkserveException):
    """The run folder was deleted and cannot be restored, so the server has to be restarted."""


class FolderTaken(FolderLost):
    """Someone else has made a folder at its path, so nothing in it can be trusted."""


class _Held(NamedTuple):
    """A file that is held open, and the inode that its folder listed when it was opened."""

    descriptor: int
    inode: int | None  # None once the path is a symlink to the descriptor.


class RunFolder:
    """Holds the run folder's files open. Call `restore` often, and `close` at the end."""

    def __init__(self) -> None:
        self.path = make_run_folder()
        self._folders = [self.path]
        self._lock = _lock(self.path)
        self._in_use = mark_in_use(self.path)
        self._files: dict[Path, _Held] = {}
        self._sockets: set[Path] = set()
        self._symlinks: dict[Path, str] = {}  # The server's own, such as the pins of `latest`.
        self._descriptors = _descriptors_folder()

    def add_metrics(self, metrics_folder: Path, registry_count: int) -> None:
        """Keep that many registries in memory if possible, where a full disk cannot hurt them."""
        self._folders += [metrics_folder, self.path / USER_METRICS_FOLDER]
        try:
            for number in range(registry_count if self._descriptors else 0):
                for path in registry_paths(metrics_folder, number):
                    self._files[path] = _Held(os.memfd_create(f"corkserve-{path.name}"), None)
            self._restore()
        except OSError as error:
            raise no_room(error) from None

    def listen(self, path: str) -> socket.socket:
        listener = listen_unix(path)
        self._sockets.add(Path(path))
        self.restore()
        return listener

    def remove_socket(self, path: str) -> None:
        """Undo `listen`, for a worker that will not be replaced."""
        self._sockets.discard(Path(path))
        if (held := self._files.pop(Path(path), None)) is not None:
            os.close(held.descriptor)
        for each in self.path.glob(f"{Path(path).name}*"):  # Also what was written beside it.
            each.unlink(missing_ok=True)

    def restore(self) -> None:
        """Put back whatever was deleted. Raises `FolderLost`."""
        try:
            if self._restore():
                log.warning("Files in %s were deleted, and have been restored.", self.path)
        except FileNotFoundError:  # The deleting goes on, and the next call will find it done.
            pass
        except OSError as error:
            # An error such as a lack of descriptors may pass, and harms no file that exists.
            if not all(path.exists() for path in (*self._folders, *self._sockets)):
                raise self._lost(f"cannot be restored: {error}") from None

    def close(self) -> None:
        if _is_ours(self.path):
            shutil.rmtree(self.path, ignore_errors=True)
        self._in_use.close()
        for descriptor in (self._lock, *(held.descriptor for held in self._files.values())):
            os.close(descriptor)

    def _restore(self) -> bool:
        self._make_folders()
        listed = self._hold_new_files()
        self._close_files_of_dead_processes()
        missing = (self._files.keys() | self._sockets) - listed
        if not missing:  # Then a symlink that has gone was removed by the server itself.
            self._symlinks = {path: to for path, to in self._symlinks.items() if path in listed}
            return False
        if self._descriptors is None or not missing <= self._files.keys():
            raise self._lost("cannot be restored on this system")
        symlinks = {path: to for path, to in self._symlinks.items() if path not in listed}
        for path in missing:
            descriptor = self._files[path].descriptor
            self._files[path] = _Held(descriptor, None)
            symlinks[path] = f"{self._descriptors}/{descriptor}"
        for path in sorted(symlinks, reverse=True):  # A registry's values before its index.
            with contextlib.suppress(FileExistsError):
                path.symlink_to(symlinks[path])
        return True

    def _make_folders(self) -> None:
        if not os.path.samestat(os.fstat(self._lock), _ensure_folder(self.path)):
            if not _is_ours(self.path):
                raise FolderTaken(f"{self.path} was deleted, and now belongs to someone else.")
            self.path.chmod(0o700)  # A process that needed it may have been quicker to make it.
            old, self._lock = self._lock, _lock(self.path)
            os.close(old)
            self._in_use.close()
            self._in_use = mark_in_use(self.path)
        for folder in self._folders[1:]:
            _ensure_folder(folder)

    def _hold_new_files(self) -> set[Path]:
        """Open the files that must be restorable, and return those of them that exist."""
        listed = set()
        for entry in self._entries():
            if entry.is_symlink():
                listed.add(path := Path(entry.path))
                if path not in self._files:
                    self._symlinks[path] = os.readlink(path)
            elif _LASTING.fullmatch(entry.name) or _is_of_live_process(entry.name):
                listed.add(path := Path(entry.path))
                held = self._files.get(path)
                if self._descriptors and (held is None or held.inode != entry.inode()):
                    self._files[path] = _Held(os.open(path, os.O_PATH), entry.inode())
                    if held is not None:
                        os.close(held.descriptor)
        return listed

    def _entries(self) -> Iterator[os.DirEntry[str]]:
        for folder in self._folders:
            yield from list(os.scandir(folder))

    def _close_files_of_dead_processes(self) -> None:
        """Close the files of dead processes, so that restarts do not leak descriptors."""
        for path in list(self._files):
            if _OF_PROCESS.fullmatch(path.name) and not _is_of_live_process(path.name):
                if path.is_symlink():  # Its counts stay, if there is room for a copy.
                    with contextlib.suppress(OSError):
                        write_atomically(path, path.read_bytes())
                if path.is_symlink():
                    path.unlink()
                os.close(self._files.pop(path).descriptor)

    def _lost(self, why: str) -> FolderLost:
        return FolderLost(
            f"Files in {self.path} were deleted, and {why}. Start the server again, with TMPDIR "
            "set to a folder that nothing cleans."
        )


def _ensure_folder(folder: Path) -> os.stat_result:
    try:
        return folder.lstat()
    except FileNotFoundError:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder.lstat()


def _is_ours(folder: Path) -> bool:
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()


def _lock(folder: Path) -> int:
    """systemd-tmpfiles skips a folder that is locked."""
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Not every file system has locks.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return descriptor


def _descriptors_folder() -> str | None:
    """Where our children can open our descriptors, if this system has such a place."""
    try:
        # Not `getpid`, since /proc may be that of an outer PID namespace.
        folder = f"/proc/{os.readlink('/proc/self')}/fd"
        with open(os.memfd_create("corkserve-probe"), "rb") as probe:
            os.close(os.open(f"{folder}/{probe.fileno()}", os.O_RDWR))
        # It is root's if this process is not dumpable, and then closed to our children.
        return folder if os.stat(folder).st_uid == os.geteuid() else None
    except (OSError, AttributeError):
        return None


def _is_of_live_process(name: str) -> bool:
    if (found := _OF_PROCESS.fullmatch(name)) is None:
        return False
    try:
        os.kill(int(found[1]), 0)
    except (OSError, OverflowError):
        return False
    return True
