"""Combines defaults, files, code, variables and flags into the effective settings.

`layers` reads and checks every value, `precedence` picks the winners, and `build` makes settings
of them. Each value keeps its source all the way, for errors and for `corkserve config`. Settings
that are valid, but may not do what was meant, give notices for start-up to print.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from corkserve.configuration import build, schema
from corkserve.configuration.cors import notices_about_cors
from corkserve.configuration.declared import Declared
from corkserve.configuration.layers import Assignment, Layer, Layers
from corkserve.configuration.precedence import Precedence, Winners, pick_winners
from corkserve.configuration.scope import Scope
from corkserve.configuration.settings import BatchingSettings, RunnerSettings, Settings

__all__ = ["Declared", "EffectiveValue", "Resolved", "resolve"]


@dataclass(frozen=True)
class EffectiveValue:
    """One setting's winning value, and where it was set."""

    value: Any  # fit for JSON and for showing: a password is masked
    source: str  # file:line, a variable's or a flag's name, "code" or "default"


@dataclass(frozen=True)
class Resolved:
    """The effective settings, with the notices about them and the source of each value."""

    settings: Settings
    notices: list[str]
    values: dict[str, EffectiveValue]  # by the full key that would set it


def resolve(
    declared: Sequence[Declared],
    flags: Mapping[str, tuple[Any, str]] = {},
    environ: Mapping[str, str] = os.environ,
    *,
    may_grow: bool = False,
) -> Resolved:
    """Resolves the settings of `declared`, whose first item is the entry service.

    `flags` maps a key under `api_server` to a value and the flag that gave it, as in
    `{"http.port": (8000, "--port")}`. If it `may_grow`, a section may name a runner that is yet to
    come. Raises `ConfigurationError`.
    """
    layers = Layers(declared, environ)
    layers.read_defaults()
    for each in declared:
        layers.read_code(each)
    layers.read_environment()
    layers.read_flags(flags)
    return _Resolution(declared, layers).run(may_grow)


class _Resolution:
    """Picks the winners for the server and for each runner and method, and records them."""

    def __init__(self, declared: Sequence[Declared], layers: Layers) -> None:
        self._declared = declared
        self._assignments = layers.assignments
        self._precedence = Precedence(self._assignments, declared)
        self._notices = [*layers.notices, *_notices_about_inert(layers.inert)]
        self._values: dict[str, EffectiveValue] = {}

    def run(self, may_grow: bool) -> Resolved:
        assignments = self._precedence.for_server()
        server = pick_winners(assignments)
        self._show(Scope("api_server"), server)
        self._notices += notices_about_cors(server)
        if self._declared:
            entry = Scope("services", self._declared[0].name)
            self._notices += _notices_about_code(entry, assignments, server)
            names = {each.name for each in self._declared}
            due = [each for each in self._assignments if each.scope.name in names or not may_grow]
            self._notices += _notices_about_unused(due, self._declared, self._precedence)
        else:
            self._show_without_code()
        runners = {each.name: self._runner(each) for each in self._declared}
        settings = Settings(build.server_settings(server), runners)
        if settings.server.ssl.enabled and server["ssl.enabled"].value is None:
            source = server["ssl.certfile"].source
            self._values["api_server.ssl.enabled"] = EffectiveValue(True, source)
        return Resolved(settings, list(dict.fromkeys(self._notices)), self._values)

    def _runner(self, runner: Declared) -> RunnerSettings:
        scope = Scope(f"{runner.kind}s", runner.name)
        winners = self._decide(scope, self._precedence.for_runner(runner))
        methods = {method: self._method(runner, method) for method in runner.methods}
        return build.runner_settings(runner.name, winners, methods)

    def _method(self, runner: Declared, method: str) -> BatchingSettings:
        scope, label = Scope(f"{runner.kind}s", runner.name, method), f"{runner.name}.{method}"
        assignments = self._precedence.for_method(runner, method)
        applies = self._precedence.applies
        winners = self._decide(scope, [a for a in assignments if applies(a.key, runner, method)])
        batching = build.batching_settings(label, pick_winners(assignments))
        if not runner.can_batch(method):
            return replace(batching, enabled=False)
        # Show the sizes that the model will see, rather than the list or rule behind them.
        if batching.buckets:
            sizes = EffectiveValue(list(batching.buckets), build.buckets_source(winners))
            self._values[scope.full_key(schema.BUCKETS)] = sizes
        return batching

    def _decide(self, scope: Scope, assignments: Sequence[Assignment]) -> Winners:
        winners = pick_winners(assignments)
        self._show(scope, winners)
        self._notices += _notices_about_code(scope, assignments, winners)
        return winners

    def _show_without_code(self) -> None:
        """Shows what any runner would get, and the named sections as they stand."""
        anyone = Declared("", {}, {}, "runner")
        batching = pick_winners(self._precedence.batching(anyone, ""))
        build.batching_settings("runners", batching)  # for its checks
        self._show(Scope("runners"), pick_winners(self._precedence.for_runner(anyone)) | batching)
        for scope in dict.fromkeys(each.scope for each in self._assignments if each.scope.name):
            self._show(scope, pick_winners(a for a in self._assignments if a.scope == scope))

    def _show(self, scope: Scope, winners: Winners) -> None:
        for key in sorted(winners, key=lambda key: ("." in key, key)):
            winner = winners[key]
            self._values[scope.full_key(key)] = EffectiveValue(_shown(winner), winner.source)


