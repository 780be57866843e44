"""The keywords of `@api` and `@service`, with their types. Tests compare them with the settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

_Section = Mapping[str, Any] | None
_Count = int | str | None  # A string may be a size such as "2GiB", or ${VARIABLE}.
_Number = float | str | None


class ApiKeywords(TypedDict, total=False):
    """The keywords of `@api` and `@task`."""

    route: str | None
    name: str | None
    input_spec: type | None
    output_spec: type | None
    private: bool
    batchable: bool
    batch_dim: int | tuple[int, int]
    max_batch_size: int | None
    max_latency_ms: float | None
    max_concurrent_batches: int | Literal["auto"] | None
    max_sequences: int | None
    split_requests: bool | None
    isolate_failures: bool | None
    retry_on_crash: bool | None
    max_queue_size: int | None
    max_batch_cost: int | None
    buckets: Sequence[int] | Mapping[str, Any] | None
    strategy: str | type | None
    strategy_options: Mapping[str, Any] | None
    length: Callable[[Any], int] | None
    pad_value: float | None
    pad_dim: int | None
    trim_dim: int | Mapping[Any, int] | None
    warmup: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None


class ServiceKeywords(TypedDict, total=False):
    """The keys of a service's configuration, and what a build reads."""

    image: Any
    labels: Mapping[str, str] | None
    cmd: Sequence[str | PathLike[str]] | None
    endpoints: _Section

    batching: _Section
    min_workers: _Count
    max_workers: _Count
    workers_per_resource: _Number
    scale_down_delay_s: _Number
    batch_timeout_s: _Number
    heartbeat_timeout_s: _Number

    id: str | None
    http: _Section
    ssl: _Section
    grpc_port: _Count
    backlog: _Count
    auth_token: str | None
    admin_token: str | None
    api_keys: _Section
    api_keys_file: str | PathLike[str] | None
    max_request_size: _Count
    max_request_rows: _Count
    max_header_size: _Count
    max_json_nesting: _Count
    max_multipart_parts: _Count
    max_image_pixels: _Count
    max_queued_size: _Count
    max_connections: _Count
    response_cache_size: _Count
    timeout_receive: _Number
    timeout_send: _Number
    timeout_keep_alive: _Number
    timeout_graceful_shutdown: _Number
    shutdown_delay_s: _Number

    logging: _Section
    metrics: _Section
    monitoring: _Section
    tracing: _Section
    runner_probe: _Section
    tasks: _Section

    # BentoML's older spellings, and its keys that have no effect.
    host: str | None
    port: _Count
    cors: _Section
    timeout: _Number
    extra_ports: Sequence[int] | None
    grpc: _Section
    max_runner_connections: _Count
    replicate_process: bool
    runner_connection: _Section
