"""A bundle's manifest. Later releases must read every format that was ever written."""

from __future__ import annotations

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from corkserve.adapters.store.tags import Tag
from corkserve.bundles.layout import MANIFEST
from corkserve.exceptions import CorkserveException

FORMAT_VERSION = 1

VariableName = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]*\Z")]


class UnreadableBundle(CorkserveException):
    """A bundle is damaged, or in the format of a later release."""


class Variable(msgspec.Struct):
    """An entry of `envs`."""

    name: VariableName
    value: str = ""
    stage: Annotated[str, msgspec.Meta(pattern=r"\A(all|build|runtime)\Z")] = "all"


class HubModel(msgspec.Struct):
    """A repository of the Hugging Face Hub, and the commit that its revision was at."""

    model_id: str
    revision: str = "main"
    commit: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]*\Z")] = ""
    endpoint: str | None = None
    include: list[str] | None = None
    exclude: list[str] | None = None
    is_checkpoint: bool = False  # corkserve loads it, and so knows which files it needs.


class Models(msgspec.Struct):
    """The exact versions of a bundle's models."""

    saved: list[str] = []  # Their tags.
    latest: dict[str, str] = {}
    aliases: dict[str, str] = {}
    hub: list[HubModel] = []
    unpinned: list[str] = []  # A sentence on each that the build could not pin.

    @property
    def tags(self) -> list[str]:
        return [*self.saved, *dict.fromkeys(f"{m.model_id}:{m.commit}" for m in self.hub)]


class ImageSteps(msgspec.Struct):
    """What a Dockerfile is written from."""

    base_image: str
    python_version: str
    platform: str  # As container engines name it.
    is_locked: bool
    commands: list[str] = []
    post_commands: list[str] = []
    early_files: list[str] = []  # In the bundle. They are copied before packages are installed.
    variables: dict[VariableName, str] = {}  # `docker.env`.


class Manifest(msgspec.Struct, kw_only=True):
    """All that is known of a bundle without reading its files."""

    format_version: int = FORMAT_VERSION
    name: str
    version: str
    creation_time: Annotated[datetime, msgspec.Meta(tz=True)]
    digest: str  # Equal for two builds of the same inputs.
    corkserve_version: str
    service: str  # A target, relative to the source.
    is_src_layout: bool = False  # The source has a `src` folder that modules are imported from.
    port: int
    description: str = ""
    labels: dict[str, str] = {}
    envs: list[Variable] = []
    args: dict[str, Any] = {}
    models: Models
    image: ImageSteps

    @property
    def tag(self) -> Tag:
        return Tag(self.name, self.version)


def render_manifest(manifest: Manifest) -> str:
    return yaml.safe_dump(msgspec.to_builtins(manifest), sort_keys=False, allow_unicode=True)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        document = yaml.safe_load(path.read_bytes())
        if (found := document["format_version"]) > FORMAT_VERSION:
            raise UnreadableBundle(
                f"{path} has format {found} and this release reads up to {FORMAT_VERSION}, so "
                "upgrade corkserve."
            )
        return msgspec.convert(document, Manifest)
    except (yaml.YAMLError, msgspec.ValidationError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise UnreadableBundle(
            f"{path} is damaged ({cause}), so delete the bundle, and build or import it again."
        ) from None
