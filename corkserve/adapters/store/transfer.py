"""Takes one model from a store to another, in an archive of its folder."""

from __future__ import annotations

import contextlib
import filecmp
import os
from pathlib import Path

from corkserve.adapters.store import archives, catalog, folders, pins
from corkserve.adapters.store.manifest import MANIFEST, UnreadableModel, read_manifest
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.tags import Tag
from corkserve.exceptions import CorkserveException, NotFound, UnsupportedFeature

_SUFFIX = "bentomodel"  # Scripts that were written for BentoML look for it.


def export_model(
    tag: Tag | str, path: str | os.PathLike[str], output_format: str | None = None
) -> str:
    """Write a model to an archive at `path`, or in it if it is a folder. Returns the archive's."""
    model, archive = catalog.get(tag), _local(path)
    if archive.is_dir() or os.fspath(path).endswith("/"):
        archive /= f"{model.tag.name}-{model.tag.version}.{output_format or _SUFFIX}"
    elif output_format is None and archive.suffix[1:] not in archives.FORMATS:
        archive = archive.with_name(f"{archive.name}.{_SUFFIX}")
    archives.pack(Path(model.path), archive, output_format)
    return str(archive)


def import_model(
    path: str | os.PathLike[str],
    input_format: str | None = None,  # BentoML's. The contents tell.
) -> Model:
    """Add a model to the store under its own tag, from an archive or from a copy of its folder.

    Importing it again changes nothing.
    """
    source, root = _local(path), folders.own_root()
    if not source.exists():
        raise NotFound(f"There is no file {source}.")
    with folders.staging_folder(root) as staged:
        if not source.is_dir():
            archives.unpack(source, staged)
        elif (source / MANIFEST).is_file():
            folders.copy_into(staged, source)
        tag = _tag_of(staged, source)
        if not _is_stored(staged, tag):
            folders.publish(staged, root, tag)
    if not pins.is_serving():
        pins.unpin(tag.name)
    return catalog.get(tag)


def _local(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise UnsupportedFeature(
            "Models are exported to and imported from local files. Copy the archive to or from a "
            "URL with that storage's own tool."
        )
    return Path(path).expanduser().absolute()


def _tag_of(staged: Path, source: Path) -> Tag:
    if not (staged / MANIFEST).is_file():
        raise UnreadableModel(
            f"{source} is not an exported model: it has no {MANIFEST} at its top. Make one with "
            "`corkserve models export`."
        )
    try:
        tag = read_manifest(staged, is_stored=False).tag
    except UnreadableModel as error:
        raise UnreadableModel(str(error).replace(str(staged), str(source))) from None
    if tag.version == "latest":
        raise UnreadableModel(f"The version in {source} is 'latest', which means the newest.")
    return tag


def _is_stored(staged: Path, tag: Tag) -> bool:
    with contextlib.suppress(NotFound):
        for folder in catalog.locate_all(tag.name):
            if folder.name == tag.version:
                files = [str(p.relative_to(staged)) for p in staged.rglob("*") if p.is_file()]
                if filecmp.cmpfiles(staged, folder, files, shallow=False)[0] == files:
                    return True
                raise CorkserveException(
                    f"{tag} is in the store already, with other contents. Delete that one first."
                )
    return False
