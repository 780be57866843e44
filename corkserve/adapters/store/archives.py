"""A folder as one file, to take to another machine.

An archive holds only files and folders. Links are followed when packing and refused when
unpacking, since a link is how an archive reaches outside its folder.
"""

from __future__ import annotations

import contextlib
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import IO, Any, NamedTuple

from corkserve.adapters.store.tags import new_version
from corkserve.exceptions import CorkserveException

# The quickest level of each, since weights hardly shrink at any.
_TAR_OPTIONS: dict[str, dict[str, Any]] = {
    "tar": {"mode": "w"},
    **{name: {"mode": "w:gz", "compresslevel": 1} for name in ("gz", "tgz")},
    **{name: {"mode": "w:bz2", "compresslevel": 1} for name in ("bz2", "tbz2")},
    **{name: {"mode": "w:xz", "preset": 0} for name in ("xz", "txz", "bento", "bentomodel")},
}
FORMATS = (*_TAR_OPTIONS, "zip")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError)
# An encrypted zip, an unknown compression, a name with a NUL.
_UNREADABLE = (RuntimeError, ValueError)


def pack(folder: Path, archive: Path, format: str | None = None) -> None:
    """Write the contents of `folder` to `archive`, which appears whole or not at all.

    `format` is one of `FORMATS`. By default it is the archive's suffix, or else "gz".
    """
    if format is None:
        format = archive.suffix[1:] if archive.suffix[1:] in FORMATS else "gz"
    if format not in FORMATS:
        raise CorkserveException(f"{format!r} is not one of the formats: {', '.join(FORMATS)}.")
    if archive.resolve().is_relative_to(folder.resolve()):
        raise CorkserveException(f"{archive} is inside the folder to export. Choose another path.")
    draft = archive.parent / f".{new_version()}.partial"
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                _write(folder, file, format)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(archive)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CorkserveException(f"{archive} could not be written: {error}.") from None


def _write(folder: Path, file: IO[bytes], format: str) -> None:
    paths = [
        Path(parent, name)
        for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True)
        for name in (*folders, *files)
    ]
    members = {str(path.relative_to(folder)): path for path in sorted(paths)}
    if format == "zip":
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as zipped:
            for name, path in members.items():
                zipped.write(path, name)
        return
    with tarfile.open(fileobj=file, dereference=True, **_TAR_OPTIONS[format]) as tar:
        for name, path in members.items():
            tar.add(path, name, recursive=False)


def _raise(error: OSError) -> None:
    raise error


def unpack(archive: Path, folder: Path) -> None:
    """Fill the empty `folder` from an archive in any of `FORMATS`, whatever its name.

    Nothing is written outside `folder`. After an error, it may hold a part of the archive.
    """
    try:
        # Not the other way round: a tar that ends with a .pt file looks like a zip too.
        read = _read_tar if tarfile.is_tarfile(archive) else _read_zip
        with contextlib.closing(read(archive)) as entries:
            for entry in entries:
                if not (entry.is_folder or entry.contents) or ".." in entry.name.split("/"):
                    raise CorkserveException(
                        f"{archive} is refused for its entry {entry.name!r}. An archive may hold "
                        "only files and folders, with paths that stay inside it."
                    )
                _create(folder / entry.name.lstrip("/"), entry)
    except _DAMAGE + _UNREADABLE as error:
        raise CorkserveException(
            f"{archive} cannot be read ({error}). Export it or copy it again."
        ) from None
    except OSError as error:
        raise CorkserveException(f"{archive} could not be unpacked: {error}.") from None


class _Entry(NamedTuple):
    """One name in an archive. A link or a device is no folder, and has no contents."""

    name: str
    mode: int
    is_folder: bool
    contents: IO[bytes] | None


def _create(path: Path, entry: _Entry) -> None:
    # Not `extractall`: Debian 12's Python has no safe one for tar, and zip's drops permissions.
    (path if entry.is_folder else path.parent).mkdir(parents=True, exist_ok=True)
    if entry.contents:
        with entry.contents, path.open("wb") as file:
            shutil.copyfileobj(entry.contents, file)
        path.chmod(entry.mode & 0o755 | 0o600)


def _read_tar(archive: Path) -> Generator[_Entry]:
    with tarfile.open(archive) as tar:
        for member in tar:
            contents = tar.extractfile(member) if member.isfile() else None
            yield _Entry(member.name, member.mode, member.isdir(), contents)
        # tarfile takes a cut or damaged header for the end, and stops before gzip's checksum.
        padding = tar.fileobj.read(tarfile.RECORDSIZE * 1024)
        if not padding or any(padding):
            raise tarfile.ReadError("it is cut short or damaged")


def _read_zip(archive: Path) -> Generator[_Entry]:
    if not zipfile.is_zipfile(archive):
        raise zipfile.BadZipFile("it is not a tar or zip file")
    with zipfile.ZipFile(archive) as zipped:
        for info in zipped.infolist():
            mode = info.external_attr >> 16 or 0o644  # Windows records none.
            is_file = not info.is_dir() and stat.S_IFMT(mode) in (0, stat.S_IFREG)
            yield _Entry(info.filename, mode, info.is_dir(), zipped.open(info) if is_file else None)
