"""Tells a bundle's tag from a module's attribute, and makes this process serve a bundle."""

from __future__ import annotations

import contextlib
import os
import symtable
import sys
from importlib.machinery import PathFinder
from importlib.util import decode_source
from pathlib import Path
from typing import TYPE_CHECKING

from corkserve.adapters.names import is_valid_name
from corkserve.bundles import layout
from corkserve.configuration.arguments import give_arguments, given_arguments
from corkserve.configuration.bundled import Bundled
from corkserve.framework.startup.serve_options import Target

if TYPE_CHECKING:
    from corkserve.bundles.store import Bundle


def find_bundle(target: Target) -> Bundle | None:
    """The bundle that a tag or a folder names. A module's attribute comes before a tag."""
    name, _, version = target.name.partition(":")
    folder = target.working_dir / target.name
    is_folder = os.path.isfile(folder / layout.MANIFEST)
    is_stored = is_valid_name(name) and os.path.isdir(layout.root() / name)
    if not (is_folder or (is_stored and not _names_source(name, version, target.working_dir))):
        return None
    from corkserve.bundles import store

    return store.Bundle.at(folder) if is_folder else store.get(target.name)


def _names_source(name: str, attribute: str, working_dir: Path) -> bool:
    """A bundle is often named after its package, so for `NAME:TAG` a module must have `TAG`."""
    places = [str(working_dir), *sys.path]
    spec = PathFinder.find_spec(name.partition(".")[0], places)
    if spec is None and not (working_dir / name).exists():
        return False
    versions = ("latest", *os.listdir(layout.root() / name))
    if attribute not in versions:
        return True
    if spec is None or spec.origin is None:
        return False
    with contextlib.suppress(SyntaxError, ValueError):
        source = decode_source(Path(spec.origin).read_bytes())
        return attribute in symtable.symtable(source, name, "exec").get_identifiers()
    return False


def enter(bundle: Bundle) -> Target:
    """Sets the variables by which this process and its children serve `bundle`."""
    info, models = bundle.info, bundle.info.models
    commits = {f"{each.model_id}@{each.revision}": each.commit for each in models.hub}
    bundled = Bundled(info.name, info.version, bundle.path, models.latest, models.aliases, commits)
    os.environ.update(bundled.as_variable())
    give_arguments(info.args | given_arguments())
    for each in info.envs:
        if each.value and each.stage != "build":
            os.environ.setdefault(each.name, each.value)
    source = Path(bundle.path, layout.SOURCE)
    if info.is_src_layout:
        import_from(source / "src")
    return Target(info.service, source)


def import_from(folder: Path) -> None:
    """As an editable install would, for this process and its children."""
    sys.path.insert(0, str(folder))
    paths = (str(folder), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def resolve_target(name: str, working_dir: Path) -> Target:
    """What to import for TARGET: itself, or the source of the bundle that it names."""
    target = Target(name, working_dir)
    return enter(bundle) if (bundle := find_bundle(target)) else target
