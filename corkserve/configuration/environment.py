"""Environment variables, each of which has a `CORKSERVE_` and a `BENTOML_` spelling."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

SERVER_FOLDER_VARIABLE = "_CORKSERVE_SERVER_FOLDER"
GRPC_ADDRESS_VARIABLE = "_CORKSERVE_GRPC_ADDRESS"  # The supervisor has picked its port.
METRICS_ADDRESS_VARIABLE = "_CORKSERVE_METRICS_ADDRESS"  # Likewise.
DEVELOPMENT_VARIABLE = "_CORKSERVE_DEVELOPMENT"  # Not empty under `--development`.
PINS_VARIABLE = "_CORKSERVE_PINS"  # As JSON, what `latest` is in one worker, by model.
ROLLOUT_VARIABLE = "_CORKSERVE_ROLLOUT"  # As JSON, a worker's place in its rollout.
HOME_VARIABLES = ("CORKSERVE_HOME", "BENTOML_HOME")
DTYPE_VARIABLE = "CORKSERVE_DTYPE"  # What `--dtype` sets, for Hugging Face models.
DTYPES = ("auto", "float32", "bfloat16", "float16")


def variable_name(name: str, environ: Mapping[str, str] = os.environ) -> str | None:
    """The spelling of `name` that is in force, if any. An empty variable counts as unset."""
    for spelling in (f"CORKSERVE_{name}", f"BENTOML_{name}"):
        if environ.get(spelling, "").strip():
            return spelling
    return None


def variable(name: str, environ: Mapping[str, str] = os.environ) -> str | None:
    """The value of `CORKSERVE_<name>`, or else of `BENTOML_<name>`, or else None."""
    spelling = variable_name(name, environ)
    return environ[spelling] if spelling else None


def home_folder() -> Path:
    return Path((variable("HOME") or "~/.corkserve").strip()).expanduser().absolute()


def server_folder() -> Path | None:
    """Where the processes of one server agree on something, such as what `latest` means."""
    folder = os.environ.get(SERVER_FOLDER_VARIABLE)
    return Path(folder) if folder and os.path.isdir(folder) else None
