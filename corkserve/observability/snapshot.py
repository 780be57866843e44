"""What a server knows of itself at one moment. `/status.json` is a `Snapshot`, field for field."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct, field

from corkserve.observability.rollouts import RolloutStatus

Health = Literal["healthy", "degraded", "failing", "unknown"]


class Recent(Struct):
    """Totals over a method's last batches. The JSON keys call a batch a "call".

    A sequence counts as a batch that ends with its first item.
    """

    seconds: float = 0.0  # From the first arrival to the last reply.
    largest_request_rows: int = 0
    calls: int = 0
    requests: int = 0
    rows: int = 0
    padding_rows: int = 0
    full_calls: int = 0
    overlapping_calls: int = 0  # Held several requests, or one that came before the last ended.
    # Batches whose requests were already waiting when an earlier one with room for them started.
    parted_by_options: int = 0
    parted_by_shapes: int = 0
    split_requests: int = 0
    refused: int = 0
    late: int = 0
    wait_s: float = 0.0
    latency_s: float = 0.0
    model_s: float = 0.0
    # Summed over rows, for a model that pays for padding: their own lengths, and their batch's.
    length: int = 0
    padded_length: int = 0
    # Batches that left requests waiting, their time, and how much of it the host worked. These are
    # measured only for batches of over 5 ms that run one at a time.
    pressed_calls: int = 0
    pressed_model_s: float = 0.0
    pressed_host_s: float = 0.0
    last_slots: int = 0  # Sequences that took the last free slot.
    steps: int = 0  # Requests that were a sequence's steps.
    repeated_steps: int = 0  # Those that were not the sequence's first of this method.
    passed_over_steps: int = 0  # Those for which a batch had run without it since its last.


class Curve(Struct):
    """The learned time of a batch."""

    fixed_ms: float
    per_row_ms: float
    error: float  # The usual miss, as a share of the prediction.
    points: list[tuple[int, float]]  # Rows and milliseconds, with any steps that a line misses.

    def line_ms(self, rows: float) -> float:
        return self.fixed_ms + self.per_row_ms * rows


class GroupCurve(Struct):
    """The learned time of a batch for the groups of requests that cost the same."""

    example: str  # One of those groups.
    share: float  # Of the recent rows.
    fixed_ms: float
    per_row_ms: float


class Second(Struct):
    """One second of a method's traffic. A timeline leaves out those in which nothing happened."""

    at: int  # The Unix time of its end.
    requests: int  # Those that succeeded.
    refused: int
    queued: int  # At the end of the second.
    mean_ms: float | None  # None with no requests.
    worst_ms: float | None
    running: int = 0  # At the end of the second.
    items: int = 0  # Sent by a generator.
    failed: int = 0
    calls: int = 0
    rows: int = 0
    wait_s: float = 0.0
    model_s: float = 0.0


class ErrorCount(Struct):
    """How many requests ended with one type of exception. Its text may hold a caller's data."""

    type: str  # Empty if only the status is known, as for a mounted app.
    status: int
    count: int

    def __str__(self) -> str:
        what = f"{self.type} ({self.status})" if self.type else f"with status {self.status}"
        return f"{self.count:,} {what}"


class Period(Struct):
    """What is known of a method's requests in the whole period of its timeline."""

    errors: list[ErrorCount] = []  # The commonest.
    timings: list[tuple[int, float, float]] = []  # Rows, milliseconds, and about how many batches.
    latency_ms: dict[str, float] = {}  # By percentile, as are a generator's next two.
    first_item_ms: dict[str, float] = {}
    between_items_ms: dict[str, float] = {}


class FrameColumn(Struct):
    """One column of the DataFrames that a method was sent."""

    name: str
    dtypes: list[str]
    is_sometimes_missing: bool


class Activity(Struct):
    """What a method has done lately, in one worker or in all."""

    workers: int = 0  # How many workers reported.
    queued: int = 0
    running: int = 0  # Batches in flight, or slots in use.
    sequence_s: float | None = None  # How long a sequence has been seen to last.
    concurrency: int | None = None  # How many one worker runs at once, if the method is batched.
    patience_s: float | None = None  # After how long callers hang up, if they have been seen to.
    gpu_busy: float | None = None  # The share of the time, if torch uses one and requests wait.
    ceiling_rows: int | None = None  # If memory has brought it below max_batch_size.
    no_rows_error: str | None = None  # Why the last request could not be batched, if so.
    failed_in_a_row: int = 0  # Batches that failed since the last success, if they are recent.
    recent: Recent = field(default_factory=Recent)
    curve: Curve | None = None
    group_curves: list[GroupCurve] = []  # The busiest, if groups differ in cost.
    timings: list[tuple[int, float]] = []  # Each batch's rows and milliseconds.
    latency_ms: dict[str, float] = {}  # By percentile, as are a generator's next two.
    first_item_ms: dict[str, float] = {}
    between_items_ms: dict[str, float] = {}
    timeline: list[Second] = []
    # None if it is sent no DataFrames, and empty unless their columns or dtypes vary.
    frame_columns: list[FrameColumn] | None = None
    period: Period = field(default_factory=Period)


