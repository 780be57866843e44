"""`--reload`: runs the server again after each edit, but not after what its own start writes."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import time
from pathlib import Path

import watchfiles

from corkserve.exceptions import CorkserveException
from corkserve.framework.startup.targets import Location
from corkserve.observability.logs import log
from corkserve.runners.processes.run_folder import FolderLost
from corkserve.runners.processes.supervisor import Supervisor

_FILE_CLOCK_S = 0.02  # The clock that dates files is up to two of the kernel's ticks behind.
_TEST_FILES = ("test_*.py", "*_test.py", "conftest.py")
_TEST_FOLDERS = {"test", "tests"}


async def run_reloading(supervisor: Supervisor, target: Location, stop: asyncio.Event) -> None:
    # Bytecode is dated in whole seconds, so a quick edit could be served from a stale cache.
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    edits = _Edits(target, stop)
    while not stop.is_set():
        restart = asyncio.Event()
        waiting = asyncio.create_task(edits.set_on_edit(restart))
        try:
            await supervisor.run(restart, edits.note_end_of_start)
        except FolderLost:
            waiting.cancel()
            raise
        except CorkserveException as error:
            await edits.note_end_of_start()
            log.error("%s\nWaiting for a change.", error)
        await waiting


class _Edits:
    """Tells the user's edits from the files that the service writes while it starts."""

    def __init__(self, target: Location, stop: asyncio.Event) -> None:
        is_source = watchfiles.PythonFilter(extra_extensions=(".yaml", ".yml", ".pbtxt"))
        # A Triton model may be called "test", and a service's file "ab_test.py".
        module = Path(f"{target.module.replace('.', '/')}.py")
        may_serve_tests = target.is_adapter or _is_test(module)

        def is_served(change: watchfiles.Change, path: str) -> bool:
            inner = Path(os.path.relpath(path, target.folder))
            return is_source(change, path) and (may_serve_tests or not _is_test(inner))

        self._changes = watchfiles.awatch(target.folder, watch_filter=is_served, stop_event=stop)
        self._started_at = math.inf
        self._last_source: dict[Path, bytes | None] = {}

    async def note_end_of_start(self) -> None:
        self._started_at = time.time()
        await asyncio.sleep(_FILE_CLOCK_S)  # An edit after the next log line is dated later.

    async def set_on_edit(self, restart: asyncio.Event) -> None:
        self._started_at = math.inf
        while changes := await anext(self._changes, None):
            paths = sorted({Path(path) for _, path in changes})
            if edited := [path for path in paths if self._is_edit(path)]:
                log.info("%r changed. Restarting.", str(edited[0]))
                break
            log.info("%r was written during the start, which causes no restart.", str(paths[0]))
        restart.set()

    def _is_edit(self, path: Path) -> bool:
        is_after_start = _changed_at(path) > self._started_at
        if path.suffix not in watchfiles.PythonFilter().extensions:
            return is_after_start
        # Code is often edited while a model loads. Code that is generated comes out the same.
        source = None
        with contextlib.suppress(OSError):
            source = path.read_bytes()
        is_new = path not in self._last_source or self._last_source[path] != source
        self._last_source[path] = source
        return is_after_start or is_new


def _is_test(path: Path) -> bool:
    return any(map(path.match, _TEST_FILES)) or not _TEST_FOLDERS.isdisjoint(path.parts)


def _changed_at(path: Path) -> float:
    """For a deleted file, this is the time at which its folder changed."""
    for each in (path, *path.parents):
        with contextlib.suppress(OSError):
            return each.stat().st_ctime
    return math.inf
