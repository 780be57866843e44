"""The keys that each section accepts, derived from the declarations in `settings`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from corkserve.configuration import settings, value_types
from corkserve.configuration.settings import Key, Section
from corkserve.configuration.value_types import ValueType

S = TypeVar("S")

STRATEGY = "batching.strategy"
STRATEGY_OPTIONS = "batching.strategy_options"
TARGET_LATENCY = "batching.target_latency_ms"
BUCKETS = "batching.buckets"
MONITOR_OPTIONS = "monitoring.options"
MAX_SEQUENCES = "batching.max_sequences"


class Schema(Generic[S]):
    """The keys of one settings class and of those nested in it, and the field that each fills."""

    def __init__(self, cls: type[S], prefix: str = "") -> None:
        self.keys: dict[str, ValueType] = {}
        self.open_groups: dict[str, ValueType] = {}  # which accept any key directly below them
        self.aliases: dict[str, str] = {}
        self.old_spellings: dict[str, str] = {}  # a section's comes before those of its keys
        self._cls = cls
        self._fields: dict[str, str | Schema[Any]] = {}
        hints = get_type_hints(cls, localns={"types": value_types}, include_extras=True)
        for name, hint in hints.items():
            held, *markers = get_args(hint) if get_origin(hint) is Annotated else (hint,)
            if isinstance(held, type) and is_dataclass(held):
                self._add_section(name, held, prefix, markers[0] if markers else Section(name))
            else:
                for marker in markers:
                    self._add_key(name, held, prefix, marker)

    def _add_section(self, name: str, held: type, prefix: str, section: Section) -> None:
        if section.formerly:
            self.old_spellings[section.formerly] = prefix + section.name
        nested: Schema[Any] = Schema(held, f"{prefix}{section.name}." if section.name else prefix)
        self._fields[name] = nested
        self.keys |= nested.keys
        self.open_groups |= nested.open_groups
        self.aliases |= nested.aliases
        self.old_spellings |= nested.old_spellings

    def _add_key(self, name: str, held: Any, prefix: str, marker: Key) -> None:
        key, value_type = prefix + (marker.name or name), marker.value_type
        if key.endswith(".*"):
            key = key.removesuffix(".*")
            self.open_groups[key] = value_type
        else:
            self.keys[key] = value_type.or_null() if type(None) in get_args(held) else value_type
        self._fields.setdefault(name, key)
        self.aliases |= dict.fromkeys(marker.aliases, key)
        if marker.formerly:
            self.old_spellings[marker.formerly] = key

    def has(self, key: str) -> bool:
        return key in self.keys or key.rpartition(".")[0] in self.open_groups

    def build(self, values: Mapping[str, Any], **fields_without_key: Any) -> S:
        """Makes the settings from `values`, which are by key."""
        fields = {
            name: values[source] if isinstance(source, str) else source.build(values)
            for name, source in self._fields.items()
        }
        return self._cls(**fields, **fields_without_key)


SERVER = Schema(settings.ServerSettings)
RUNNER = Schema(settings.RunnerSettings)
BATCHING = Schema(settings.BatchingSettings, "batching.")

# Both tables also rename whatever lies below a key.
_ALIASES = SERVER.aliases | RUNNER.aliases | BATCHING.aliases
OLD_SPELLINGS = SERVER.old_spellings | RUNNER.old_spellings | BATCHING.old_spellings

# BentoML's keys that mean nothing here, with whatever lies below them.
_INERT_IN_SERVER = (
    "extra_ports",
    "grpc",
    "logging.access.format",
    "logging.formatting",
    "max_runner_connections",
    "replicate_process",
    "runner_connection",
    "runner_probe.period",
    "tracing.jaeger",
    "tracing.zipkin",
    "traffic.external_queue",
)
_INERT_IN_RUNNER = (
    "resources.gpu_type",
    "resources.tpu_type",
    "traffic.external_queue",
)
_ONLY_FOR_RUNNERS = ("endpoints", "http.proxy_port", "monitoring")  # BentoML's server has them too.


def is_secret_option(key: str) -> bool:
    """Of a monitor's options, whose names are its own."""
    found = re.search(rf"(?:^|\.){re.escape(MONITOR_OPTIONS)}\.([^.]+)$", key)
    return bool(found and re.search("key|token|secret|password|headers", found[1], re.IGNORECASE))


def is_under(key: str, parent: str) -> bool:
    return key == parent or key.startswith(parent + ".")


def applies(key: str, is_batchable: bool, is_sequence: bool) -> bool:
    """Whether a key means anything to such a method. Any method has a queue, and retries."""
    if not is_under(key, "batching"):
        return True
    name = key.partition(".")[2]
    if is_batchable:
        return name != "max_sequences"
    return name in (settings.SEQUENCE_SETTINGS if is_sequence else settings.QUEUE_SETTINGS)


def without_alias(key: str) -> str:
    return _renamed(key, _ALIASES)


def modern_spelling(key: str) -> str:
    return _renamed(key, OLD_SPELLINGS)


def _renamed(key: str, names: Mapping[str, str]) -> str:
    for old, new in names.items():
        if is_under(key, old):
            key = new + key[len(old) :]
    return key


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lowered = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(word.lower(), by_lowered, n=1, cutoff=cutoff)
    return by_lowered[matches[0]] if matches else None


class SectionKeys:
    """The keys that one section of a file may hold, and those that it accepts to no effect."""

    def __init__(self, *schemas: Schema[Any], inert: tuple[str, ...] = ()) -> None:
        self.keys = {key: each for schema in schemas for key, each in schema.keys.items()}
        self.inert = inert
        self._open_groups = {key: each for s in schemas for key, each in s.open_groups.items()}

    def value_type(self, key: str) -> ValueType | None:
        return self.keys.get(key) or self._open_groups.get(key.rpartition(".")[0])

    def inert_parent(self, key: str) -> str | None:
        return next((parent for parent in self.inert if is_under(key, parent)), None)

    def is_group(self, key: str) -> bool:
        return any(known.startswith(key + ".") for known in (*self.keys, *self.inert))

    def knows(self, key: str) -> bool:
        key = modern_spelling(without_alias(key))
        return bool(self.value_type(key) or self.inert_parent(key) or self.is_group(key))


TOP_LEVEL = SectionKeys(Schema(settings.TopLevel))
METHOD = SectionKeys(BATCHING)
SECTIONS = {
    "runners": SectionKeys(RUNNER, BATCHING, inert=(*_INERT_IN_RUNNER, "logging", "tracing")),
    "api_server": SectionKeys(SERVER, inert=_INERT_IN_SERVER + _ONLY_FOR_RUNNERS),
    "services": SectionKeys(SERVER, RUNNER, BATCHING, inert=_INERT_IN_SERVER + _INERT_IN_RUNNER),
}
