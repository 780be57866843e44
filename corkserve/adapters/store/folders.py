"""Stores on disk: `<root>/<name>/<version>/`.

- A model is written in `<root>/.staging/` and arrives by one rename. It leaves by one rename too.
  So a reader sees all of it or none, and writers need no lock between them.
- `latest` is the newest manifest, and not a file of its own that two writers could race for.
- BentoML's stores are only ever read. corkserve's is a different folder, even in the same home.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from corkserve.adapters.names import is_valid_name
from corkserve.adapters.store.manifest import MANIFEST
from corkserve.adapters.store.tags import Tag, new_version
from corkserve.configuration.bundled import MODELS, served_bundle
from corkserve.configuration.environment import HOME_VARIABLES, home_folder
from corkserve.exceptions import CorkserveException

_STAGING = ".staging"
# Between making a staging folder and locking it, its writer looks like one that has died.
_YOUNGEST_ABANDONED_S = 60


def own_root() -> Path:
    return home_folder() / "corkserve-models"


def all_roots() -> list[Path]:
    """The store of the bundle that is served, if any, then corkserve's, and then BentoML's."""
    bundled = [Path(folder, MODELS)] if (folder := served_bundle().folder) else []
    homes = (os.environ.get(name, "").strip() for name in HOME_VARIABLES)
    theirs = [_home(home) / "models" for home in [*filter(None, homes)] or ["~/bentoml"]]
    return [*bundled, own_root(), *dict.fromkeys(theirs)]


def _home(text: str) -> Path:
    return Path(text.strip()).expanduser().absolute()


def names_in(root: Path) -> list[str]:
    return [folder.name for folder in _children(root)]


def versions_in(root: Path, name: str) -> list[Path]:
    # A save that BentoML did not finish leaves a folder with no manifest.
    return [folder for folder in _children(root / name) if (folder / MANIFEST).is_file()]


def marked_latest(root: Path, name: str) -> list[Path]:
    """The version that BentoML's `latest` file names, if it is there."""
    try:
        version = (root / name / "latest").read_text("ascii").strip()
    except (OSError, ValueError):
        return []
    return [folder for folder in versions_in(root, name) if folder.name == version]


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if is_valid_name(child.name))
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextlib.contextmanager
def staging_folder(root: Path) -> Iterator[Path]:
    """An empty folder on the store's file system. It is removed unless it has been moved."""
    folder = root / _STAGING / new_version()
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise CorkserveException(
            f"The store {root} cannot be written to ({error.strerror}). Set CORKSERVE_HOME "
            "to a folder that can."
        ) from None
    try:
        with _opened(folder) as descriptor:
            with contextlib.suppress(OSError):  # Not every file system has locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            _remove_abandoned(folder.parent)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(staging: Path) -> None:
    """A writer that was killed has left its files, but not its lock."""
    for folder in _children(staging):
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            if time.time() - os.stat(descriptor).st_mtime > _YOUNGEST_ABANDONED_S:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


def copy_into(staged: Path, source: Path) -> None:
    """Copy what a folder holds, following links. The copy is writable even if `source` is not."""
    shutil.copytree(
        source,
        staged,
        ignore=shutil.ignore_patterns(".git"),
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    for folder, _, _ in os.walk(staged):
        os.chmod(folder, os.stat(folder).st_mode | 0o700)


def publish(staged: Path, root: Path, tag: Tag) -> Path:
    """Move a finished model into the store. It is on the disk before it can be seen."""
    for path in (*staged.rglob("*"), staged):
        if not path.is_symlink() and (path.is_file() or path.is_dir()):
            _flush(path)
    folder = root / tag.name / str(tag.version)
    folder.parent.mkdir(exist_ok=True)
    try:
        staged.rename(folder)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            raise already_saved(tag) from None
        raise
    _flush(folder.parent)
    _flush(root)
    return folder


def already_saved(tag: Tag) -> CorkserveException:
    return CorkserveException(
        f"{tag} already exists, and a saved model never changes. Save it as {tag.name!r} alone to "
        "get a new version."
    )


def remove(folder: Path, root: Path) -> None:
    with staging_folder(root) as trash, contextlib.suppress(FileNotFoundError):
        folder.rename(trash / folder.name)


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some cannot flush a folder.
                raise


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
