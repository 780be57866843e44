"""Converts an ASGI scope so that the API server can send it to a worker."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Mapping
from typing import Any

VARIABLES_KEY = "corkserve.context_variables"  # See `context_variables.py`.

# The keys that describe the request, and so have a meaning in another process.
_PLAIN_KEYS = (
    *("type", "http_version", "method", "scheme", "path", "raw_path", "root_path"),
    *("query_string", "headers", "client", "server", "subprotocols"),
)
# Where middleware leaves what it has found out, beside `state`.
_MIDDLEWARE_KEYS = ("user", "auth", "session")


def plain_scope(scope: Mapping[str, Any]) -> dict[str, Any]:
    """The request alone, without what middleware has added. It needs no `restore_scope`."""
    return {key: scope[key] for key in _PLAIN_KEYS if key in scope}


def portable_scope(scope: Mapping[str, Any]) -> dict[str, Any]:
    portable = plain_scope(scope)
    portable["state"] = _pickled(scope.get("state", {}))
    portable["added"] = _pickled({key: scope[key] for key in _MIDDLEWARE_KEYS if key in scope})
    if VARIABLES_KEY in scope:
        portable[VARIABLES_KEY] = scope[VARIABLES_KEY]
    return portable


def restore_scope(portable: Mapping[str, Any]) -> dict[str, Any]:
    scope = dict(portable)
    scope["headers"] = [tuple(pair) for pair in scope["headers"]]
    scope["state"] = _unpickled(scope.get("state", {}))
    scope.update(_unpickled(scope.pop("added", {})))
    return scope


def _pickled(values: Mapping[str, Any]) -> dict[str, bytes]:
    pickles = {}
    for key, value in values.items():
        with contextlib.suppress(Exception):  # A lock or a connection stays in its process.
            pickles[key] = pickle.dumps(value)
    return pickles


def _unpickled(pickles: Mapping[str, bytes]) -> dict[str, Any]:
    return {key: pickle.loads(data) for key, data in pickles.items()}