def _shown(assignment: Assignment) -> Any:
    """The value as JSON can hold it, with secrets masked."""
    value_type = schema.SERVER.keys.get(assignment.key)
    is_secret = value_type.secret if value_type else schema.is_secret_option(assignment.key)
    if is_secret and assignment.value is not None:
        return "********"
    return _plain(assignment.value)


def _plain(value: Any) -> Any:
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, float) and value - value != 0:  # JSON has no infinity
        return str(value)
    return value if isinstance(value, (str, int, float, type(None))) else repr(value)


def _notices_about_inert(inert: Iterable[str]) -> Iterator[str]:
    if names := ", ".join(dict.fromkeys(inert)):
        yield f"These BentoML settings are accepted but have no effect: {names}."


def _notices_about_code(
    scope: Scope, assignments: Sequence[Assignment], winners: Winners
) -> Iterator[str]:
    """Says where code and configuration disagree, and which of them won."""
    ranked = sorted(assignments, key=lambda each: each.rank)
    by_layer = {(each.layer, each.key): each for each in ranked}
    owner = ".".join(part for part in (scope.name, scope.method) if part)
    for key, winner in winners.items():
        code = by_layer.get((Layer.CODE, key))
        if code is None:
            continue
        if Layer.CODE < winner.layer < Layer.FLAG and winner.value != code.value:
            yield (
                f"{winner.source} overrides the code of {owner}: "
                f"{key} is {_text(winner)}, not {_text(code)}."
            )
        loser, default = by_layer.get((Layer.GLOBAL_FILE, key)), by_layer.get((Layer.DEFAULT, key))
        # A value left at its default is most likely a copied line, and not a choice.
        if winner is code and loser and default and loser.value not in (code.value, default.value):
            yield (
                f"The code of {owner} overrides {loser.source}: {key} is {_text(code)}, not "
                f"{_text(loser)}. To beat the code, set {scope.full_key(key)}."
            )


def _notices_about_unused(
    assignments: Iterable[Assignment], declared: Sequence[Declared], precedence: Precedence
) -> Iterator[str]:
    """Says which named sections reach nothing. One file may serve several applications."""
    by_name = {each.name: each for each in declared}
    seen: set[Scope] = set()
    for each in assignments:
        scope = each.scope
        if scope.name is None or each.layer is Layer.CODE:
            continue
        runner, needs_generator = by_name.get(scope.name), each.key == schema.MAX_SEQUENCES
        needed = "a generator without" if needs_generator else "declared with"
        needed += " batchable=True"
        if runner is None:
            scope = Scope(scope.section, scope.name)
            reason = f"no service or runner has that name. {_choices(scope.name or '', by_name)}"
        elif scope.method and scope.method not in runner.methods:
            reason = f"{runner.name} has no such method. {_choices(scope.method, runner.methods)}"
        elif scope.method and not precedence.applies(each.key, runner, scope.method):
            reason = f"the method is not {needed}."
            if needs_generator:
                scope = Scope(scope.section, f"{scope.name}.methods.{scope.method}.{each.key}")
        elif not schema.applies(each.key, False, False) and not any(
            precedence.applies(each.key, runner, method) for method in runner.methods
        ):
            unused = each.key if needs_generator else "batching"
            scope = Scope(scope.section, f"{scope.name}.{unused}")
            reason = f"no method of {runner.name} is {needed}."
        elif (
            runner is not declared[0] and each.key in schema.SERVER.keys.keys() - schema.RUNNER.keys
        ):
            scope = Scope(scope.section, f"{scope.name}.{each.key.partition('.')[0]}")
            reason = f"only {declared[0].name} answers HTTP requests."
        else:
            continue
        if scope not in seen:
            seen.add(scope)
            yield f"{each.source}: {scope.full_key('')} has no effect: {reason}"


def _text(assignment: Assignment) -> str:
    return json.dumps(_shown(assignment), ensure_ascii=False)


def _choices(name: str, names: Iterable[str]) -> str:
    if near := schema.nearest(name, names):
        return f"Did you mean {near}?"
    return f"The names are: {', '.join(names) or 'none'}."
