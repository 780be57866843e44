"""What a service's code says of its bundle. A build learns it in a process of its own."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from corkserve.bundles.manifest import HubModel, Variable
from corkserve.exceptions import ImportServiceError
from corkserve.images import Image

# The current folder is not the project's, and must not be imported from.
_BOOT = f"import sys; del sys.path[0]; import {__package__}.inspection as m; m.main()"


class ModelNeeds(msgspec.Struct):
    """The models that a service's code names."""

    required: list[str]  # Tags as they were written. These must exist.
    mentioned: dict[str, str]  # Those that a method may load, with where.
    hub: list[HubModel]
    unpinned: list[str]  # A sentence on each that no build can pin.


class Needs(msgspec.Struct, kw_only=True):
    """What a service's code says of its bundle."""

    name: str
    target: str
    is_named_after_folder: bool  # As a Triton model and an Inferless app are.
    port: int
    description: str
    image: Image | None
    labels: dict[str, str]
    envs: list[Variable]
    secrets: list[str]  # Those of `envs` whose value is left out.
    extras: list[str]  # Of corkserve.
    models: ModelNeeds
    packages: dict[str, list[str]]  # The installed packages that can supply an import, by it.
    files: dict[str, bool]  # The project's modules, and whether the import has run each.
    unused: list[str]  # What has no effect.


def inspect_apart(target: str, folder: Path, env: dict[str, str]) -> Needs:
    """The caller's modules stay as they are, and what the service prints goes to stderr."""
    with tempfile.NamedTemporaryFile() as result:
        command = [sys.executable, "-c", _BOOT, target, str(folder), result.name]
        subprocess.run(command, env=os.environ | env, stdin=subprocess.DEVNULL, stdout=2)
        written = result.read()
    if not written:
        raise ImportServiceError("The service cannot be imported, for the reason above.")
    found: Needs | str = msgspec.json.decode(written, type=Needs | str)
    if isinstance(found, str):
        raise ImportServiceError(found)
    return found
