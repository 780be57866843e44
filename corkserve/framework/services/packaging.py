"""The arguments of `@service` that BentoML has for packaging. Only `envs` matters to serving."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from corkserve.exceptions import ConfigurationError


def read_envs(service_name: str, envs: Any) -> dict[str, str | None]:
    """Each variable that is for run time, and its default."""
    variables = {}
    for entry in envs if isinstance(envs, (list, tuple)) else [{}]:
        name = entry.get("name") if isinstance(entry, Mapping) else None
        if not (isinstance(name, str) and name and "=" not in name):
            raise ConfigurationError(
                f"envs of {service_name} must be a list like "
                '[{"name": "HF_HOME", "value": "/models"}].'
            )
        if entry.get("stage") != "build":
            value = entry.get("value")
            variables[name] = None if value in (None, "") else str(value)
    return variables
