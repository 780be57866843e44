"""Tells a bundle's tag from a module's attribute, and makes this process serve a bundle."""

from __future__ import annotations

import os
import symtable
import sys
from importlib.machinery import PathFinder
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from corkserve.adapters.names import is_valid_name
from corkserve.bundles import layout
from corkserve.configuration.bundled import Bundled
from corkserve.configuration.environment import variable_name
from corkserve.exceptions import ConfigurationError
from corkserve.framework.startup.serve_options import Target

if TYPE_CHECKING:
    from corkserve.bundles.store import Bundle


def find_bundle(target: Target) -> Bundle | None:
    """The bundle that a tag or a folder names. A module's attribute comes before a tag."""
    folder = target.working_dir / target.name
    if folder.suffix == layout.SUFFIX and os.path.isfile(folder):
        raise ConfigurationError(
            f"{target.name} is an exported bundle, so run `corkserve import {target.name}`, and "
            "then name the tag that it prints."
        )
    is_folder = os.path.isfile(folder / layout.MANIFEST)
    if not (is_folder or _is_tag(target)):
        return None
    from corkserve.bundles import store

    return store.Bundle.at(folder) if is_folder else store.get(target.name)


def _is_tag(target: Target) -> bool:
    name, _, version = target.name.partition(":")
    stored = layout.root() / name
    if not (is_valid_name(name) and (os.path.isdir(stored) or version == "latest")):
        return False
    top = name.partition(".")[0]
    spec = PathFinder.find_spec(top, [str(target.working_dir)]) or find_spec(top)
    if spec is None and not (target.working_dir / name).exists():
        return True
    # A bundle is often named after its package, which wins only if it may have that attribute.
    is_version = version and os.path.isdir(stored if version == "latest" else stored / version)
    if not is_version or top != name:
        return False
    return not (spec and spec.origin and _may_define(Path(spec.origin), version))


def _may_define(module: Path, name: str) -> bool:
    """Without importing it, which the supervisor never does."""
    try:
        source = decode_source(module.read_bytes())
        return name in symtable.symtable(source, str(module), "exec").get_identifiers()
    except (OSError, SyntaxError, ValueError):
        return False


def enter(bundle: Bundle) -> Target:
    """Sets the variables by which this process and its children serve `bundle`."""
    from corkserve.configuration.arguments import give_arguments, given_arguments

    info, models = bundle.info, bundle.info.models
    commits = {f"{each.model_id}@{each.revision}": each.commit for each in models.hub}
    bundled = Bundled(info.name, info.version, bundle.path, models.latest, models.aliases, commits)
    os.environ.update(bundled.as_variable())
    give_arguments(info.args | given_arguments())
    source = Path(bundle.path, layout.SOURCE)
    for each in info.envs:
        if each.value and each.stage != "build":
            is_in_force = os.environ.setdefault(each.name, each.value) == each.value
            names_file = each.name == variable_name("CONFIG") and (source / each.value).is_file()
            if is_in_force and names_file:  # The server may be started in any folder.
                os.environ[each.name] = str(source / each.value)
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