class Caller(Struct):
    """A sync method that may use a batchable one. Its runner's threads limit its requests."""

    runner: str
    section: str
    method: str
    workers: int
    threads: int
    is_in_code: bool = False  # Its code names the batchable method.


class MethodStatus(Struct, kw_only=True):
    """One method's settings, and its activity once the server runs."""

    runner: str
    method: str
    section: str  # The runner's place in the configuration, such as "services.Embedder".
    is_batchable: bool
    is_batched: bool
    is_stream: bool
    is_private: bool = False
    # Its requests are steps: by its recent ones, or else since it is private beside a sequence.
    is_step: bool = False
    max_sequences: int | None = None  # The slots in one worker.
    stateful_slots: int | None = None  # For the stateful sequences of one worker.
    is_measured: bool  # False with metrics off.
    workers: int
    calls_at_once: int | None  # In one worker, as configured. None: any number, or "auto".
    max_batch_size: int
    max_latency_ms: float | None  # None if it is neither batched nor a sequence.
    timeout_s: float
    batching: dict[str, Any]  # Every setting.
    concurrency: int | None
    concurrency_limits: dict[str, int]  # Each traffic.max_concurrency on the way, by its full key.
    callers: list[Caller]
    blocks: list[str] = []  # The methods whose last thread its tasks can take.
    threads_needed: int = 0  # For its tasks to leave those methods one.
    turned_away: int = 0  # Its runner's 429s since the start, if one was recent and it has a limit.
    activity: Activity | None = None  # None before the server has started.

    @property
    def name(self) -> str:
        return f"{self.runner}.{self.method}"

    @property
    def lacks_dynamic_batching(self) -> bool:
        """It is a Triton model whose requests run one by one."""
        return bool(self.batching["strategy"] == "corkserve.adapters.triton.strategies:OneByOne")

    def set_activity(self, activity: Activity) -> None:
        self.activity = activity
        if activity.recent.requests:
            self.is_step = activity.recent.steps > activity.recent.requests / 2

    def key(self, setting: str) -> str:
        return f"{self.section}.methods.{self.method}.batching.{setting}"


class Finding(Struct):
    """One problem with a method, with its evidence and its fix."""

    id: str
    severity: Literal["warning", "note"]
    method: str  # Or a runner, a mounted app's route, or "api_server".
    title: str
    evidence: str
    fix: str
    settings: dict[str, Any] = {}  # The fix by full key, where configuration can make it.


class Outcomes(Struct):
    """How the period's requests to one route ended, or those to a method behind the routes."""

    name: str  # The route, or else the method.
    method: str | None = None  # None for a mounted app.
    requests: int = 0
    failed: int = 0  # With 5xx.
    refused: int = 0  # With 429 or 503.
    invalid: int = 0  # With another 4xx.
    left: int = 0  # Their callers hung up.
    errors: list[ErrorCount] = []  # The commonest.
    last_failed_at: int | None = None  # Unix time.
    is_task_result: bool = False  # The route repeats how the method's tasks ended.


class RouteSecond(Struct):
    """One second's requests to all routes."""

    at: int  # The Unix time of its end.
    succeeded: int = 0
    failed: int = 0
    refused: int = 0
    invalid: int = 0
    left: int = 0


class WorkerStatus(Struct):
    """One worker. Only one that is ready can tell more than its state and its restarts."""

    runner: str
    index: int | None  # None for one on another host that did not answer.
    state: Literal["ready", "silent", "starting", "crash loop", "unreachable"]
    restarts: int | None = None  # None in a runner server, whose own status has them.
    restarted_at: float | None = None  # Unix time.
    host: str | None = None
    pid: int | None = None
    uptime_s: float | None = None
    cpu_cores: float | None = None  # In use, over the last few seconds.
    memory_bytes: int | None = None  # Resident.
    version: str | None = None  # corkserve's.
    models: list[str] = []  # Each as NAME:VERSION.
    rollout: int = 0  # The number of the rollout that started it, if one did.
    is_canary: bool = False
    start_failure: str | None = None  # If its last start failed, how: "raised KeyError".

    @property
    def cannot_start(self) -> bool:
        return self.start_failure is not None and self.state in ("starting", "crash loop")

    @property
    def name(self) -> str:
        name = self.runner if self.index is None else f"{self.runner}:{self.index}"
        return f"{name}@{self.rollout}" if self.rollout else name


class Snapshot(Struct):
    """The health of a service, and the status of all its methods."""

    service: str
    version: str
    methods: list[MethodStatus]
    findings: list[Finding] = []
    key_file_error: str | None = None  # Why the present `api_keys_file` is not in force.
    health: Health = "unknown"
    at: int = 0  # The Unix time at which the present second ends.
    period_s: int = 0  # Less than `PERIOD_S` on a server that is younger.
    outcomes: list[Outcomes] = []
    timeline: list[RouteSecond] = []
    workers: list[WorkerStatus] = []
    rollout: RolloutStatus | None = None  # The last one.
    # Of API servers and services' commands, by name: how many, and the Unix time of the last.
    other_restarts: dict[str, tuple[int, float | None]] = {}
