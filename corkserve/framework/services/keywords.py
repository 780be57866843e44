"""The further keywords of `@service`, for type checkers. A test compares them with the settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, TypedDict

_Section = Mapping[str, Any] | None
_Count = int | str | None  # A string may be a size such as "2GiB", or ${VARIABLE}.
_Number = float | str | None


class Keywords(TypedDict, total=False):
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
