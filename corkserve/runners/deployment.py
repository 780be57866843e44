"""What each process is told about the running server: where its runners are, and their settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from corkserve.configuration.settings import RunnerSettings, Settings
from corkserve.dispatcher import BatchPolicy
from corkserve.runners.description import MethodDescription, RunnerDescription
from corkserve.runners.rpc.identity import Identity

if TYPE_CHECKING:
    from corkserve.runners.rpc.address import Address
    from corkserve.runners.rpc.credentials import Credentials

METRICS_FOLDER = "metrics"


@dataclass(frozen=True)
class Deployment:
    """The running server as one of its processes sees it."""

    name: str  # The entry runner's, which is the one that HTTP requests go to.
    settings: Settings
    folder: Path  # Shared by the server's processes on this host.
    workers: Mapping[str, int]  # Of each runner, as configured for one server.
    threads: Mapping[str, int]  # Each runner's slots in one worker, with "auto" worked out.
    service_name: str  # The `service_name` label.
    peers: frozenset[str] = frozenset()  # Other runners that HTTP requests go straight to.

    # A runner's workers are in one of three places.
    sockets: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # On this host.
    remotes: Mapping[str, tuple[Address, ...]] = field(default_factory=dict)  # In runner servers.
    is_on_ray: bool = False  # All are Ray actors, and the discovery file has their addresses.
    hosted: str | None = None  # The runner that this server offers to others.
    credentials: Credentials | None = None  # For connections between hosts.
    model_versions: Mapping[str, str] = field(default_factory=dict)  # By runner.
    has_rollouts: bool = False  # Its API servers follow the supervisor's.
    rollout: int = 0  # In a worker that a rollout has started, that rollout's number.
    is_second_set: bool = False  # A runner's sets of workers take turns at being the second.

    @property
    def metrics_folder(self) -> Path:
        return self.folder / METRICS_FOLDER

    def identity(self, runner_name: str) -> Identity:
        is_top = runner_name == self.name or runner_name in self.peers
        version = self.model_versions.get(runner_name, "")
        return Identity(runner_name, version, "" if is_top else self.name)

    def reaches(self, runner_name: str) -> bool:
        """False for a runner that only a runner server calls, and whose address only that has."""
        return self.is_on_ray or runner_name in self.sockets or runner_name in self.remotes


def is_merged(method: MethodDescription, settings: RunnerSettings) -> bool:
    return method.layout is not None and settings.methods[method.name].enabled


def takes_slot(method: MethodDescription, settings: RunnerSettings) -> bool:
    """Whether a request holds one of its worker's `threads` from its start to its end."""
    return not method.is_stream and (not method.is_async or is_merged(method, settings))


def methods_behind_tasks(runner: RunnerDescription, settings: RunnerSettings) -> list[str]:
    """The methods that are no tasks, and need the `threads` that the runner's tasks use."""
    methods = [each for each in runner.methods.values() if not each.is_internal]
    if not any(each.is_task and takes_slot(each, settings) for each in methods):
        return []
    live = [each for each in methods if not each.is_task]
    if all(each.is_private for each in live):  # Then it is the tasks that call them.
        return []
    return [each.name for each in live if takes_slot(each, settings) or not each.is_async]


def task_slots(runner: RunnerDescription, deployment: Deployment) -> int:
    """How many of a worker's `threads` its tasks may hold. By default, live requests keep one."""
    threads, settings = deployment.threads[runner.name], deployment.settings
    is_shared = methods_behind_tasks(runner, settings.runners[runner.name])
    return max(threads - 1, 1) if is_shared and not settings.server.tasks.concurrency else threads


def is_for_steps(method: MethodDescription, settings: RunnerSettings) -> bool:
    """Whether its requests are presumably steps. Only its traffic can tell for certain."""
    has_sequences = any(each.max_sequences for each in settings.methods.values())
    may_be_step = method.is_private and takes_slot(method, settings)
    return has_sequences and may_be_step


def is_retried(method: MethodDescription, settings: RunnerSettings) -> bool:
    """Whether a request may run again after its worker died under it."""
    if method.is_internal or method.stateful is not None:
        return False
    batching = settings.methods[method.name]
    by_default = method.layout is not None and _isolates_failures(method, settings)
    return by_default if batching.retry_on_crash is None else batching.retry_on_crash


def _isolates_failures(method: MethodDescription, settings: RunnerSettings) -> bool:
    """To find the bad row, the others run again, and that would advance a sequence twice."""
    return settings.methods[method.name].isolate_failures and not is_for_steps(method, settings)


def batch_policy(method: MethodDescription, settings: RunnerSettings, threads: int) -> BatchPolicy:
    if method.is_internal:
        return BatchPolicy(max_batch_size=1, max_latency_ms=None, merge=False)
    batching, merge = settings.methods[method.name], is_merged(method, settings)
    policy = BatchPolicy(
        max_batch_size=batching.max_batch_size,
        max_latency_ms=batching.max_latency_ms if merge or batching.max_sequences else None,
        # A stream is never split, since the chunks of two batches could not be joined.
        split_requests=batching.split_requests and not (method.is_stream or method.is_decoupled),
        splits_only_oversize=method.layout is not None and method.layout.splits_only_oversize,
        max_queue_size=batching.max_queue_size,
        max_batch_cost=batching.max_batch_cost,
        buckets=batching.buckets,
        isolate_failures=_isolates_failures(method, settings),
        strategy=batching.strategy,
        strategy_options=batching.strategy_options,
        merge=merge,
        is_for_sequences=batching.max_sequences is not None,
        concurrency=batching.max_concurrent_batches if merge else batching.max_sequences or threads,
    )
    if method.stateful is not None:  # Whatever the settings say, a request changes its state once.
        return replace(policy, isolate_failures=False, buckets=(), concurrency=1)
    return policy


def share_of(total: int, index: int, workers: int) -> int:
    """Worker `index`'s part (from 1) of a bound that is set for all of them. The parts add up."""
    return (total + workers - 1 - (index - 1) % workers) // workers  # On Ray there may be more.
