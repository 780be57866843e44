"""Removes the run folders of servers whose every process was killed, with the uploads in them.

A server holds a lock on a file in its folder, and the kernel releases that however the server ends.
A folder without the file is never removed, since nothing shows that its owner is dead.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from pathlib import Path

from corkserve.runners.processes.sockets import RUN_FOLDER_PREFIX

_LOCK_FILE = "server.lock"


def mark_in_use(folder: Path) -> contextlib.ExitStack:
    """Once the result is closed, or this process has ended, any server may remove `folder`."""
    held, draft = contextlib.ExitStack(), folder / f"{_LOCK_FILE}.new"
    with contextlib.suppress(OSError):  # Not every file system has locks.
        file = held.enter_context(draft.open("wb"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        draft.rename(folder / _LOCK_FILE)  # So nobody sees it before it is locked.
    return held


def remove_dead_folders(parent: Path) -> None:
    for folder in parent.glob(f"{RUN_FOLDER_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is in use, has no such file, or has just gone.
            if folder.lstat().st_uid == os.geteuid() and not folder.is_symlink():
                with (folder / _LOCK_FILE).open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder, ignore_errors=True)
