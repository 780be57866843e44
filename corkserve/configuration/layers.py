"""Gathers every value that anyone set, checks it, and ranks it against the others."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from importlib.resources import files
from typing import Any

from corkserve.configuration import schema
from corkserve.configuration.api_keys import ApiKeysError
from corkserve.configuration.conventions import conventions
from corkserve.configuration.declared import Declared
from corkserve.configuration.environment import variable_name
from corkserve.configuration.parsing import (
    Entry,
    flatten,
    parse_json,
    parse_options,
    parse_yaml,
    read_yaml_file,
)
from corkserve.configuration.scope import Scope, place, place_in_method, unknown_key
from corkserve.configuration.value_types import ValueType, expand_variables
from corkserve.exceptions import ConfigurationError

_VARIABLES = {
    "HOST": "http.host",
    "PORT": "http.port",
    "API_WORKERS": "workers",
    "TIMEOUT": "traffic.timeout",
}


class Layer(IntEnum):
    """Where a value was set, weakest first."""

    DEFAULT = 0
    GLOBAL_FILE = 1
    CODE = 2
    NAMED_FILE = 3
    OVERRIDES = 4
    OPTIONS = 5
    VARIABLE = 6
    FLAG = 7


@dataclass(frozen=True)
class Assignment:
    """One checked value for one setting."""

    layer: Layer
    scope: Scope
    key: str
    value: Any
    source: str

    @property
    def rank(self) -> tuple[int, bool, bool, int]:
        """Within a layer the narrower scope wins, and then the later of `schema.SECTIONS`."""
        section = list(schema.SECTIONS).index(self.scope.section)
        return self.layer, bool(self.scope.method), bool(self.scope.name), section


class Layers:
    """Reads each layer, and keeps its checked values as assignments."""

    def __init__(self, declared: Sequence[Declared], environ: Mapping[str, str]) -> None:
        self._declared = declared
        self._environ = environ
        self._assignments: dict[tuple[Layer, Scope, str], Assignment] = {}
        self.inert: list[str] = []  # BentoML's keys that were set and have no effect
        self.notices: list[str] = []

    @property
    def assignments(self) -> list[Assignment]:
        return list(self._assignments.values())

    def read_defaults(self) -> None:
        text = (files(__package__) / "default_configuration.yaml").read_text("utf-8")
        self._read_tree(Layer.DEFAULT, parse_yaml(text, "default", with_lines=False), "default")

    def read_code(self, declared: Declared) -> None:
        scope = Scope("services", declared.name)
        for entry in flatten(declared.defaults, "default"):
            self._add(Layer.DEFAULT, scope, entry.key, entry)
        for entry in flatten(declared.code, f"code of {declared.name}"):
            if scope.accepted.knows(entry.key):
                self._add(Layer.CODE, scope, entry.key, entry)
            elif conventions().ignores_unknown_keywords:
                self.inert.append(entry.key)
            else:
                raise unknown_key(entry, scope, entry.path)
        for method, arguments in declared.methods.items():
            scope = Scope("services", declared.name, method)
            for entry in flatten(arguments, f"code of {declared.name}.{method}"):
                self._add(Layer.CODE, *place_in_method(entry, scope, entry.path), entry)

    def read_environment(self) -> None:
        environ = self._environ
        if name := variable_name("CONFIG", environ):
            path = environ[name]
            if not (tree := read_yaml_file(path, name)):
                self.notices.append(f"{name} names {path}, which holds no settings.")
            self._read_tree(Layer.GLOBAL_FILE, tree, path)
        if name := variable_name("CONFIG_OVERRIDES", environ):
            self._read_tree(Layer.OVERRIDES, parse_json(environ[name], name), name)
        if name := variable_name("CONFIG_OPTIONS", environ):
            self._read_tree(Layer.OPTIONS, parse_options(environ[name], name), name)
        # Kubernetes sets CORKSERVE_PORT=tcp://... in every pod beside a Service of that name.
        ours = {name: text for name, text in environ.items() if not text.startswith("tcp://")}
        for suffix, key in _VARIABLES.items():
            if name := variable_name(suffix, ours):
                self._read_tree(Layer.VARIABLE, {"api_server": {key: ours[name]}}, name)

    def read_flags(self, flags: Mapping[str, tuple[Any, str]]) -> None:
        for key, (value, flag) in flags.items():
            if value is not None:
                self._read_tree(Layer.FLAG, {"api_server": {key: value}}, flag)

    def read_for_method(self, scope: Scope, tree: Any, source: str) -> None:
        for entry in flatten(tree, source):
            self._add(Layer.FLAG, *place_in_method(entry, scope, entry.path), entry)

    def _read_tree(self, layer: Layer, tree: Any, source: str) -> None:
        for entry in flatten(tree, source):
            self._add(layer, *place(entry, self._declared), entry)

    def _add(self, layer: Layer, scope: Scope, written_key: str, entry: Entry) -> None:
        where = f"{entry.source}: {entry.key}"
        unaliased = schema.without_alias(written_key)
        key = schema.modern_spelling(unaliased)
        if parent := scope.accepted.inert_parent(key):
            if entry.value is not None:
                self.inert.append(entry.key.removesuffix(key.removeprefix(parent)))
            return

        value = entry.value
        if layer < Layer.VARIABLE:  # the shell has already expanded variables and flags
            value = expand_variables(value, self._environ, where)
        value_type = scope.accepted.value_type(key)
        # Null undoes a weaker value. Code and the file's global sections have none to undo.
        can_undo = layer > Layer.CODE or (layer is Layer.GLOBAL_FILE and scope.name)
        if (
            value is None
            and value_type
            and value_type.nullable
            and (can_undo or layer is Layer.DEFAULT)
        ):
            self._assign(layer, scope, key, None, entry)
        if value is None:
            return
        if value_type is None:
            if key != "resources" or value != "system":
                raise ConfigurationError(f"{where} is a section: put keys below it, not a value.")
            for resource in ("resources.cpu", "resources.memory", "resources.gpu"):
                self._assign(layer, scope, resource, None, entry)
            return

        if key != unaliased:
            new = entry.key.removesuffix(written_key) + key
            self.notices.append(f"{where} is an old spelling of {new}.")
        value = _converted(value, value_type, entry)
        if scope.section:  # top-level keys are checked, and not kept
            self._assign(layer, scope, key, value, entry)

    def _assign(self, layer: Layer, scope: Scope, key: str, value: Any, entry: Entry) -> None:
        earlier = self._assignments.get((layer, scope, key))
        if earlier and earlier.value != value and layer is not Layer.OPTIONS:
            raise ConfigurationError(
                f"{entry.source}: {entry.key} sets {key} again, to another value than "
                f"{earlier.source} gave it. Keep one."
            )
        turns_batching_off = key == "batching.enabled" and value is False
        beats_code = layer is Layer.GLOBAL_FILE and (scope.name or turns_batching_off)
        self._assignments[layer, scope, key] = Assignment(
            Layer.NAMED_FILE if beats_code else layer,
            scope,
            key,
            value,
            "code" if layer is Layer.CODE else entry.source,
        )


def _converted(value: Any, value_type: ValueType, entry: Entry) -> Any:
    try:
        return value_type.convert(value)
    except ApiKeysError as error:
        # Text in a variable has no lines.
        source = error.source if isinstance(entry.value, Mapping) else None
        raise ConfigurationError(f"{source or entry.source}: {entry.key}: {error}") from None
    except (ValueError, OverflowError):
        where = f"{entry.source}: {entry.key}"
        shown = "" if value_type.secret else f", not {reprlib.repr(value)}"
        raise ConfigurationError(f"{where} must be {value_type.expected}{shown}.") from None
