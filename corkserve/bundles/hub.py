"""Models of the Hugging Face Hub. A build pins each to a commit, and an image gets its files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import msgspec

from corkserve.adapters.store.frameworks.common import require
from corkserve.bundles.checksums import files_under
from corkserve.bundles.manifest import HubModel
from corkserve.configuration.environment import variable
from corkserve.exceptions import NotFound

# A repository often has the same weights for several other runtimes.
_OTHER_FORMATS = [
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*"),
    *("*.onnx", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.tflite"),
]


def pinned(model: HubModel) -> HubModel:
    """With no network, the revision is where it was when it was last downloaded."""
    api = require("huggingface_hub").HfApi(model.endpoint)
    try:
        commit = api.model_info(model.model_id, revision=model.revision).sha
    except Exception:  # The library passes on the errors of whichever HTTP client it uses.
        commit = _download(model, model.revision, [], None, is_local=True).name
    return msgspec.structs.replace(model, commit=commit)


def files_of(model: HubModel) -> dict[str, Path]:
    if not model.is_checkpoint:
        return _matching_files(model, model.exclude)
    files = _matching_files(model, [*_OTHER_FORMATS, "pytorch_model*.bin"])
    has_weights = any(name.endswith(".safetensors") and os.sep not in name for name in files)
    return files if has_weights else _matching_files(model, _OTHER_FORMATS)


def _matching_files(model: HubModel, exclude: list[str] | None) -> dict[str, Path]:
    """The cache's folder may also hold what others have downloaded."""
    cached = files_under(_download(model, model.commit, model.include, exclude))
    names = require("huggingface_hub").utils.filter_repo_objects(
        cached, allow_patterns=model.include, ignore_patterns=exclude
    )
    return {name: cached[name] for name in names if cached[name].is_file()}


def _download(
    model: HubModel, revision: str, include: Any, exclude: Any, is_local: bool = False
) -> Path:
    hub = require("huggingface_hub")
    try:
        folder = hub.snapshot_download(
            model.model_id,
            revision=revision,
            endpoint=model.endpoint,
            cache_dir=variable("HF_CACHE_DIR"),
            allow_patterns=include,
            ignore_patterns=exclude,
            local_files_only=is_local,
        )
    except (OSError, ValueError):
        raise NotFound(
            f"The Hub does not give out {model.model_id} at {revision}, so check its name and the "
            "network, and set HF_TOKEN if it is private or gated."
        ) from None
    return Path(folder)
