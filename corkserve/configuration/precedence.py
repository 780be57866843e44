"""Decides which assignments reach the server, a runner or a method, and which of them wins.

- Layers rank as in `Layer`. Within one, a method beats a name, and a name beats a whole section.
- `runners` and `services` both reach every runner, whichever way it was declared. But beside
  legacy runners, nameless `runners` keys are theirs alone: the entry service gets no GPU by them.
- The entry service's traffic is the server's. Other services take only the server's timeout,
  which their own code and any `services` key beat.
- Some keys are alternatives to each other, and a stronger one removes the weaker (`_displaced`).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from corkserve.configuration import schema
from corkserve.configuration.declared import Declared
from corkserve.configuration.layers import Assignment, Layer

Winners = dict[str, Assignment]

_DURATION = "metrics.duration"


class Precedence:
    """Selects the assignments that apply to the server, to a runner or to a method."""

    def __init__(self, assignments: Iterable[Assignment], declared: Sequence[Declared]) -> None:
        self._assignments = list(assignments)
        self._entry = declared[0] if declared else None
        self._has_legacy_runners = any(each.kind == "runner" for each in declared)

    def for_server(self) -> list[Assignment]:
        entry = self._entry
        own = [each for each in self._assignments if self._reaches_server(each)]
        if entry is None or entry.kind == "runner":
            return own
        return [each for each in own if not _is_traffic(each)] + [
            each for each in self.for_runner(entry) if _is_traffic(each)
        ]

    def for_runner(self, runner: Declared) -> list[Assignment]:
        return [each for each in self._reaching(runner) if schema.RUNNER.has(each.key)]

    def for_method(self, runner: Declared, method: str) -> list[Assignment]:
        return [
            each
            for each in self.batching(runner, method)
            if each.layer is Layer.DEFAULT or self.applies(each.key, runner, method)
        ]

    def applies(self, key: str, runner: Declared, method: str) -> bool:
        is_sequence = method in runner.generators and (
            key == schema.MAX_SEQUENCES
            or pick_winners(self.batching(runner, method))[schema.MAX_SEQUENCES].value is not None
        )
        return schema.applies(key, runner.can_batch(method), is_sequence)

    def batching(self, runner: Declared, method: str) -> list[Assignment]:
        return [
            each
            for each in self._reaching(runner)
            if schema.is_under(each.key, "batching") and each.scope.method in (None, method)
        ]

    def _reaches_server(self, assignment: Assignment) -> bool:
        scope, key = assignment.scope, assignment.key
        if scope.section != "services":
            return scope.section == "api_server"
        is_entry = scope.name is None or (self._entry and scope.name == self._entry.name)
        return bool(is_entry) and key in schema.SERVER.keys and key != "workers"

    def _reaching(self, runner: Declared) -> Iterator[Assignment]:
        is_service = runner.kind == "service"
        is_entry = is_service and runner is self._entry
        for each in self._assignments:
            if each.scope.name is not None:
                if each.scope.name == runner.name:
                    yield each
            elif each.scope.section == "api_server":
                if is_entry and _is_traffic(each):
                    yield each
                elif is_entry and each.key == "workers" and "workers" in runner.defaults:
                    yield each  # A legacy service's functions ran in these processes.
                elif is_service and each.key == "traffic.timeout":
                    yield replace(each, layer=min(each.layer, Layer.GLOBAL_FILE))
            elif not (is_entry and self._has_legacy_runners and _is_for_legacy_runners(each)):
                yield each


def pick_winners(assignments: Iterable[Assignment]) -> Winners:
    winners: Winners = {}
    ranked = sorted(assignments, key=lambda each: each.rank)
    for _, equals in groupby(ranked, key=lambda each: each.rank):
        stronger = {each.key: each for each in equals}
        if shorthand := stronger.pop(schema.TARGET_LATENCY, None):
            option = f"{schema.STRATEGY_OPTIONS}.target_latency_ms"
            stronger[option] = replace(shorthand, key=option)
            implied = replace(shorthand, key=schema.STRATEGY, value="target_latency")
            stronger.setdefault(schema.STRATEGY, implied)
        for key in list(_displaced(winners, stronger)):
            del winners[key]
        winners |= stronger
    return winners


def _displaced(weaker: Winners, stronger: Winners) -> Iterator[str]:
    def below(parent: str, among: Winners) -> list[str]:
        return [key for key in among if key.startswith(parent + ".")]

    old, new = weaker.get(schema.STRATEGY), stronger.get(schema.STRATEGY)
    # Options written with no strategy are waiting for one, so the default does not own them.
    if old and new and old.value != new.value and old.layer is not Layer.DEFAULT:
        yield from below(schema.STRATEGY_OPTIONS, weaker)

    if schema.BUCKETS in stronger:
        yield from below(schema.BUCKETS, weaker)
    elif below(schema.BUCKETS, stronger) and schema.BUCKETS in weaker:
        yield schema.BUCKETS

    listed = stronger.get(f"{_DURATION}.buckets")
    if listed and listed.value:
        yield from below(_DURATION, weaker)


def _is_traffic(assignment: Assignment) -> bool:
    return schema.is_under(assignment.key, "traffic")


def _is_for_legacy_runners(assignment: Assignment) -> bool:
    return (
        assignment.scope.section == "runners"
        and assignment.layer is not Layer.DEFAULT
        and schema.RUNNER.has(assignment.key)
    )
