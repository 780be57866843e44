"""Remembers the slow steps of a project's last build. Losing it costs only time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from corkserve.adapters.store.tags import new_version
from corkserve.bundles import layout
from corkserve.bundles.checksums import digest_of

T = TypeVar("T")


class Cache:
    """One result for each step of one project."""

    def __init__(self, project: Path, is_read: bool) -> None:
        self._folder = layout.root() / ".cache" / digest_of(ascii(project))[:16]
        self._is_read = is_read

    def get(
        self,
        step: str,
        kind: type[T],
        inputs: object,
        compute: Callable[[], T],
        is_current: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """Only a digest of `inputs` is stored, since they may hold secrets."""
        path, key = self._folder / step, digest_of(inputs).encode()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if self._is_read and (stored := path.read_bytes()).startswith(key):
                value = msgspec.json.decode(stored[len(key) :], type=kind)
                if is_current(value):
                    return value
        value = compute()
        self._folder.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(new_version())).write_bytes(key + msgspec.json.encode(value))
        draft.replace(path)
        return value
