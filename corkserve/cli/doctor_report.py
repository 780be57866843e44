"""What `corkserve doctor` prints of a snapshot: health first, then each method's batching."""

from __future__ import annotations

import json
import shutil
import textwrap
from collections.abc import Iterator, Sequence

import click

from corkserve.observability.findings import health
from corkserve.observability.findings.evidence import ENOUGH, duration, ms, percent
from corkserve.observability.rollouts import RolloutStatus
from corkserve.observability.snapshot import Finding, MethodStatus, Outcomes, Snapshot, WorkerStatus

_COLOURS = {"healthy": "green", "degraded": "yellow", "failing": "red", "unknown": None}
_WORKER_COLUMNS = ("WORKER", "STATE", "RESTARTS", "CPU", "MEMORY", "UP", "VERSION")


def print_report(snapshot: Snapshot) -> None:
    if snapshot.workers:  # An older release tells nothing of its health.
        _print_health(snapshot)
    for finding in snapshot.findings:
        if finding.id in health.IDS:
            _print(finding)
    click.echo()
    for method in snapshot.methods:
        click.echo(f"{click.style(method.name, bold=True)}: {_summary(method)}")
        for line in _learned(method):
            click.echo(f"  {line}")
    for finding in snapshot.findings:
        if finding.id not in health.IDS:
            _print(finding)
    if not snapshot.findings:
        click.secho("\nNo findings.", fg="green")


def _print_health(snapshot: Snapshot) -> None:
    verdict = f"{snapshot.service} is {snapshot.health}."
    if snapshot.health == "unknown":
        verdict = f"{snapshot.service} counts no errors where metrics.enabled is false."
    click.secho(verdict, fg=_COLOURS[snapshot.health], bold=True)
    if snapshot.outcomes:
        click.echo(f"\nIn the last {duration(snapshot.period_s)}:")
    elif snapshot.health != "unknown":
        click.echo(f"\nNo requests in the last {duration(snapshot.period_s)}.")
    for outcomes in snapshot.outcomes:
        click.echo(f"  {outcomes.name}: {', '.join(_counts(outcomes))}")
        if outcomes.errors:
            click.echo(f"   {', '.join(map(str, outcomes.errors))}")
    has_hosts = len({each.host for each in snapshot.workers} - {None}) > 1
    rows = [_WORKER_COLUMNS, *(_worker_row(each, has_hosts) for each in snapshot.workers)]
    click.echo("\n".join(["", *_table(rows)]))
    if snapshot.rollout is not None:
        click.echo("\n".join(["", *describe_rollout(snapshot.rollout)]))


def describe_rollout(status: RolloutStatus) -> Iterator[str]:
    """Its state, and then a table of both sides if they have had requests."""
    yield status.heading()
    if not status.stable.requests + status.canary.requests:
        return
    total = status.stable.requests + status.canary.requests
    rows: list[Sequence[str]] = [
        ("SIDE", "VERSION", "REQUESTS", "ERRORS", "INVALID", "MEAN", "P50", "P95", "P99")
    ]
    for name, side in (("stable", status.stable), ("canary", status.canary)):
        counts = (side.requests, total), (side.errors, side.requests), (side.invalid, side.requests)
        times_ms = (side.latency_ms.get(key) for key in ("mean", "p50", "p95", "p99"))
        rows.append(
            (
                name,
                " ".join(side.models),
                *(f"{count:,} ({count / max(whole, 1):.1%})" for count, whole in counts),
                *("-" if each is None else ms(each) for each in times_ms),
            )
        )
    yield "Since the rollout began:"  # The share may have been another then.
    yield from _table(rows)
    if retries := status.canary.retries:
        yield f"{retries} of the canary's requests were also sent to the stable version."


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _counts(outcomes: Outcomes) -> Iterator[str]:
    total = outcomes.requests
    yield f"{total:,} request{'s' * (total != 1)}"
    if not outcomes.failed:
        yield "none failed"
    for count, what in (
        (outcomes.failed, "failed"),
        (outcomes.refused, "refused"),
        (outcomes.invalid, "invalid"),
        (outcomes.left, "left by their callers"),
    ):
        if count:
            yield f"{count:,} {what} ({percent(count, total)})"


def _worker_row(worker: WorkerStatus, has_hosts: bool) -> tuple[str, ...]:
    version = worker.version and f"corkserve {worker.version}"
    return (
        f"{worker.name} on {worker.host}" if has_hosts and worker.host else worker.name,
        f"{worker.state} (canary)" if worker.is_canary else worker.state,
        "-" if worker.restarts is None else str(worker.restarts),
        "-" if worker.cpu_cores is None else f"{worker.cpu_cores:.0%}",
        "-" if worker.memory_bytes is None else f"{worker.memory_bytes / 2**20:,.0f} MiB",
        "-" if worker.uptime_s is None else duration(worker.uptime_s),
        ", ".join(filter(None, (*worker.models, version))) or "-",
    )


def _summary(method: MethodStatus) -> str:
    if not method.is_measured:
        return "not measured, since metrics.enabled is false"
    if method.activity is None or not (recent := method.activity.recent).requests:
        return "no recent answers to judge by"
    wait, model = (
        ms(1000 * recent.wait_s / recent.requests),
        ms(1000 * recent.model_s / recent.calls),
    )
    if method.max_sequences:
        return f"{recent.calls} recent sequences, {wait} for a slot, then {model} to the first item"
    size = f" of {recent.rows / recent.calls:.1f} rows" if method.is_batched else ""
    kind = ", as sequences' steps" if method.is_step else ""
    return f"{recent.calls} recent calls{size}{kind}, {wait} in the queue, {model} in the model"


def _learned(method: MethodStatus) -> Iterator[str]:
    if (activity := method.activity) is None:
        return
    if method.max_sequences and method.is_measured:
        lasts = (
            f". A sequence lasts {ms(1000 * activity.sequence_s)}" if activity.sequence_s else ""
        )
        slots = method.max_sequences * method.workers
        yield f"Slots in use: {activity.running} of {slots}, with {activity.queued} waiting{lasts}"
    for what, times in (
        ("First item", activity.first_item_ms),
        ("Between items", activity.between_items_ms),
    ):
        if times:
            yield f"{what}: {ms(times['p50'])} at the median, {ms(times['p99'])} at p99"
    if activity.concurrency and method.calls_at_once != 1:
        setting = f"max_concurrent_batches={method.calls_at_once or 'auto'}"
        yield f"Batches in flight in a worker: up to {activity.concurrency} ({setting})"
    if activity.patience_s is not None:
        yield f"Callers hang up after about {ms(1000 * activity.patience_s)}"
    # The first few calls differ in time whatever their groups are.
    for group in activity.group_curves if activity.recent.calls >= ENOUGH else ():
        cost = f"{ms(group.fixed_ms)} + {ms(group.per_row_ms)} a row"
        yield f"{group.share:.0%} of rows take {cost} (for example: {group.example})"


def _print(finding: Finding) -> None:
    severity = click.style(finding.severity, "yellow" if finding.severity == "warning" else "cyan")
    click.echo(f"\n{severity}: {finding.method}: {click.style(finding.title, bold=True)}")
    width = min(shutil.get_terminal_size().columns, 100)
    for text in (finding.evidence, finding.fix):
        # A schema to paste must keep its words whole.
        lines = textwrap.wrap(text, width - 2, break_long_words=False, break_on_hyphens=False)
        click.echo(textwrap.indent("\n".join(lines), "  "))
    for key, value in finding.settings.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        click.secho(f"    {key}={text}", fg="green")
