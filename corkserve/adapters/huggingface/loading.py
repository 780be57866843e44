"""Loads a checkpoint's weights on the best device, in the form that is quickest there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers

from corkserve.adapters.huggingface.checkpoint import Checkpoint
from corkserve.exceptions import ConfigurationError
from corkserve.runners import loaded_models

T = TypeVar("T")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def dtype_of(checkpoint: Checkpoint) -> str:
    # Many CPUs only emulate the 16-bit types in which models are saved.
    return "float32" if checkpoint.dtype == "auto" and DEVICE == "cpu" else checkpoint.dtype


def load(checkpoint: Checkpoint, loader: Callable[..., T], **options: Any) -> T:
    """Calls a library's `from_pretrained`, or its like."""
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    trust = checkpoint.trust_remote_code  # None would make the library ask on the terminal.
    try:
        loaded = loader(
            checkpoint.name, revision=checkpoint.revision, trust_remote_code=bool(trust), **options
        )
    except (OSError, ValueError) as error:
        if not trust and "trust_remote_code" in str(error):
            raise checkpoint.needs_trust() from None
        raise ConfigurationError(f"{checkpoint.name} cannot be loaded: {error}") from None
    if tag := checkpoint.tag():
        loaded_models.add(tag)
    return loaded
