"""Carries the configuration that is in force here to the pods, without its secrets.

Code and defaults are in the image. Whatever won over them, from a file or a variable, goes into
one `CORKSERVE_CONFIG_OVERRIDES`. It is part of the pod's template, so a change rolls the pods, and
a rollback brings the old settings back. A secret is replaced by a variable that a Secret fills.
"""

from __future__ import annotations

import json
import os
import re
from collections import UserDict
from collections.abc import Sequence
from typing import Any

from corkserve.configuration import schema
from corkserve.configuration.resolve import Declared, Resolved
from corkserve.configuration.value_types import expand_variables
from corkserve.kubernetes.sizing import PodSize

TLS_FOLDER = "/etc/corkserve/tls"
_TLS_FILES = {"certfile": "tls.crt", "keyfile": "tls.key", "ca_certs": "ca.crt"}
# For proxies to learn that a pod is leaving. A preStop sleep would not close open connections.
_SHUTDOWN_DELAY_S = 10
_SERVER = "api_server."
_DECIDED_BY_FLAGS = (f"{_SERVER}http.host", f"{_SERVER}http.port", f"{_SERVER}grpc_port")


class Overrides:
    """Collects the settings that the pods need, and the secrets and files that they name."""

    def __init__(self, resolved: Resolved, declared: Sequence[Declared]) -> None:
        self.secrets = _variables_in_code(declared)  # Variables that must come from the Secret.
        self.tls_files: list[str] = []
        self._settings = resolved.settings
        self._values: dict[str, Any] = {}
        # The entry service's own keys carry its traffic. As the server's, they would reach further.
        has_own_traffic = declared[0].kind == "service"
        for key, effective in resolved.values.items():
            is_repeated = has_own_traffic and key.startswith(f"{_SERVER}traffic.")
            if effective.source not in ("default", "code") and not is_repeated:
                self._add(key, effective.value)
        self.shutdown_delay_s = self._settings.server.shutdown_delay_s or _SHUTDOWN_DELAY_S
        self._values[f"{_SERVER}shutdown_delay_s"] = self.shutdown_delay_s
        if self._settings.server.ssl.enabled:
            self._mount_certificates()

    def fit(self, runner: str, size: PodSize) -> None:
        """A pod sees all of its node's cores, and only its own GPUs, numbered from 0."""
        self._values[f"runners.{runner}.resources.cpu"] = size.cpu
        if isinstance(self._settings.runners[runner].resources.gpu, tuple):
            self._values[f"runners.{runner}.resources.gpu"] = size.gpus

    def as_json(self) -> str:
        return json.dumps(self._values, indent=2)

    def _add(self, full_key: str, value: Any) -> None:
        section, _, key = full_key.partition(".")
        if schema.is_secret_option(key) and value is not None:
            variable = re.sub(r"\W", "_", f"runners.{key}", flags=re.ASCII).upper()
            self._values[f"runners.{key}"] = f"${{{variable}}}"
            self.secrets.append(variable)
        elif section != "api_server":
            # A rule for buckets is shown beside the sizes that it gave, and those are enough.
            if f".{schema.BUCKETS}." not in key:
                self._values[f"runners.{key}"] = _literal(value)  # `services` reaches the server.
        elif schema.SERVER.keys[key].secret and value is not None:
            variable = full_key.replace(".", "_").upper()
            self._values[full_key] = f"${{{variable}}}"
            self.secrets.append(variable)
        elif full_key not in _DECIDED_BY_FLAGS:
            self._values[full_key] = _literal(value)

    def _mount_certificates(self) -> None:
        """Runner servers use the API's certificate, whatever its names: the token proves them."""
        for key, file in _TLS_FILES.items():
            if key != "ca_certs" or self._settings.server.ssl.ca_certs:
                self._values[f"{_SERVER}ssl.{key}"] = f"{TLS_FOLDER}/{file}"
                self.tls_files.append(file)


def _literal(value: Any) -> Any:
    """Escapes `${`. Variables are already expanded, so whatever looks like one is text."""
    if isinstance(value, str):
        return value.replace("${", "$${")
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    return value


def _variables_in_code(declared: Sequence[Declared]) -> list[str]:
    """The `${NAME}`s in decorators' arguments that are set here. The pods read them afresh."""
    environ = _WatchedEnviron()
    for each in declared:
        for arguments in (each.code, *each.methods.values()):
            expand_variables(dict(arguments), environ, each.name)
    return sorted(environ.read)


class _WatchedEnviron(UserDict[str, str]):
    """The environment, with a record of which variables were read."""

    def __init__(self) -> None:
        super().__init__(os.environ)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> str:
        value = self.data[name]
        self.read.add(name)
        return value
