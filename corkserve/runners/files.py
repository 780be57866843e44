"""Files travel between processes as their contents, since the other end may be another host."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class FileContents:
    """An upload on its way to a method, which sees a `Path`; or a `Path` that a method returned."""

    name: str
    data: bytes
