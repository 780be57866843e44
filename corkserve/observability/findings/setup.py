"""Findings about how a service is declared and configured. Most need no traffic."""

from __future__ import annotations

import math
from collections.abc import Iterator

from corkserve.observability.findings.evidence import ENOUGH, mostly_waits, share
from corkserve.observability.snapshot import Caller, Finding, MethodStatus, Snapshot


def not_batchable(method: MethodStatus, snapshot: Snapshot) -> Iterator[Finding]:
    # A plain method in front of a batchable one is the usual shape of a pipeline.
    is_front = any(c.runner == method.runner for each in snapshot.methods for c in each.callers)
    if method.is_batchable or is_front:
        return
    title = "The method is not declared batchable"
    fix = "If its model can take many rows at once, take a list or array and set batchable=True."
    if method.activity is not None and mostly_waits(method.activity):
        recent = method.activity.recent
        evidence = (
            f"Its requests run one by one, and spend {share(recent.wait_s, recent.latency_s)} of "
            "their time waiting for each other."
        )
        yield Finding("not_batchable", "warning", method.name, title, evidence, fix)
    elif method is snapshot.methods[0] and not any(
        each.is_batchable or each.max_sequences for each in snapshot.methods
    ):
        evidence = f"No method of {snapshot.service} is batchable, so every request runs alone."
        yield Finding("not_batchable", "note", method.name, title, evidence, fix)


def batching_disabled(method: MethodStatus, _: Snapshot) -> Iterator[Finding]:
    if method.is_batchable and not method.is_batched:
        yield Finding(
            "batching_disabled",
            "warning" if mostly_waits(method.activity) else "note",
            method.name,
            "Batching is turned off",
            "The method is batchable, but batching.enabled is false, so every request runs alone.",
            "Remove that setting. `corkserve config` shows where it comes from.",
            {method.key("enabled"): True},
        )


def callers_short_of_threads(
    method: MethodStatus, snapshot: Snapshot
) -> Iterator[tuple[Caller, int]]:
    """The callers with too few threads to fill a batch, and how many requests each can send."""
    short: dict[str, tuple[Caller, int]] = {}
    for caller in method.callers if method.is_batched else ():
        at_once = caller.workers * caller.threads
        own = [each for each in snapshot.methods if each.runner == caller.runner]
        # A sequence waits in its queue for one of its own slots, and not for a thread.
        waiting = {m.method for m in own if mostly_waits(m.activity) and not m.max_sequences}
        if caller.is_in_code:
            is_short = caller.threads == 1 or bool(waiting)
        else:  # It may call through other code, which only the traffic can show.
            is_used = method.activity is not None and method.activity.recent.requests >= ENOUGH
            is_short = is_used and caller.method in waiting
        if is_short and at_once < method.workers * method.max_batch_size:
            short.setdefault(caller.runner, (caller, at_once))
    yield from short.values()


def starved_by_threads(method: MethodStatus, snapshot: Snapshot) -> Iterator[Finding]:
    for caller, at_once in callers_short_of_threads(method, snapshot):
        yield Finding(
            "starved_by_threads",
            "warning",
            method.name,
            "A caller's threads starve the batches",
            f"{caller.runner}.{caller.method} is sync and has threads={caller.threads}, so it "
            f"makes {at_once} call{'s' * (at_once > 1)} at a time, and a batch holds "
            f"{method.max_batch_size} rows.",
            f'Set threads="auto" on {caller.runner} if its methods are safe to run at once, or '
            "make the method async.",
            {f"{caller.section}.threads": "auto"},
        )


def tasks_block(method: MethodStatus, snapshot: Snapshot) -> Iterator[Finding]:
    if not method.blocks:
        return
    evidence = (
        f"With threads={method.calls_at_once}, requests to {', '.join(method.blocks)} can find "
        f"every thread taken by a task of {method.method}, and then wait until it ends."
    )
    own = method.activity
    has_run = own is not None and (own.running or own.recent.calls)
    delayed = [
        each.method
        for each in snapshot.methods
        if has_run and each.runner == method.runner and each.method in method.blocks
        if each.activity and (each.activity.recent.late or mostly_waits(each.activity))
    ]
    if delayed:
        evidence += f" Requests to {', '.join(delayed)} have been late, or have mostly waited."
    yield Finding(
        "tasks_block",
        "warning" if delayed else "note",
        method.name,
        "Its tasks can hold up live requests",
        evidence,
        f"Set threads={method.threads_needed} on {method.runner} if its methods are safe to run at "
        "once, and tasks then leave one free. Otherwise give the task a service of its own.",
        {f"{method.section}.threads": method.threads_needed},
    )


