"""Findings about requests that fail and workers that are missing, and the verdict from them."""

from __future__ import annotations

from collections.abc import Iterator

from corkserve.observability import PERIOD_S
from corkserve.observability.findings.evidence import ENOUGH, REFUSED_SHARE, duration, percent
from corkserve.observability.snapshot import ErrorCount, Finding, Health, Outcomes, Snapshot

IDS = (
    "calls_fail",
    "worker_silent",
    "worker_restarted",
    "requests_refused",
    "worker_cannot_start",
    "reload_failed",
)
_FAILING_SHARE = 0.01
_FIXES = {
    "DeadlineExceeded": "They outlasted traffic.timeout. Raise it, or add workers if they waited.",
    "WorkerLost": "Their worker died. The server's log says how.",
    "BatchSizeMismatch": "Return one row for each row that the method is given.",
    "UnsupportedFeature": "The code uses a feature that corkserve lacks. The log names it.",
}
_SEE_THE_LOG = "The server's log has each traceback, under the X-BentoML-Request-ID of its reply."
_SEE_THE_TASKS = "These are the results of tasks that failed. See the log from when they ran."
_SEE_THE_CODE = "See the code that chose that status. If a mounted app raised, see the log."


def health_of(snapshot: Snapshot, counts_requests: bool) -> Health:
    stable = [each for each in snapshot.workers if not each.is_canary]  # One takes only its share.
    served = {each.runner for each in stable if each.state == "ready"}
    if any(each.runner not in served for each in stable) or any(
        each.failed >= max(1, _FAILING_SHARE * each.requests) for each in snapshot.outcomes
    ):
        return "failing"
    if any(each.id in IDS for each in snapshot.findings) or any(map(_refuses, snapshot.outcomes)):
        return "degraded"
    is_known = counts_requests and all(each.is_measured for each in snapshot.methods)
    return "healthy" if is_known else "unknown"


def calls_fail(snapshot: Snapshot) -> Iterator[Finding]:
    worst_first = sorted(snapshot.outcomes, key=lambda each: (each.is_task_result, -each.failed))
    named = set()
    for outcomes in worst_first:
        if outcomes.failed and (name := outcomes.method or outcomes.name) not in named:
            named.add(name)
            yield _failures(name, outcomes, snapshot)
    # A method that blames its callers for every request is more likely at fault itself.
    for method in snapshot.methods:
        # Bisecting a batch for one bad request fails once for each halving.
        halvings = method.max_batch_size.bit_length() if method.is_batched else 0
        in_a_row = method.activity.failed_in_a_row if method.activity else 0
        if in_a_row >= max(ENOUGH, halvings + 2) and method.name not in named:
            yield Finding(
                "calls_fail",
                "warning",
                method.name,
                "Every call fails",
                f"The method raised in each of a worker's last {in_a_row:,} calls.",
                "See the server's log for the cause, or the replies if their status is 4xx.",
            )


def _failures(name: str, outcomes: Outcomes, snapshot: Snapshot) -> Finding:
    errors = [each for each in outcomes.errors if each.status >= 500]
    commonest = errors[0] if errors else ErrorCount("", 500, 0)
    fix = _SEE_THE_TASKS if outcomes.is_task_result else _SEE_THE_CODE
    if commonest.type and commonest.status in (500, 502):  # Only these are logged.
        # Behind the routes, as for a task or in a runner server, no reply has the request's id.
        fix = (
            _SEE_THE_LOG
            if outcomes.name != outcomes.method
            else "Its workers' log has each traceback."
        )
    return Finding(
        "calls_fail",
        "warning",
        name,
        f"{percent(outcomes.failed, outcomes.requests).capitalize()} of requests fail",
        f"{outcomes.failed:,} of {outcomes.requests:,} requests to {outcomes.name} failed in the "
        f"last {duration(snapshot.period_s)}: {', '.join(map(str, errors))}. The latest was "
        f"{duration(snapshot.at - (outcomes.last_failed_at or 0))} ago.",
        _FIXES.get(commonest.type, fix),
    )


