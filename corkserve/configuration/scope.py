"""Finds out which section, service, method and setting a written key means."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from corkserve.configuration import schema
from corkserve.configuration.declared import Declared
from corkserve.configuration.parsing import Entry
from corkserve.exceptions import ConfigurationError


@dataclass(frozen=True)
class Scope:
    """Whom a value is for. No name means every service, and no method every method."""

    section: str  # api_server, runners, services, or empty at the top level
    name: str | None = None
    method: str | None = None

    @property
    def accepted(self) -> schema.SectionKeys:
        return schema.METHOD if self.method else schema.SECTIONS.get(self.section, schema.TOP_LEVEL)

    def full_key(self, key: str) -> str:
        parts = (self.section, self.name, self.method and f"methods.{self.method}", key)
        return ".".join(part for part in parts if part)


def place(entry: Entry, declared: Sequence[Declared]) -> tuple[Scope, str]:
    """Splits a full key into its scope and the key within it, which is empty for a bare section."""
    section, *rest = entry.path
    section = "runners" if section == "runner" else section
    if section == "tracing":  # Where BentoML's first tree has it.
        return _checked(entry, Scope("api_server"), entry.path)
    if section == "monitoring":  # Likewise.
        return _checked(entry, Scope("services"), entry.path)
    if section not in schema.SECTIONS:
        return _checked(entry, Scope(""), entry.path)
    accepted = schema.SECTIONS[section]
    if section == "api_server" or not rest or accepted.value_type(".".join(rest)):
        return _checked(entry, Scope(section), rest)
    if len(rest) == 1 and entry.value is None:  # a name or a group with nothing below it
        return Scope(section), ""

    names = [each.name for each in declared]
    length = _declared_length(rest, names, accepted) or _undeclared_length(rest, accepted)
    if not length:
        return _checked(entry, Scope(section), rest)
    name, rest = ".".join(rest[:length]), rest[length:]
    name = match_name(name, names) or name
    if rest[:1] != ["methods"]:
        return _checked(entry, Scope(section, name), rest)
    if len(rest) == 1:
        return Scope(section, name), ""
    methods = next((each.methods for each in declared if each.name == name), {})
    method = match_name(rest[1], methods) or rest[1]
    return place_in_method(entry, Scope(section, name, method), rest[2:])


def place_in_method(entry: Entry, scope: Scope, rest: Sequence[str]) -> tuple[Scope, str]:
    """A method has only batching keys, so the word `batching` may be left out."""
    if schema.METHOD.knows(key := ".".join(["batching", *rest])):
        return scope, key
    return _checked(entry, scope, rest)


def match_name(written: str, names: Iterable[str]) -> str | None:
    """Letter case counts only where it tells two names apart."""
    matches = [name for name in names if name.lower() == written.lower()]
    return written if written in matches else next(iter(matches), None)


def unknown_key(entry: Entry, scope: Scope, rest: Sequence[str]) -> ConfigurationError:
    known = 0
    while known < len(rest) - 1 and scope.accepted.knows(".".join(rest[: known + 1])):
        known += 1
    start = len(entry.path) - len(rest)
    written_scope = "".join(f"{part}." for part in entry.path[:start])
    problem = f"{entry.sources[start + known]}: unknown key {entry.key}."

    parent = schema.modern_spelling(".".join(rest[:known]))
    if (value_type := scope.accepted.value_type(parent)) and not scope.accepted.is_group(parent):
        return ConfigurationError(
            f"{problem} {written_scope}{parent} must be {value_type.expected}, "
            "with no keys below it."
        )
    is_decorator_argument = scope.section and not start
    is_only_misplaced = ".".join(rest) in schema.SERVER.keys and not is_decorator_argument
    if not is_only_misplaced and (near := _nearest_key(rest, scope.accepted.keys)):
        return ConfigurationError(f"{problem} Did you mean {written_scope}{near}?")
    everywhere = [
        f"{section}.{key}"
        for section in ("api_server", "runners")
        for key in schema.SECTIONS[section].keys
    ]
    if not is_decorator_argument and (near := _nearest_key(rest, everywhere)):
        return ConfigurationError(f"{problem} Did you mean {near}?")
    siblings = _children(parent, scope.accepted.keys) if scope.section else sorted(schema.SECTIONS)
    return ConfigurationError(f"{problem} The keys at that level are {', '.join(siblings)}.")


def _checked(entry: Entry, scope: Scope, rest: Sequence[str]) -> tuple[Scope, str]:
    key = ".".join(rest)
    if rest and not scope.accepted.knows(key):
        raise unknown_key(entry, scope, rest)
    return scope, key


def _declared_length(
    parts: Sequence[str], names: Sequence[str], accepted: schema.SectionKeys
) -> int:
    """How many leading parts spell a declared name, which may hold dots or be a key itself."""
    lengths = {name.count(".") + 1 for name in names}
    length = max((n for n in lengths if match_name(".".join(parts[:n]), names)), default=0)
    if accepted.knows(".".join(parts)) and not _starts_section(parts[length:], accepted):
        return 0
    return length


def _starts_section(parts: Sequence[str], accepted: schema.SectionKeys) -> bool:
    return bool(parts) and (parts[0] == "methods" or accepted.knows(parts[0]))


def _undeclared_length(parts: Sequence[str], accepted: schema.SectionKeys) -> int:
    """How many leading parts name a service that is not being served; 0 if they misspell a key."""
    if _starts_section(parts, accepted) or len(parts) == 1:
        return 0
    group = schema.nearest(parts[0], _children("", accepted.keys), cutoff=0.8)
    if group and accepted.knows(".".join([group, *parts[1:]])):
        return 0
    return next((n for n in range(1, len(parts)) if _starts_section(parts[n:], accepted)), 1)


def _nearest_key(parts: Sequence[str], candidates: Iterable[str]) -> str | None:
    """Compares with each candidate's last parts too, since a level is easily left out."""
    endings: dict[str, str] = {}
    for candidate in sorted(candidates, key=lambda key: key.count(".")):
        words = candidate.split(".")
        for start in range(len(words)):
            endings.setdefault(".".join(words[start:]), candidate)
    near = schema.nearest(".".join(parts), endings, cutoff=0.75)
    near = near or schema.nearest(parts[-1], endings, cutoff=0.75)
    return endings[near] if near else None


def _children(parent: str, candidates: Iterable[str]) -> list[str]:
    prefix = f"{parent}." if parent else ""
    below = (key.removeprefix(prefix) for key in candidates if key.startswith(prefix))
    return sorted({key.partition(".")[0] for key in below})
