"""Finds, saves and deletes models, with corkserve's store and BentoML's seen as one."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from types import ModuleType
from typing import Any

from corkserve.adapters.names import InvalidName
from corkserve.adapters.store import folders, pickles, pins
from corkserve.adapters.store.manifest import (
    MANIFEST,
    ModelContext,
    ModelInfo,
    UnreadableModel,
    read_manifest,
    read_signatures,
    render_manifest,
)
from corkserve.adapters.store.model import CUSTOM_OBJECTS, Model
from corkserve.adapters.store.tags import Tag, new_version
from corkserve.configuration.build_file import project_build_file
from corkserve.configuration.bundled import served_bundle
from corkserve.configuration.conventions import conventions
from corkserve.exceptions import CorkserveException, InvalidArgument, NotFound
from corkserve.observability.logs import log

_VERSIONS_SHOWN = 10

observers: list[Callable[[Tag], None]] = []  # Told of each tag that is found, for a build.


def get(tag: Tag | str) -> Model:
    """Find `name:version`, or the start of a version, or `name:latest` (the same as `name`).

    While a server starts, `latest` is the same version in all of its processes.
    """
    return _open(locate(tag, is_pinned=not pins.is_serving()))


def get_pinned(tag: Tag | str) -> Model:
    return _open(locate(tag, is_pinned=True))


def locate(tag: Tag | str, is_pinned: bool = False) -> Path:
    """The model's folder. Given a version, it is found even if its manifest is damaged."""
    tag = Tag.from_taglike(tag)
    tag = Tag.from_taglike(_aliases().get(str(tag).removesuffix(":latest"), tag))
    name, version = tag.name, tag.version
    if version is None or version == "latest":
        version = pins.pinned_version(name, lambda: _latest(name)) if is_pinned else _latest(name)
    found = _versions(name)
    matches = [version] if version in found else [v for v in found if v.startswith(version)]
    if not matches:
        raise _not_found(Tag(name, version))
    if len(matches) > 1:
        raise InvalidArgument(f"{tag} could be any of {', '.join(matches)}. Give more of it.")
    for observer in observers:
        observer(tag)
    return found[matches[0]]


def _aliases() -> Mapping[str, str]:
    """The tag that each stands for. A bundle has settled its own."""
    settled = served_bundle().aliases
    found = project_build_file() if conventions().reads_model_aliases and not settled else None
    listed = found.settings.get("models") if found else None
    entries = [each for each in listed if isinstance(each, dict)] if type(listed) is list else []
    return settled or {str(e["alias"]): str(e.get("tag")) for e in entries if e.get("alias")}


def _versions(name: str) -> dict[str, Path]:
    roots = reversed(folders.all_roots())  # corkserve's own store wins.
    return {folder.name: folder for root in roots for folder in folders.versions_in(root, name)}


def _latest(name: str) -> str:
    if version := served_bundle().latest.get(name):
        return version
    if not (candidates := _newest_first(name)):
        raise _not_found(Tag(name))
    return candidates[0]


def ahead_of(name: str, version: str) -> list[str] | None:
    """The versions that `latest` takes before this one, in that order. None if it is not saved."""
    if version not in _versions(name):
        return None
    return [*itertools.takewhile(lambda each: each != version, _newest_first(name))]


def _newest_first(name: str) -> list[str]:
    """The versions that `latest` chooses from."""
    candidates = []
    for root in folders.all_roots():
        for folder in folders.marked_latest(root, name) or folders.versions_in(root, name):
            # One that is unreadable is an error, since it may be the newest.
            with contextlib.suppress(FileNotFoundError):  # Deleted just now.
                candidates.append((read_manifest(folder).creation_time, folder.name))
    return [*dict.fromkeys(version for _, version in sorted(candidates, reverse=True))]


def _open(folder: Path) -> Model:
    try:
        return Model(folder, read_manifest(folder))
    except FileNotFoundError:
        raise _not_found(Tag(folder.parent.name, folder.name)) from None