def starved_by_limit(method: MethodStatus, _: Snapshot) -> Iterator[Finding]:
    low = {key: n for key, n in method.concurrency_limits.items() if n < method.max_batch_size}
    if method.is_batched and low:
        yield Finding(
            "starved_by_limit",
            "warning",
            method.name,
            "A concurrency limit starves the batches",
            f"batching.max_batch_size is {method.max_batch_size} but traffic.max_concurrency is "
            f"{min(low.values())}, so one-row requests can never fill a batch.",
            "Admit enough requests for one batch to run while the next fills, or lower "
            "max_batch_size.",
            dict.fromkeys(low, 2 * method.workers * method.max_batch_size),
        )


def slots_beyond_limit(method: MethodStatus, _: Snapshot) -> Iterator[Finding]:
    slots = method.workers * (method.max_sequences or 0)
    if low := {key: n for key, n in method.concurrency_limits.items() if n < slots}:
        yield Finding(
            "starved_by_limit",
            "warning",
            method.name,
            "A concurrency limit leaves slots unused",
            f"Its workers have {slots} slots (max_sequences times workers) but "
            f"traffic.max_concurrency is {min(low.values())}.",
            "Admit enough requests to fill the slots and to wait for one, or lower max_sequences.",
            dict.fromkeys(low, 2 * slots),
        )


def limit_refuses(method: MethodStatus, snapshot: Snapshot) -> Iterator[Finding]:
    limits = method.concurrency_limits
    first = next(each for each in snapshot.methods if each.runner == method.runner)
    if limits and method is first and method.turned_away >= ENOUGH:
        key = min(limits, key=limits.__getitem__)
        yield Finding(
            "limit_refuses",
            "warning",
            method.name,
            "A concurrency limit is refusing requests",
            f"{method.runner} has answered {method.turned_away:,} requests with 429, the last "
            f"within five minutes. traffic.max_concurrency is {limits[key]}.",
            "Raise the limit if requests may wait longer. Otherwise add workers or replicas.",
            {key: 2 * limits[key]},
        )


def concurrency_mismatch(method: MethodStatus, snapshot: Snapshot) -> Iterator[Finding]:
    sized = [
        each
        for each in snapshot.methods
        if each.runner == method.runner
        and (each.max_sequences or (each.is_batched and not each.is_step))
    ]
    if method.concurrency is None or not sized or method is not sized[0]:
        return
    sizes = [method.workers * (each.max_sequences or each.max_batch_size) for each in sized]
    hint, wanted = method.concurrency, sizes[0]
    what, key, unit, room = "batch size", "max_batch_size", "rows", "batches"
    if method.max_sequences:
        what, key, unit, room = "number of slots", "max_sequences", "sequences", "the slots"
    if hint not in sizes:
        effect = (
            f"add replicas while {room} are {math.floor(100 * hint / wanted)}% full"
            if hint < wanted
            else "let requests queue before it adds a replica"
        )
        yield Finding(
            "concurrency_mismatch",
            "note",
            method.name,
            f"traffic.concurrency differs from the {what}",
            f"traffic.concurrency is {hint}, but a replica runs {wanted} {unit} at once "
            f"({key} times workers). An autoscaler will {effect}.",
            "Make them equal."
            if method.max_sequences
            else "Make them equal, unless requests hold several rows each.",
            {f"{method.section}.traffic.concurrency": wanted},
        )


def key_file_rejected(snapshot: Snapshot) -> Iterator[Finding]:
    if snapshot.key_file_error is not None:
        yield Finding(
            "key_file_rejected",
            "warning",
            "api_server",
            "A change to the API keys was rejected",
            snapshot.key_file_error,
            "Mend the file. Until then keys that were removed still work, new ones do not, and "
            "the server cannot restart.",
        )


CHECKS = (
    not_batchable,
    batching_disabled,
    starved_by_threads,
    tasks_block,
    starved_by_limit,
    slots_beyond_limit,
    limit_refuses,
    concurrency_mismatch,
)
