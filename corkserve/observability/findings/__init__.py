"""What is wrong with a service or holds it back, and what to change.

Each check is a pure function of a snapshot. Before the server has started a snapshot has no
activity, so the same checks give the start-up log, `/status` and `corkserve doctor` their findings.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from msgspec.structs import replace

from corkserve.observability.findings import composition, health, load, overlap, sequences, setup
from corkserve.observability.snapshot import Finding, MethodStatus, Snapshot

# Findings that only restate another about the same method, which is nearer the cause.
_EXPLAINED_BY = {
    "never_overlap": {"starved_by_threads", "starved_by_limit", "requests_split"},
    "queue_dominates": {"overload", "not_batchable", "batching_disabled", "at_the_cap"}
    | {"fragmented", "no_gain", "requests_split", "could_overlap", "callers_hang_up"},
    "could_overlap": {"fragmented"},
    "limit_refuses": {"starved_by_limit"},
    "overload": {"target_too_low", "callers_hang_up"},
    "bursts_refused": {"target_too_low", "callers_hang_up"},
    "at_the_cap": {"memory_ceiling", "requests_split", "no_gain"},
    "steps_apart": {"fragmented", "batching_disabled"},
    "steps_exceed_batch": {"memory_ceiling", "no_gain"},
}
# A sequence waits for a slot, and steps wait for each other by design. `sequences` judges both.
_NOT_FOR_SEQUENCES = {
    setup.not_batchable,
    load.queue_dominates,
    load.callers_hang_up,
    load.overload,
}
_NOT_FOR_STEPS = {
    setup.not_batchable,
    setup.starved_by_limit,
    overlap.could_overlap,
    composition.never_overlap,
    composition.at_the_cap,
    load.target_too_low,
    load.queue_dominates,
}
# One of these says how many workers the load needs. The other ways to serve more are then notes.
_OVERLOADS = {"overload", "callers_hang_up"}
_ALTERNATIVES = {"at_the_cap", "could_overlap", "no_gain"}
# Each of these says why requests are refused.
_REFUSALS = {*_OVERLOADS, "bursts_refused", "slots_full", "target_too_low", "worker_silent"}
_REFUSALS |= {"limit_refuses", "starved_by_limit", "worker_cannot_start"}


def diagnose(snapshot: Snapshot) -> list[Finding]:
    """Run every check, and return the findings with those about health first, then warnings."""
    findings = [each for check in health.CHECKS for each in check(snapshot)]
    findings += setup.key_file_rejected(snapshot)
    # A caller that is short of threads has a queue of its own, for which one finding is enough.
    starving = {
        caller.runner
        for method in snapshot.methods
        for caller, _ in setup.callers_short_of_threads(method, snapshot)
    }
    for method in snapshot.methods:
        found = list(_check(method, snapshot))
        ids = {each.id for each in found}
        if method.runner in starving:
            found = [each for each in found if each.id != "queue_dominates"]
        found = [each for each in found if not ids & _EXPLAINED_BY.get(each.id, set())]
        if any(each.id in _OVERLOADS for each in found):
            found = [_as_alternative(each) if each.id in _ALTERNATIVES else each for each in found]
        findings += found
    if not any(each.id in _REFUSALS for each in findings):
        findings += health.requests_refused(snapshot)
    return sorted(findings, key=lambda each: (each.id not in health.IDS, each.severity == "note"))


def _check(method: MethodStatus, snapshot: Snapshot) -> Iterator[Finding]:
    skipped = _checks_not_for(method)
    for of_service in (*setup.CHECKS, *sequences.CHECKS):
        if of_service not in skipped:
            yield from of_service(method, snapshot)
    for of_traffic in (*overlap.CHECKS, *composition.CHECKS, *load.CHECKS):
        if method.activity is not None and of_traffic not in skipped:
            yield from of_traffic(method, method.activity)


def _checks_not_for(method: MethodStatus) -> Container[object]:
    if method.max_sequences or method.is_step:
        return _NOT_FOR_SEQUENCES if method.max_sequences else _NOT_FOR_STEPS
    # A Triton model's config.pbtxt can leave a setting with no effect, or offer a better way.
    skipped: set[object] = set()
    slots, is_alone = method.stateful_slots, method.lacks_dynamic_batching
    if is_alone or (slots and slots <= method.max_batch_size):
        skipped.add(composition.at_the_cap)
    if slots or (is_alone and method.max_batch_size > 1):
        skipped.add(overlap.could_overlap)
    return skipped


def _as_alternative(finding: Finding) -> Finding:
    settings = {key: n for key, n in finding.settings.items() if not key.endswith(".workers")}
    fix = f"{finding.fix} Fewer workers may then do." if settings else finding.fix
    return replace(finding, severity="note", fix=fix, settings=settings)