def _not_found(tag: Tag) -> NotFound:
    places = " or ".join(map(str, folders.all_roots()))
    if saved := sorted(_versions(tag.name)):
        more = len(saved) - _VERSIONS_SHOWN
        rest = f" and {more} more, which `corkserve models list` shows" if more > 0 else ""
        return NotFound(
            f"There is no model {tag} in {places}, so save it first, or pick one of its versions: "
            f"{', '.join(saved[:_VERSIONS_SHOWN])}{rest}."
        )
    return NotFound(
        f"There is no model {tag} in {places}, so save it first, pick one from `corkserve models "
        "list`, or set CORKSERVE_HOME to the home that has it."
    )


def locate_all(tag: Tag | str) -> list[Path]:
    """The folder of one version, or those of all if `tag` is a name alone."""
    tag = Tag.from_taglike(tag)
    if tag.version is not None:
        return [locate(tag)]
    if found := _versions(tag.name):
        return list(found.values())
    raise _not_found(tag)


def list_models(tag: Tag | str | None = None) -> list[Model]:
    """Every model, or those that `tag` names: by name, and then the oldest first."""
    found: Iterable[Path]
    if tag:
        found = locate_all(tag)
    else:
        names = {name for root in folders.all_roots() for name in folders.names_in(root)}
        found = (folder for name in names for folder in _versions(name).values())
    models = []
    for folder in found:
        try:
            with contextlib.suppress(NotFound):  # Deleted just now.
                models.append(_open(folder))
        except UnreadableModel as error:
            log.warning("%s", error)
    return sorted(models, key=lambda model: (model.tag.name, model.creation_time))


def delete(tag: Tag | str) -> None:
    """Delete one version, or every version if `tag` is a name alone."""
    for folder in locate_deletable(tag):
        folders.remove(folder, folders.own_root())
        pins.unpin(folder.parent.name)


def locate_deletable(tag: Tag | str) -> list[Path]:
    found = locate_all(tag)
    if own := [folder for folder in found if folder.parents[1] == folders.own_root()]:
        return own
    raise CorkserveException(
        f"{tag} is in BentoML's store, {found[0].parents[1]}, which corkserve never changes. "
        "Use `bentoml models delete`."
    )


@contextlib.contextmanager
def create(
    name: Tag | str,
    *,
    labels: Mapping[str, Any] | None = None,
    metadata: Mapping[str, Any] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    external_modules: Sequence[ModuleType] | None = None,
    signatures: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    module: str = "",
    api_version: str | None = None,  # BentoML's, which versions its own loaders.
    context: ModelContext | None = None,
) -> Iterator[Model]:
    """Save whatever the block writes to `model.path`. If the block raises, nothing is saved."""
    info = ModelInfo(
        _new_tag(name),
        module,
        {str(key): str(value) for key, value in (labels or {}).items()},
        dict(options or {}),
        dict(metadata or {}),
        context or ModelContext(),
        read_signatures(signatures or {}),
        datetime.now(timezone.utc),
    )
    render_manifest(info)  # To fail before gigabytes are written.
    root = folders.own_root()
    with folders.staging_folder(root) as staged, pickles.by_value(external_modules or ()):
        model = Model(staged, info, dict(custom_objects or {}))
        yield model
        _finish(model)
        model.path = str(folders.publish(staged, root, info.tag))
    if not pins.is_serving():  # As in a deployment hook, which saves what the workers will load.
        pins.unpin(info.name)


def _new_tag(name: Tag | str) -> Tag:
    tag = Tag.from_taglike(name)
    if tag.version == "latest":
        raise InvalidName(f"'latest' means the newest version. Save the model as {tag.name!r}.")
    if tag.version in _versions(tag.name):
        raise folders.already_saved(tag)
    return Tag(tag.name, tag.version or new_version())


def _finish(model: Model) -> None:
    if os.path.lexists(model.path_of(MANIFEST)):
        raise CorkserveException(
            f"{model.tag.name} has a file named {MANIFEST}, which is the store's own name for a "
            "manifest. Rename it, or put it in a subfolder."
        )
    if model.custom_objects:
        pickles.write(model.custom_objects, model.path_of(CUSTOM_OBJECTS))
    # Stamped last, so that `latest` is the save that finished last.
    model.info = dataclasses.replace(model.info, creation_time=datetime.now(timezone.utc))
    Path(model.path_of(MANIFEST)).write_text(render_manifest(model.info), "utf-8")
