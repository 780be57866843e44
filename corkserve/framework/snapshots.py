"""Describes an application and its settings for the findings and the status page."""

from __future__ import annotations

import math
from collections.abc import Iterator

from corkserve._version import __version__
from corkserve.framework.application import Application
from corkserve.observability.snapshot import Caller, MethodStatus, Snapshot
from corkserve.runners.deployment import (
    Deployment,
    is_for_steps,
    is_merged,
    methods_behind_tasks,
    takes_slot,
)
from corkserve.runners.description import RunnerDescription
from corkserve.runners.runtime_overrides import live_settings


def describe(application: Application, deployment: Deployment) -> Snapshot:
    """Make a snapshot that has the settings, but no measurements yet."""
    runners = [runner for runner in application.runners if deployment.reaches(runner.name)]
    methods = [each for runner in runners for each in _methods(runner, runners, deployment)]
    return Snapshot(deployment.service_name, __version__, methods)


def _methods(
    runner: RunnerDescription, runners: list[RunnerDescription], deployment: Deployment
) -> Iterator[MethodStatus]:
    settings = live_settings(deployment, runner.name)
    limits = {_section(runner): settings.traffic.max_concurrency}
    # The server's limit is the entry service's own, if there is one.
    front = _section(runners[0]) if runners[0].kind == "service" else "api_server"
    limits[front] = limits.get(front) or deployment.settings.server.traffic.max_concurrency
    threads_needed = _tasks_at_once(runner, deployment) + 1
    for name, method in runner.methods.items():
        if method.is_internal:
            continue
        batching, is_batched = settings.methods[name], is_merged(method, settings)
        threads = deployment.threads[runner.name] if takes_slot(method, settings) else None
        slots = batching.max_sequences
        at_once = batching.max_concurrent_batches if is_batched else slots or threads
        strategy = getattr(batching.strategy, "__name__", batching.strategy)
        # A batch of tasks is kept short, but a lone task holds its thread for as long as it likes.
        blocks = method.is_task and not is_batched and threads and threads < threads_needed
        yield MethodStatus(
            runner=runner.name,
            method=name,
            section=_section(runner),
            is_batchable=method.layout is not None,
            is_batched=is_batched,
            is_stream=method.is_stream,
            is_private=method.is_private,
            is_step=is_for_steps(method, settings),
            max_sequences=slots,
            stateful_slots=method.stateful.slots if method.stateful else None,
            is_measured=settings.metrics.enabled,
            workers=deployment.workers[runner.name],
            calls_at_once=None if at_once == "auto" else at_once,
            max_batch_size=batching.max_batch_size,
            max_latency_ms=batching.max_latency_ms if is_batched or slots else None,
            timeout_s=settings.traffic.timeout_s,
            batching=dict(vars(batching), strategy=strategy),
            concurrency=settings.traffic.concurrency,
            concurrency_limits={
                f"{section}.traffic.max_concurrency": n for section, n in limits.items() if n
            },
            callers=list(_callers(runner, name, runners, deployment)) if method.layout else [],
            blocks=methods_behind_tasks(runner, settings) if blocks else [],
            threads_needed=threads_needed if blocks else 0,
        )


def _tasks_at_once(runner: RunnerDescription, deployment: Deployment) -> int:
    """How many a worker is to run at once, however few its threads are."""
    server, workers = deployment.settings.server, deployment.workers[runner.name]
    methods = sum(each.is_task for each in runner.methods.values())
    return (
        math.ceil((server.tasks.concurrency or 0) * server.workers * methods / max(workers, 1)) or 1
    )


def _callers(
    callee: RunnerDescription, called: str, runners: list[RunnerDescription], deployment: Deployment
) -> Iterator[Caller]:
    for runner in (each for each in runners if callee in each.dependencies):
        workers, threads = deployment.workers[runner.name], deployment.threads[runner.name]
        for name, method in runner.methods.items():
            if not (method.is_async or method.is_internal or method.layout):
                is_in_code = (callee.name, called) in method.calls
                yield Caller(runner.name, _section(runner), name, workers, threads, is_in_code)


def _section(runner: RunnerDescription) -> str:
    return f"{runner.kind}s.{runner.name}"
