"""Gathers a running server's snapshot from its workers and its metrics."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from corkserve.framework import snapshots
from corkserve.framework.server.request_path import RequestPath
from corkserve.observability import PERIOD_S
from corkserve.observability.findings import diagnose
from corkserve.observability.findings.health import health_of
from corkserve.observability.history import combine
from corkserve.observability.metrics import turned_away
from corkserve.observability.outcomes import read_outcomes, this_second
from corkserve.observability.period import combine_periods
from corkserve.observability.registry import Series, read_registries
from corkserve.observability.restarts import read_restarts
from corkserve.observability.snapshot import (
    MethodStatus,
    Outcomes,
    Snapshot,
    WorkerStatus,
)
from corkserve.runners.client.control import ask_all
from corkserve.runners.client.pool import WorkerPool
from corkserve.runners.processes import crash_loops, start_failures

if TYPE_CHECKING:
    from corkserve.framework.server.rollouts import Rollouts

WORKER_TIMEOUT_S = 1.0


async def take_snapshot(path: RequestPath) -> Snapshot:
    # A model may be loaded or unloaded meanwhile.
    deployment, pools = path.deployment, dict(path.pools)
    snapshot, routes = snapshots.describe(path.application, deployment), _methods_by_route(path)
    for method in snapshot.methods:
        method.workers = worker_count(path, method.runner)
    answers = dict(zip(pools, await asyncio.gather(*map(_ask, pools.values())), strict=True))
    for method in snapshot.methods:
        # A runner server may have older code, without this method.
        found = (each.get(method.method) for each in answers[method.runner][0])
        reports = [report for report in found if report is not None]
        activity = combine(reports)
        activity.period = combine_periods(reports)
        method.set_activity(activity)

    path.update_rings(this_second())
    totals = await asyncio.to_thread(read_registries, deployment.metrics_folder, with_unnamed=True)
    snapshot.at = this_second()
    snapshot.outcomes, snapshot.timeline = read_outcomes(totals, snapshot.at)
    for outcomes in snapshot.outcomes:
        outcomes.method = routes.get(outcomes.name)
    snapshot.outcomes += _behind_routes(snapshot, deployment.hosted)
    _mark_task_results(snapshot, path)
    snapshot.period_s = _period_s(snapshot, path.started_at)
    snapshot.workers = [w for name, pool in pools.items() for w in _workers(pool, answers[name][1])]
    if path.rollouts is not None:
        await _add_rollout(snapshot, path.rollouts, totals)
    _add_restarts(snapshot, totals, deployment.remotes)
    _add_turned_away(snapshot, totals)
    snapshot.key_file_error = path.key_file_error
    snapshot.findings = diagnose(snapshot)
    snapshot.health = health_of(snapshot, deployment.settings.server.metrics.enabled)
    return snapshot


def worker_count(path: RequestPath, runner_name: str) -> int:
    if runner_name in path.deployment.sockets:
        return path.deployment.workers[runner_name]
    return len(path.pools[runner_name].connections) or 1


async def _ask(pool: WorkerPool) -> list[list[Any]]:
    asked = (ask_all(pool.connections, topic, WORKER_TIMEOUT_S) for topic in ("status", "usage"))
    return await asyncio.gather(*asked)


async def _add_rollout(
    snapshot: Snapshot, rollouts: Rollouts, totals: Mapping[Series, list[float]]
) -> None:
    if (last := rollouts.last) is None:
        return
    snapshot.rollout = await rollouts.status(last, totals)
    for worker in snapshot.workers:
        worker.rollout = rollouts.started_by[worker.runner]
    for pool in rollouts.canary.own_pools if rollouts.canary else ():
        for worker in _workers(pool, await ask_all(pool.connections, "usage", WORKER_TIMEOUT_S)):
            worker.rollout, worker.is_canary = last.number, True
            snapshot.workers.append(worker)


def _methods_by_route(path: RequestPath) -> dict[str, str]:
    application = path.application
    names = {route.path: f"{application.entry.name}.{route.method}" for route in application.routes}
    return names | {application.label_of(m): f"{m.runner}.{m.method}" for m in application.models}


def _mark_task_results(snapshot: Snapshot, path: RequestPath) -> None:
    application = path.application
    methods = {r.task_paths["get"][1]: r.method for r in application.routes if r.is_task}
    for outcomes in snapshot.outcomes:
        if method := methods.get(outcomes.name):
            outcomes.method, outcomes.is_task_result = f"{application.entry.name}.{method}", True


def _behind_routes(snapshot: Snapshot, hosted: str | None) -> list[Outcomes]:
    """Of the methods that fail more often than their routes show, as when a service calls them.

    A runner server's requests come by no route, so it has every method that was called.
    """
    shown = {each.method: each.failed for each in snapshot.outcomes}
    found = map(_outcomes_in_workers, snapshot.methods)
    return [
        each
        for each in found
        if each.failed > shown.get(each.method, 0) or (hosted and each.requests)
    ]


def _outcomes_in_workers(method: MethodStatus) -> Outcomes:
    assert method.activity is not None
    seconds = method.activity.timeline
    return Outcomes(
        method.name,
        method.name,
        requests=sum(each.requests + each.failed + each.refused for each in seconds),
        failed=sum(each.failed for each in seconds),
        refused=sum(each.refused for each in seconds),
        errors=method.activity.period.errors,
        last_failed_at=max((each.at for each in seconds if each.failed), default=None),
    )


def _period_s(snapshot: Snapshot, started_at: int) -> int:
    firsts = [each.at for m in snapshot.methods if m.activity for each in m.activity.timeline[:1]]
    first = min([started_at, *firsts, *(each.at for each in snapshot.timeline[:1])])
    return min(snapshot.at - first + 1, PERIOD_S)


def _workers(pool: WorkerPool, answers: list[WorkerStatus | None]) -> Iterator[WorkerStatus]:
    """Those that answered, and what is known of the others. An older release answers None."""
    ready = [each or WorkerStatus(pool.name, None, "ready") for each in answers]
    missing = []
    for index, socket in enumerate(pool.paths, start=1):
        if all(each.index != index for each in ready):
            missing.append(worker := WorkerStatus(pool.name, index, "silent"))
            if not pool.links.is_up(socket):
                worker.state = "crash loop" if crash_loops.read([socket]) else "starting"
        for worker in (each for each in ready + missing if each.index == index):
            worker.start_failure = start_failures.read(socket)
    yield from sorted(ready + missing, key=lambda each: each.index or 0)
    if not pool.paths:
        for _ in range(len(pool.connections) - len(ready)):
            yield WorkerStatus(pool.name, None, "silent")
        if not (pool.connections or ready):
            yield WorkerStatus(pool.name, None, "unreachable")


def _add_restarts(
    snapshot: Snapshot, totals: Mapping[Series, list[float]], remotes: Container[str]
) -> None:
    restarts = read_restarts(totals)
    for worker in snapshot.workers:
        if worker.runner not in remotes:  # Whoever runs a runner server restarts it.
            worker.restarts, worker.restarted_at = restarts.pop(worker.name, (0, None))
    # The rest also has workers that were unloaded or rolled back.
    snapshot.other_restarts = {
        name: each
        for name, each in restarts.items()
        if name.startswith("api:") or ":command:" in name
    }


def _add_turned_away(snapshot: Snapshot, totals: Mapping[Series, list[float]]) -> None:
    counts = turned_away(totals, time.time() - PERIOD_S)
    for method in snapshot.methods:
        if method.concurrency_limits:
            is_entry = method.runner == snapshot.methods[0].runner  # A legacy one names no runner.
            method.turned_away = counts[method.runner] + is_entry * counts[None]
