"""Finds, deletes, exports and imports bundles. They arrive and leave as saved models do."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from corkserve.adapters.store import archives, folders
from corkserve.adapters.store.manifest import MANIFEST as MODEL_MANIFEST
from corkserve.adapters.store.tags import Tag
from corkserve.bundles import checksums
from corkserve.bundles.layout import MANIFEST, SUFFIX, root
from corkserve.bundles.manifest import Manifest, UnreadableBundle, read_manifest
from corkserve.exceptions import CorkserveException, NotFound
from corkserve.observability.logs import log


@dataclass(frozen=True)
class Bundle:
    """One built version of a service: its folder and its manifest."""

    path: str
    info: Manifest

    @classmethod
    def at(cls, folder: Path) -> Bundle:
        return cls(str(folder), read_manifest(folder))

    @property
    def tag(self) -> Tag:
        return self.info.tag

    @property
    def creation_time(self) -> datetime:
        return self.info.creation_time

    @property
    def file_size(self) -> int:
        """In bytes, with its models."""
        return sum(path.stat().st_size for path in Path(self.path).rglob("*") if path.is_file())


def locate_all(tag: Tag | str) -> list[Path]:
    """The folder of one version, or those of all if `tag` is a name alone."""
    tag = Tag.from_taglike(tag)
    found = _versions(tag.name)
    if tag.version == "latest":  # One that is unreadable is an error, since it may be the newest.
        found = sorted(found, key=lambda folder: read_manifest(folder).creation_time)[-1:]
    elif tag.version is not None:
        found = [folder for folder in found if folder.name == tag.version]
    if not found:
        raise NotFound(
            f"There is no bundle {tag} in {root()}, so make it with `corkserve build` or pick one "
            "from `corkserve list`."
        )
    return found


def _versions(name: str) -> list[Path]:
    return [manifest.parent for manifest in (root() / name).glob(f"*/{MANIFEST}")]


def get(tag: Tag | str) -> Bundle:
    """Find `name:version`, or `name:latest` (the same as `name`), which was built last."""
    tag = Tag.from_taglike(tag)
    return Bundle.at(locate_all(Tag(tag.name, tag.version or "latest"))[0])


def list_bundles(tag: Tag | str | None = None) -> list[Bundle]:
    """Every bundle, or those that `tag` names, the newest first."""
    names = folders.names_in(root())
    bundles = []
    for folder in locate_all(tag) if tag else (each for name in names for each in _versions(name)):
        try:
            with contextlib.suppress(FileNotFoundError):  # Deleted just now.
                bundles.append(Bundle.at(folder))
        except UnreadableBundle as error:
            log.warning("%s", error)
    return sorted(bundles, key=lambda bundle: bundle.creation_time, reverse=True)


def delete(tag: Tag | str) -> None:
    """Delete one version, or every version if `tag` is a name alone. Saved models stay."""
    for folder in locate_all(tag):
        folders.remove(folder, root())


@contextlib.contextmanager
def gathered(bundle: Bundle) -> Iterator[Path]:
    """A temporary folder that holds the bundle just as it was built."""
    advice = "delete the bundle, and build or import it again"
    files = checksums.verified_files(Path(bundle.path), str(bundle.tag), advice)
    with folders.staging_folder(root()) as folder:
        try:
            checksums.link_files(files, folder)
            yield folder
        except OSError as error:
            raise CorkserveException(f"{bundle.tag} could not be copied: {error}.") from None


def export_bundle(
    tag: Tag | str, path: str | os.PathLike[str] = ".", output_format: str | None = None
) -> str:
    """Write a bundle and its saved models to the file `path`, or into that folder."""
    bundle, archive = get(tag), Path(path).expanduser().absolute()
    if archive.is_dir() or os.fspath(path).endswith(os.sep):
        archive /= f"{bundle.tag.name}-{bundle.tag.version}{SUFFIX}"
    with gathered(bundle) as folder:
        archives.pack(folder, archive, output_format)
    return str(archive)


def import_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Add an exported bundle to the store. None of its code runs."""
    archive = Path(path).expanduser()
    if not archive.is_file():
        raise NotFound(f"There is no file {archive}, so name one that `corkserve export` wrote.")
    with folders.staging_folder(root()) as unpacked, folders.staging_folder(root()) as staged:
        archives.unpack(archive, unpacked)
        if (unpacked / MODEL_MANIFEST).is_file():
            raise UnreadableBundle(
                f"{archive} is a saved model, so run `corkserve models import {archive}`."
            )
        if not (unpacked / MANIFEST).is_file():
            raise UnreadableBundle(
                f"{archive} is not a bundle of corkserve's, so run `corkserve build` on its source."
            )
        manifest = read_manifest(unpacked)
        files = checksums.verified_files(unpacked, str(archive), "export it again")
        if MANIFEST not in files or manifest.tag.version == "latest":
            raise UnreadableBundle(f"{archive} has changed since the build, so export it again.")
        if same := same_bundle(manifest.tag, manifest.digest):
            return same
        checksums.link_files(files, staged)
        return publish(staged, manifest)


def same_bundle(tag: Tag, digest: str) -> Bundle | None:
    """The bundle that `tag` names, if it has this digest. Another under its version is an error."""
    try:
        found = get(tag)
    except NotFound:
        return None
    if found.info.digest == digest:
        return found
    if tag.version is not None:
        raise _already_built(tag)
    return None


def publish(staged: Path, manifest: Manifest) -> Bundle:
    try:
        return Bundle(str(folders.publish(staged, root(), manifest.tag)), manifest)
    except CorkserveException:  # Another process was first.
        if same := same_bundle(manifest.tag, manifest.digest):
            return same
        raise _already_built(manifest.tag) from None


def _already_built(tag: Tag) -> CorkserveException:
    return CorkserveException(
        f"{tag} exists and a bundle never changes, so choose another --version or run "
        f"`corkserve delete {tag}`."
    )
