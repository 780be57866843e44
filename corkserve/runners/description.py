"""Describes a runner. Every format is converted to this, and workers know of no format."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from corkserve.exceptions import ConfigurationError

if TYPE_CHECKING:
    from corkserve.runners.stateful import StatefulRules


@dataclass(frozen=True)
class Padding:
    """How arrays of unequal length are padded to share a batch, and trimmed afterwards."""

    value: float
    dim: int
    # The output's length axis: one for all its arrays, or one by key or position for some.
    trim_dim: int | Mapping[Any, int] | None = None


@dataclass(frozen=True)
class RowLayout:
    """Where the rows are in a batchable method's arguments and result."""

    # The arguments that hold rows; the others are options. None: all that are containers.
    parameters: tuple[str, ...] | None
    input_dim: int = 0
    output_dim: int = 0
    length: Callable[[Any], int] | None = None
    padding: Padding | None = None
    lengths_parameter: str | None = None  # The parameter that is given each row's unpadded length.
    # The answer to a request of no rows, for a model that cannot take one.
    empty_result: Callable[[], Any] | None = None
    returns_list: bool = False  # If so, a tuple that it returns holds rows, not columns.
    # Split only a request that exceeds a batch, as the results of its parts might not join.
    splits_only_oversize: bool = False


@dataclass(frozen=True)
class MethodDescription:
    """One method that requests can be sent to."""

    name: str
    # Given the instance, returns a function that takes a request's arguments by keyword.
    bind: Callable[[Any], Callable[..., Any]]
    is_async: bool = False
    is_stream: bool = False  # It is a generator.
    layout: RowLayout | None = None  # None: not batchable.
    batching: Mapping[str, Any] = field(default_factory=dict)  # Only what was written in code.
    warmup: Callable[[], dict[str, Any]] | None = None  # Arguments to run before readiness.
    route: str | None = None  # The `endpoint` label of its metrics, if not "/<name>".
    is_private: bool = False  # Only services call it: no protocol has a route for it.
    is_task: bool = False  # Its requests can be stored, to run later.
    is_internal: bool = False  # For probes and mounts, which have no settings or metrics.
    labels: Mapping[str, str] = field(default_factory=dict)  # Further ones, for its metrics.
    # The runners and methods that its code names. It may call others through other code.
    calls: frozenset[tuple[str, str]] = frozenset()
    # It streams through senders, from any thread, and its requests may outlast their batch.
    is_decoupled: bool = False
    uses_one_worker: bool = False  # Every caller sends to the same: the first by address.
    stateful: StatefulRules | None = None  # If its requests belong to stateful sequences.


@dataclass(frozen=True, eq=False)
class RunnerDescription:
    """A service or a `Runner`: how to build its instance, and its methods and dependencies."""

    name: str
    factory: Callable[[], Any]
    methods: Mapping[str, MethodDescription]
    config: Mapping[str, Any] = field(default_factory=dict)  # Only what was written in code.
    kind: Literal["service", "runner"] = "service"
    dependencies: Sequence[RunnerDescription] = ()
    on_deployment: Sequence[Callable[[], Any]] = ()  # Run once, before any of its workers starts.
    # These take the instance, and may return an awaitable.
    on_startup: Sequence[Callable[[Any], Any]] = ()
    on_shutdown: Sequence[Callable[[Any], Any]] = ()
    # A runner's workers follow the hardware it supports; a service's follow `workers`.
    supports_gpu: bool = False
    supports_cpu_threads: bool = True
    defaults: Mapping[str, Any] = field(default_factory=dict)  # `config` overrides these.
    shown_name: str | None = None  # For metrics, where `name` was changed to keep it unique.
    calls_peers: bool = False  # It may call any runner of its application, which it does not name.


def callers_first(entry: RunnerDescription) -> list[RunnerDescription]:
    """`entry` and all that it depends on, each once, and each before those that it calls."""
    found: dict[str, RunnerDescription] = {}

    def visit(runner: RunnerDescription) -> None:
        if found.get(runner.name) is runner:
            return
        for dependency in reversed(runner.dependencies):
            visit(dependency)
        if runner.name in found:
            raise ConfigurationError(
                f"Two services or runners are named {runner.name!r}. Give one another name=."
            )
        found[runner.name] = runner

    visit(entry)
    return list(reversed(found.values()))
