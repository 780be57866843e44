"""Converts `hf:OWNER/NAME` or `hf:./folder` to an `Application`."""

from __future__ import annotations

import os
from typing import Any

from corkserve.adapters.huggingface.checkpoint import Checkpoint, Kind
from corkserve.adapters.huggingface.services import Embedder, LanguageModel, Reranker
from corkserve.configuration.bundled import served_bundle
from corkserve.framework.application import Application
from corkserve.framework.services.service import service

_BASES = {Kind.EMBEDDER: Embedder, Kind.RERANKER: Reranker, Kind.LANGUAGE_MODEL: LanguageModel}


def load_application(name: str) -> Application:
    """The service that a user would write for this model. A folder is relative to this process."""
    checkpoint = Checkpoint(*served_bundle().hub_model(os.path.expanduser(name), None))
    checkpoint.check()
    kind = checkpoint.kind()
    base = _BASES[kind]
    served: Any = type(base.__name__, (base,), {"model_id": name})
    service(description=f"{name}, {kind.value}.")(served)
    application: Application = served.__corkserve__.application()
    return application
