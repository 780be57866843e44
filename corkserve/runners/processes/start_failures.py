"""Tells API servers why a worker's last start failed, by a few words in a file beside its socket.

The status shows them without the admin token, so they name an exception's type and not its text.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

_SUFFIX = ".failure"


def write(socket_path: str, cause: str | None) -> None:
    """None says that it has started."""
    path = Path(socket_path + _SUFFIX)
    with contextlib.suppress(OSError):  # A full disk must not keep a worker from being replaced.
        if cause is None:
            path.unlink()
        else:
            path.write_text(cause, encoding="utf-8")


def read(socket_path: str) -> str | None:
    with contextlib.suppress(OSError):
        return Path(socket_path + _SUFFIX).read_text(encoding="utf-8") or None
    return None
