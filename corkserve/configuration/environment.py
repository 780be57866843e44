"""Environment variables, each of which has a `CORKSERVE_` and a `BENTOML_` spelling."""

from __future__ import annotations

import os
from collections.abc import Mapping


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
