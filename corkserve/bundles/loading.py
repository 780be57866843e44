"""`corkserve.load()`: imports the service of a target or of a bundle into this process."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from corkserve.bundles.serving import enter, find_bundle
from corkserve.configuration.bundled import served_bundle
from corkserve.exceptions import ImportServiceError, StateException
from corkserve.framework.startup.serve_options import Target
from corkserve.framework.startup.targets import import_service, locate


def load(
    bento_identifier: Any = ".",
    working_dir: str | os.PathLike[str] | None = None,
    reload: bool = False,
    standalone_load: bool = False,
) -> Any:
    """Import a target of `corkserve serve`, or a bundle, and return its service. Nothing starts.

    With `reload`, its module runs again if it was imported already. With `standalone_load`, the
    process stays in its folder. A bundle's models, arguments and variables stay in force.
    """
    name = os.path.expanduser(str(getattr(bento_identifier, "tag", bento_identifier)))
    target = Target(name, Path(working_dir or ".").expanduser().resolve())
    if bundle := find_bundle(target):
        if (loaded := served_bundle()).name and loaded.folder != bundle.path:
            raise StateException(
                f"This process has the models and arguments of {loaded.name}:{loaded.version}. "
                f"Load {bundle.tag} in another, or start it with serve()."
            )
        target = enter(bundle)
    folder, module, _, is_adapter = locate(*target)
    if is_adapter:
        raise ImportServiceError(f"{name} is a model, with no service to import. Use serve().")
    if reload:
        sys.modules.pop(module, None)
    elif _is_from_elsewhere(module, folder):
        raise ImportServiceError(
            f"Another module named {module!r} is imported already. Replace it with reload=True."
        )
    service = import_service(*target).service
    if standalone_load:
        os.chdir(folder)
    return service


def _is_from_elsewhere(module: str, folder: Path) -> bool:
    """Most projects call theirs `service`, and Python keeps one module for each name."""
    own = folder.joinpath(*module.split(".")).with_suffix(".py")
    imported = getattr(sys.modules.get(module), "__file__", None)
    return bool(imported and own.is_file() and own.resolve() != Path(imported).resolve())
