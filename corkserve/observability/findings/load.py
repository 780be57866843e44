"""Findings about time, memory and capacity."""

from __future__ import annotations

import math
from collections.abc import Iterator

from corkserve.observability.findings.evidence import (
    AIMED_UTILISATION,
    is_refusing,
    mostly_waits,
    ms,
    share,
    target_within_patience_ms,
)
from corkserve.observability.snapshot import Activity, Finding, MethodStatus


def target_too_low(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    is_untimed = method.is_stream and not method.max_sequences
    if method.max_latency_ms is None or is_untimed or len(activity.timings) < 2:
        return
    what, room, ahead = "call", "its worker empty", "the batch ahead as well as the request's own"
    if method.max_sequences:
        what, room, ahead = "first item", "a free slot", "a wait for a slot as well"
    quickest_ms = min(elapsed_ms for _, elapsed_ms in activity.timings)
    if quickest_ms > method.max_latency_ms:
        yield Finding(
            "target_too_low",
            "warning",
            method.name,
            "max_latency_ms is below the model's own time",
            f"The quickest {what} took {ms(quickest_ms)}, and max_latency_ms is "
            f"{method.max_latency_ms:g}. So a request runs only if it finds {room}.",
            f"Allow for {ahead}.",
            {method.key("max_latency_ms"): math.ceil(0.3 * quickest_ms) * 10},
        )


def memory_ceiling(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    if activity.ceiling_rows is not None:
        yield Finding(
            "memory_ceiling",
            "warning",
            method.name,
            "Batches ran out of memory",
            f"They are now kept to {activity.ceiling_rows} rows, though max_batch_size is "
            f"{method.max_batch_size}. Each try at a larger one may cost a failed call.",
            "Lower max_batch_size, or set max_batch_cost if long rows are the cause.",
            {method.key("max_batch_size"): activity.ceiling_rows},
        )


def queue_dominates(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    recent = activity.recent
    is_alone = method.lacks_dynamic_batching
    is_held = method.is_batched and method.batching["strategy"] != "adaptive" and not is_alone
    # A request that meets no other waits only for a busy machine, unless a strategy holds it.
    if not (mostly_waits(activity) and (recent.overlapping_calls or is_held)):
        return
    fix = "Add a worker, if there is a core or GPU for it."
    settings: dict[str, object] = {f"{method.section}.workers": method.workers + 1}
    if method.is_stream and method.is_batched:
        fix = (
            "A newcomer waits for the longest stream of the batch ahead. Write one request's loop, "
            f"with max_sequences, over a batchable step. Or {fix[0].lower()}{fix[1:]}"
        )
    is_idle = recent.model_s < 0.5 * recent.seconds * method.workers
    if method.stateful_slots:
        fix = (
            f"A worker has {method.stateful_slots} slots, and a new sequence waits for a free one. "
            "If more sequences are open at once, raise max_candidate_sequences in config.pbtxt, "
            "or max_batch_size for a direct model. Another worker also adds slots."
        )
        if is_held:
            fix += " If fewer are, lower max_queue_delay_microseconds."
    elif is_alone and method.max_batch_size > 1:
        fix += (
            " Or add dynamic_batching { } to config.pbtxt, without which requests run one by one. "
            "The model then gets several at once, so a Python model's execute must answer each."
        )
    elif is_idle and is_held:
        fix = "The workers are mostly idle: it is the strategy that holds requests back."
        settings = {method.key("strategy"): "adaptive"}
    yield Finding(
        "queue_dominates",
        "warning",
        method.name,
        "Waiting dominates the latency",
        f"Requests wait {ms(1000 * recent.wait_s / recent.requests)} on average, which is "
        f"{share(recent.wait_s, recent.latency_s)} of their latency.",
        fix,
        settings,
    )


def callers_hang_up(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    patience_ms, recent = 1000 * (activity.patience_s or math.inf), activity.recent
    # What was learned outlasts the overload that taught it.
    if activity.patience_s is None or activity.latency_ms.get("p99", 0) < patience_ms / 2:
        return
    evidence = (
        f"The queue grew until callers left, after about {ms(patience_ms)}. Requests that can be "
        "answered sooner now go first, and others wait or are refused."
    )
    # Callers who left the queue were never counted, so the load is at least this.
    needed = max(_workers_needed(method, activity), method.workers + 1)
    if recent.refused:
        evidence += f" {_refusals(method, activity)}"
    fix = f"That load needs at least {needed} workers, here or in other replicas."
    settings = {f"{method.section}.workers": needed}
    if target_ms := target_within_patience_ms(method, activity):
        fix += " With max_latency_ms below their patience, the excess is refused at once."
        settings[method.key("max_latency_ms")] = target_ms
    title = "The method is overloaded, and callers hang up"
    yield Finding("callers_hang_up", "warning", method.name, title, evidence, fix, settings)


def overload(method: MethodStatus, activity: Activity) -> Iterator[Finding]:
    recent = activity.recent
    if not is_refusing(recent) or not recent.requests:
        return
    each_per_s, needed = _served_per_s(method, activity), _workers_needed(method, activity)
    evidence = _refusals(method, activity)
    # Little's law: a queue that drains at this rate, in the time that the model leaves over.
    target_s = min((method.max_latency_ms or math.inf) / 1000, method.timeout_s)
    spare_s = max(target_s - recent.model_s / recent.calls, 0)
    bound = math.floor(max(needed, method.workers) * each_per_s * spare_s)
    if needed <= method.workers:
        yield _bursts_refused(method, evidence, bound)
        return
    yield Finding(
        "overload",
        "warning",
        method.name,
        "The method is overloaded",
        evidence,
        f"That load needs {needed} workers, here or in other replicas. By Little's law, up to "
        f"{bound} requests can then wait and still be answered within {ms(1000 * target_s)}. "
        "Fewer workers will do if refused callers try again at once, since each try was counted.",
        {f"{method.section}.workers": needed, method.key("max_queue_size"): bound},
    )


def _served_per_s(method: MethodStatus, activity: Activity) -> float:
    """By one worker."""
    recent = activity.recent
    return recent.requests / recent.model_s * (activity.concurrency or method.calls_at_once or 1)


def _offered_per_s(activity: Activity) -> float:
    return (activity.recent.requests + activity.recent.refused) / activity.recent.seconds


def _workers_needed(method: MethodStatus, activity: Activity) -> int:
    busy = _offered_per_s(activity) / _served_per_s(method, activity)
    return math.ceil(busy / AIMED_UTILISATION)


def _refusals(method: MethodStatus, activity: Activity) -> str:
    recent = activity.recent
    return (
        f"{recent.refused} of the last {recent.requests + recent.refused} requests were refused. "
        f"Over {recent.seconds:,.0f} s they came at {_offered_per_s(activity):,.0f} a second, and "
        f"a worker serves {_served_per_s(method, activity):,.0f}."
    )


def _bursts_refused(method: MethodStatus, evidence: str, bound: int) -> Finding:
    """The workers keep up on average, so it is the room for waiting that is short."""
    fix = "Raise max_latency_ms or the callers' deadlines if they can wait, or else add a worker."
    settings = {}
    if (now := method.batching["max_queue_size"]) is not None and now < bound:
        fix = f"Raise max_queue_size. Up to {bound} requests can wait and still be on time."
        settings[method.key("max_queue_size")] = bound
    title = "Bursts are refused, though the workers have time to spare"
    return Finding("bursts_refused", "warning", method.name, title, evidence, fix, settings)


CHECKS = (
    target_too_low,
    memory_ceiling,
    queue_dominates,
    callers_hang_up,
    overload,
)
