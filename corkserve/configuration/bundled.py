"""What every process of a server knows of the bundle that it serves, from one variable."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

BUNDLE_VARIABLE = "_CORKSERVE_BUNDLE"
MODELS = "models"  # A bundle's own model store.
HUB_MODELS = "huggingface"  # In an image: a folder of files for each commit.


class Bundled(NamedTuple):
    """A bundle's tag and folder, and the versions that it gives to models."""

    name: str = ""
    version: str = "not available"
    folder: str = ""
    latest: Mapping[str, str] = {}  # The version that `latest` means, by a model's name.
    aliases: Mapping[str, str] = {}  # The tag that each stands for.
    commits: Mapping[str, str] = {}  # By `OWNER/NAME@REVISION`.

    def as_variable(self) -> dict[str, str]:
        return {BUNDLE_VARIABLE: json.dumps(self)}

    def hub_model(self, name: str, revision: str | None) -> tuple[str, str | None]:
        """The name and the revision to load a model of the Hub by. In an image, it is a folder."""
        commit = self.commits.get(f"{name}@{revision or 'main'}")
        if commit and (folder := Path(self.folder, HUB_MODELS, commit)).is_dir():
            return str(folder), None
        return name, commit or revision


def served_bundle() -> Bundled:
    """When source is served, this has no name and fixes no version."""
    return Bundled(*json.loads(os.environ.get(BUNDLE_VARIABLE, "[]")))