def starts_fail(snapshot: Snapshot) -> Iterator[Finding]:
    failed = (each for each in snapshot.workers if each.start_failure)
    for worker in {(each.runner, each.cannot_start): each for each in failed}.values():
        if worker.cannot_start:
            yield Finding(
                "worker_cannot_start",
                "warning",
                worker.runner,
                "A worker cannot start",
                f"{worker.name} ended, and the last process to take its place "
                f"{worker.start_failure} while starting.",
                "The server's log has the error. Fix its cause. The server keeps trying, and "
                "SIGHUP makes it try at once.",
            )
        else:
            yield Finding(
                "reload_failed",
                "warning",
                worker.runner,
                "A reload failed",
                f"The process that was to replace {worker.name} {worker.start_failure} while "
                "starting. The old one keeps serving, but if it dies, another may fail too.",
                "The server's log has the error. Fix its cause, and send SIGHUP again.",
            )


def restart_changes_version(snapshot: Snapshot) -> Iterator[Finding]:
    for change in snapshot.rollout.restart_changes if snapshot.rollout else ():
        yield Finding(
            "restart_changes_version",
            "warning" if change.is_unwanted else "note",
            "api_server",
            f"A restart would not serve {change.served}",
            change.what(),
            change.fix(),
        )


def workers_silent(snapshot: Snapshot) -> Iterator[Finding]:
    named = set()
    for method in snapshot.methods:
        missing = method.workers - method.activity.workers if method.activity else 0
        stable = (w for w in snapshot.workers if w.runner == method.runner and not w.is_canary)
        missing -= sum(each.cannot_start for each in stable)
        if missing > 0 and method.runner not in named:
            named.add(method.runner)
            yield Finding(
                "worker_silent",
                "warning",
                method.name,
                "A worker does not answer",
                f"{missing} of {method.workers} workers did not report. One may be restarting, "
                "stopped, or in a call that holds the GIL.",
                "See the server's log. A hung worker is replaced after batch_timeout_s.",
            )


def workers_restarted(snapshot: Snapshot) -> Iterator[Finding]:
    restarts = dict(snapshot.other_restarts)
    for worker in (each for each in snapshot.workers if not each.cannot_start):
        count, at = restarts.get(worker.runner, (0, 0))
        latest = max(at or 0, worker.restarted_at or 0)
        restarts[worker.runner] = count + (worker.restarts or 0), latest
    for name, (count, at) in restarts.items():
        if (ago_s := snapshot.at - (at or 0)) >= PERIOD_S:
            continue
        title, fix = "A process died", "The server's log says how it ended."
        if name not in snapshot.other_restarts:
            title = "A worker died or hung"
            fix += " If a batch rightly takes longer than batch_timeout_s, raise that."
        evidence = (
            f"It was replaced {duration(ago_s)} ago. {name} has had {count:,} "
            f"restart{'s' * (count != 1)} since the server started."
        )
        yield Finding("worker_restarted", "warning", name, title, evidence, fix)


def requests_refused(snapshot: Snapshot) -> Iterator[Finding]:
    """For refusals that no other finding explains."""
    for outcomes in filter(_refuses, snapshot.outcomes):
        yield Finding(
            "requests_refused",
            "warning",
            outcomes.method or outcomes.name,
            f"{percent(outcomes.refused, outcomes.requests).capitalize()} of requests are refused",
            f"{outcomes.refused:,} of {outcomes.requests:,} requests to {outcomes.name} got 429 or "
            f"503 in the last {duration(snapshot.period_s)}.",
            "Each such reply says why. If it names a limit, raise that, or add replicas.",
        )


def _refuses(outcomes: Outcomes) -> bool:
    return outcomes.refused >= max(ENOUGH, REFUSED_SHARE * outcomes.requests)


CHECKS = (starts_fail, calls_fail, workers_silent, workers_restarted, restart_changes_version)
