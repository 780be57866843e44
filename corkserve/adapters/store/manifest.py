"""`model.yaml`: what is known of a saved model without loading it.

Format 1 has BentoML's keys and `format_version`. BentoML's own manifests lack only that key.
"""

from __future__ import annotations

import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import yaml

from corkserve._version import __version__
from corkserve.adapters.store.tags import Tag
from corkserve.exceptions import ConfigurationError, CorkserveException
from corkserve.framework.services.api import batch_dims

FORMAT_VERSION = 1
MANIFEST = "model.yaml"

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DAMAGE = (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError, ConfigurationError)
_SIGNATURE_KEYS = ("batchable", "batch_dim", "input_spec", "output_spec")


class UnreadableModel(CorkserveException):
    """A model's manifest is damaged, or in a later format."""


@dataclass(frozen=True)
class ModelSignature:
    """Whether one method of a saved model is batchable, and along which axes."""

    batchable: bool = False
    batch_dim: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class ModelContext:
    """What a model was saved with."""

    framework_name: str = ""
    framework_versions: dict[str, str] = field(default_factory=dict)
    python_version: str = field(default_factory=platform.python_version)


@dataclass(frozen=True)
class ModelInfo:
    """The contents of a model's manifest."""

    tag: Tag
    module: str  # Such as "corkserve.onnx" or "bentoml.onnx". Empty for plain files.
    labels: dict[str, str]
    options: dict[str, Any]
    metadata: dict[str, Any]
    context: ModelContext
    signatures: dict[str, ModelSignature]
    creation_time: datetime

    @property
    def name(self) -> str:
        return self.tag.name

    @property
    def version(self) -> str | None:
        return self.tag.version

    def to_dict(self) -> dict[str, Any]:
        document = {"name": self.name, "version": self.version, **asdict(self)}
        del document["tag"]
        return {**document, "creation_time": self.creation_time.isoformat()}


def read_signatures(signatures: Mapping[str, Any]) -> dict[str, ModelSignature]:
    return {name: _read_signature(name, given) for name, given in signatures.items()}


def _read_signature(method: str, given: Any) -> ModelSignature:
    keys = asdict(given) if isinstance(given, ModelSignature) else given
    if (
        not isinstance(keys, Mapping)
        or keys.keys() - _SIGNATURE_KEYS
        or keys.get("batchable", False) not in (True, False)
    ):
        raise ConfigurationError(
            f"The signature of {method!r} is {given!r}. Write it as "
            '{"batchable": True, "batch_dim": 0}; both keys are optional.'
        )
    dims = batch_dims(repr(method), keys.get("batch_dim", 0))
    return ModelSignature(bool(keys.get("batchable")), dims)


def render_manifest(info: ModelInfo) -> str:
    header = {"format_version": FORMAT_VERSION, "corkserve_version": __version__}
    try:
        return yaml.dump(header | info.to_dict(), Dumper=_Dumper, sort_keys=False)
    except yaml.representer.RepresenterError as error:
        raise ConfigurationError(
            f"The metadata and options of {info.name} can hold text, numbers, dates, lists and "
            f"dicts, but not a {type(error.args[-1]).__name__}. Put that in custom_objects."
        ) from None


class _Dumper(yaml.SafeDumper):
    """Writes the manifest as plain YAML."""

    def represent_data(self, data: Any) -> yaml.Node:
        # A score is often a NumPy number, and a list of classes an array.
        return super().represent_data(data.tolist() if hasattr(data, "tolist") else data)


def read_manifest(folder: Path, is_stored: bool = True) -> ModelInfo:
    """In a store the tag comes from the folders' names, so that it leads back to `folder`."""
    path = folder / MANIFEST
    try:
        document = yaml.load(path.read_bytes(), _LOADER)
        if int(document.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise UnreadableModel(
                f"{path} has format {document['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade corkserve."
            )
        if is_stored:
            return _to_info(Tag(folder.parent.name, folder.name), document)
        return _to_info(Tag(str(document["name"]), str(document["version"])), document)
    except _DAMAGE as error:
        raise UnreadableModel(
            f"{path} is damaged ({type(error).__name__}: {error}). Delete the model and save it "
            "again."
        ) from None


def _to_info(tag: Tag, document: Mapping[str, Any]) -> ModelInfo:
    created = datetime.fromisoformat(str(document["creation_time"]).replace("Z", "+00:00"))
    context = document.get("context") or {}
    return ModelInfo(
        tag,
        str(document.get("module") or ""),
        dict(document.get("labels") or {}),
        dict(document.get("options") or {}),
        dict(document.get("metadata") or {}),
        ModelContext(
            context.get("framework_name", ""),
            dict(context.get("framework_versions") or {}),
            str(context.get("python_version", "")),
        ),
        read_signatures(document.get("signatures") or {}),
        created if created.tzinfo else created.replace(tzinfo=timezone.utc),
    )
