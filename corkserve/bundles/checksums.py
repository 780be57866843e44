"""The list of a bundle's files, each with its SHA-256.

A service may write in its folder while it is served. Only what is listed leaves for an archive or
an image, and only if it is unchanged.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from corkserve.bundles.layout import CHECKSUMS
from corkserve.bundles.manifest import UnreadableBundle

_FOLDER = "folder"  # In place of a checksum. An empty folder can matter, as an ensemble's version.
_CHUNK_BYTES = 2**20


def digest_of(*values: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="deterministic")).hexdigest()


def checksum_of(path: Path) -> str:
    if path.is_dir():
        return _FOLDER
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum.update(chunk)
    return checksum.hexdigest()


def write_checksums(folder: Path) -> None:
    found = {str(path.relative_to(folder)): checksum_of(path) for path in sorted(folder.rglob("*"))}
    (folder / CHECKSUMS).write_bytes(msgspec.json.format(msgspec.json.encode(found)) + b"\n")


def verified_files(folder: Path, shown_as: str, advice: str) -> dict[str, Path]:
    """The bundle's files and folders, by their paths in it."""
    name = CHECKSUMS
    try:
        listed = msgspec.json.decode((folder / name).read_bytes(), type=dict[str, str])
        for name, checksum in listed.items():
            is_outside = os.path.isabs(name) or os.pardir in Path(name).parts
            if is_outside or checksum_of(folder / name) != checksum:
                raise ValueError(name)
    except (OSError, ValueError, msgspec.DecodeError):
        raise UnreadableBundle(
            f"{name!r} in {shown_as} is missing or has changed since the build, so {advice}."
        ) from None
    return {name: folder / name for name in (*listed, CHECKSUMS)}


def link_files(files: Mapping[str, Path], folder: Path) -> None:
    """Gives `folder` these files, which never change. A hard link takes no time or space."""
    for name, path in files.items():
        place = folder / name
        (place if path.is_dir() else place.parent).mkdir(parents=True, exist_ok=True)
        if not place.exists():
            try:
                place.hardlink_to(path.resolve())
            except OSError:  # It is on another file system, or is another user's.
                shutil.copy(path, place)


def files_under(folder: Path) -> dict[str, Path]:
    return {
        os.path.relpath(os.path.join(parent, name), folder): Path(parent, name)
        for parent, folders, files in os.walk(folder, followlinks=True)
        for name in (*folders, *files)
    }
