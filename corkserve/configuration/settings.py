"""Every setting, declared once, on the field that holds its effective value.

A field's `Key` says how the setting is written and checked. Its key is the path of the field, such
as `http.port`, unless a `Key` or a `Section` gives another name. A field that may be None accepts
null. To add a setting, add its field here, its default to `default_configuration.yaml`, which is
the only place that has defaults, and its row to the manual.

The settings are frozen values that are pickled to every process. Only `schema` evaluates the
annotations, so importing this module does not import pydantic or YAML.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

if TYPE_CHECKING:
    from corkserve.configuration import value_types as types

# The batching settings that also apply to a method that is not batchable.
QUEUE_SETTINGS = ("max_queue_size", "retry_on_crash")
SEQUENCE_SETTINGS = (*QUEUE_SETTINGS, "max_sequences", "max_latency_ms")  # And to a sequence.
# Those that have an effect on a sequence's steps.
STEP_SETTINGS = ("enabled", "max_batch_size", "max_batch_cost", "max_concurrent_batches", "buckets")

ApiKeys = dict[str, tuple[str, float]]  # By key: its name and its weight.


@dataclass(frozen=True)
class Key:
    """How a field is written. A field gets its first key's value, which `build` may compute."""

    value_type: types.ValueType
    name: str | None = None  # within the section; None: the field's name
    aliases: tuple[str, ...] = ()  # other full keys that are accepted silently
    formerly: str | None = None  # an older full key, which is accepted with a notice


@dataclass(frozen=True)
class Section:
    """Where the keys of a nested settings class are written, if not under its field's name."""

    name: str  # empty: beside the keys of the outer class
    formerly: str | None = None


@dataclass(frozen=True)
class BatchingSettings:
    """How one method's requests are batched. Each field but `enabled` is a keyword of `@api`."""

    enabled: Annotated[bool, Key(types.FLAG)]
    max_batch_size: Annotated[
        int, Key(types.COUNT, aliases=("batching.strategy_options.max_batch_size",))
    ]
    max_latency_ms: Annotated[
        float,
        Key(
            types.MILLISECONDS,
            aliases=(
                "batching.strategy_options.max_latency",
                "batching.strategy_options.max_latency_ms",
            ),
        ),
    ]
    max_concurrent_batches: Annotated[int | Literal["auto"], Key(types.COUNT_OR_AUTO)]
    max_sequences: Annotated[int | None, Key(types.COUNT)]
    split_requests: Annotated[bool, Key(types.FLAG)]
    max_queue_size: Annotated[int | None, Key(types.WHOLE)]
    max_batch_cost: Annotated[int | None, Key(types.COST)]
    buckets: Annotated[
        tuple[int, ...],  # ascending and ending in max_batch_size, or empty for no padding
        Key(types.COUNTS.or_null()),
        Key(types.BUCKET_STRATEGY, "buckets.strategy"),
        Key(types.COUNT, "buckets.limit"),
        Key(types.COUNT, "buckets.min"),
        Key(types.COUNT, "buckets.step"),
        Key(types.COUNTS, "buckets.manual_buckets"),
    ]
    isolate_failures: Annotated[bool, Key(types.FLAG)]
    retry_on_crash: Annotated[bool | None, Key(types.FLAG)]  # None: if it isolates failures
    strategy: Annotated[
        str | type,  # a built-in name, an import path, or a class given in code
        Key(types.STRATEGY),
        Key(types.MILLISECONDS_OR_ZERO, "target_latency_ms"),  # a strategy and its option at once
    ]
    strategy_options: Annotated[
        dict[str, Any],
        Key(types.ANYTHING, "strategy_options.*"),  # for a user's own strategy
        Key(types.MILLISECONDS_OR_ZERO.or_null(), "strategy_options.target_latency_ms"),
        Key(types.MILLISECONDS_OR_ZERO.or_null(), "strategy_options.max_wait_ms"),
        Key(types.COUNTS.or_null(), "strategy_options.preferred_batch_sizes"),
    ]


@dataclass(frozen=True)
class TrafficSettings:
    """How long a request may take, and how many may be in progress."""

    timeout_s: Annotated[float, Key(types.SECONDS, "timeout", formerly="timeout")]
    max_concurrency: Annotated[int | None, Key(types.COUNT)]
    concurrency: Annotated[int | None, Key(types.COUNT)]  # a hint for autoscalers, never enforced


@dataclass(frozen=True)
class ResourceSettings:
    """What all the workers of one runner need together."""

    cpu: Annotated[float | None, Key(types.CORES)]
    memory: Annotated[int | None, Key(types.MEMORY)]  # bytes
    gpu: Annotated[
        float | tuple[int, ...] | None,  # how many devices, or which
        Key(types.GPUS, aliases=("resources.nvidia.com/gpu",)),
    ]


@dataclass(frozen=True)
class RunnerMetricsSettings:
    """A runner's metrics."""

    enabled: Annotated[bool, Key(types.FLAG)]
    # None: bentoml_service for a service, bentoml_runner for a Runner
    namespace: Annotated[str | None, Key(types.NAMESPACE)]


@dataclass(frozen=True)
class CommandSettings:
    """Where a service's command listens, and the paths that say how it is."""

    port: Annotated[int, Key(types.PORT, "http.proxy_port")]  # 0: a free one for each worker
    livez: Annotated[str, Key(types.URL_PATH, "endpoints.livez")]
    readyz: Annotated[str | None, Key(types.URL_PATH, "endpoints.readyz")]  # None: `livez`


@dataclass(frozen=True)
class MonitoringSettings:
    """Where `monitor` puts its records."""

    enabled: Annotated[bool, Key(types.FLAG)]
    type: Annotated[str, Key(types.TEXT)]  # default, otlp, or a class's import path
    options: Annotated[
        dict[str, Any],
        Key(types.ANYTHING, "options.*"),
        Key(types.PATH, "options.log_path"),
        Key(types.PATH.or_null(), "options.log_config_file"),
    ] = field(repr=False)


@dataclass(frozen=True)
class RunnerSettings:
    """The worker processes of one service or legacy runner."""

    name: str
    workers: Annotated[int | Literal["cpu_count"] | None, Key(types.WORKERS)]
    min_workers: Annotated[int | None, Key(types.COUNT)]
    max_workers: Annotated[int | None, Key(types.COUNT)]
    scale_down_delay_s: Annotated[float, Key(types.SECONDS_OR_ZERO)]
    threads: Annotated[int | Literal["auto"], Key(types.COUNT_OR_AUTO)]
    workers_per_resource: Annotated[float, Key(types.POSITIVE)]
    batch_timeout_s: Annotated[float, Key(types.SECONDS)]
    heartbeat_timeout_s: Annotated[float, Key(types.SECONDS)]
    resources: ResourceSettings
    traffic: TrafficSettings
    metrics: RunnerMetricsSettings
    monitoring: MonitoringSettings
    command: Annotated[CommandSettings, Section("")]
    methods: dict[str, BatchingSettings]


@dataclass(frozen=True)
class CorsSettings:
    """Which web pages may send requests. None means that the API server's default applies."""

    enabled: Annotated[bool, Key(types.FLAG)]
    access_control_allow_origins: Annotated[
        tuple[str, ...] | None, Key(types.TEXTS, formerly="http.cors.access_control_allow_origin")
    ]
    access_control_allow_origin_regex: Annotated[str | None, Key(types.REGEX)]
    access_control_allow_credentials: Annotated[bool | None, Key(types.FLAG)]
    access_control_allow_methods: Annotated[tuple[str, ...] | None, Key(types.TEXTS)]
    access_control_allow_headers: Annotated[tuple[str, ...] | None, Key(types.TEXTS)]
    access_control_expose_headers: Annotated[tuple[str, ...] | None, Key(types.TEXTS)]
    access_control_max_age: Annotated[int | None, Key(types.WHOLE)]


@dataclass(frozen=True)
class HttpSettings:
    """Where the API server listens, and the headers that it adds to replies."""

    host: Annotated[str, Key(types.HOST, formerly="host")]
    port: Annotated[int, Key(types.PORT, formerly="port")]
    cors: Annotated[CorsSettings, Section("cors", formerly="cors")]
    sends_trace_id: Annotated[bool, Key(types.FLAG, "response.trace_id")]


@dataclass(frozen=True)
class SslSettings:
    """TLS, for the API server and for connections between hosts."""

    enabled: Annotated[bool, Key(types.FLAG.or_null())]
    certfile: Annotated[str | None, Key(types.PATH)]
    keyfile: Annotated[str | None, Key(types.PATH)]
    keyfile_password: Annotated[str | None, Key(types.SECRET)] = field(repr=False)
    ca_certs: Annotated[str | None, Key(types.PATH)]
    version: Annotated[int, Key(types.WHOLE)]
    cert_reqs: Annotated[int, Key(types.CERT_REQS)]
    ciphers: Annotated[str, Key(types.TEXT)]


@dataclass(frozen=True)
class ServerMetricsSettings:
    """The API server's metrics."""

    enabled: Annotated[bool, Key(types.FLAG)]
    port: Annotated[int | None, Key(types.PORT)]
    # None: bentoml_service, or bentoml_api_server for a legacy Service
    namespace: Annotated[str | None, Key(types.NAMESPACE)]
    duration_buckets_s: Annotated[
        tuple[float, ...] | None,  # ascending, without +Inf; None: the usual ones
        Key(types.BOUNDS, "duration.buckets"),
        Key(types.SECONDS, "duration.min"),
        Key(types.SECONDS, "duration.max"),
        Key(types.FACTOR, "duration.factor"),
    ]
    otlp: Annotated[bool | None, Key(types.FLAG)]  # None: as the OTEL_* variables say


@dataclass(frozen=True)
class TracingSettings:
    """How traces are exported. None leaves a choice to OpenTelemetry's variables and defaults."""

    exporter_type: Annotated[str | None, Key(types.EXPORTER, formerly="tracing.type")]
    sample_rate: Annotated[float | None, Key(types.SHARE)]
    excluded_urls: Annotated[tuple[str, ...], Key(types.REGEXES.or_null())]
    timeout_s: Annotated[float | None, Key(types.SECONDS, "timeout")]
    max_tag_value_length: Annotated[int | None, Key(types.COUNT)]
    protocol: Annotated[str | None, Key(types.OTLP_PROTOCOL, "otlp.protocol")]
    endpoint: Annotated[str | None, Key(types.TEXT, "otlp.endpoint", formerly="tracing.otlp.url")]
    compression: Annotated[str | None, Key(types.COMPRESSION, "otlp.compression")]
    certificate_file: Annotated[str | None, Key(types.PATH, "otlp.http.certificate_file")]
    insecure: Annotated[bool | None, Key(types.FLAG, "otlp.grpc.insecure")]
    http_headers: Annotated[dict[str, str] | None, Key(types.HEADERS, "otlp.http.headers")] = field(
        repr=False
    )
    grpc_headers: Annotated[dict[str, str] | None, Key(types.HEADERS, "otlp.grpc.headers")] = field(
        repr=False
    )


@dataclass(frozen=True)
class AccessLogSettings:
    """Which requests are logged, and what each line holds."""

    enabled: Annotated[bool, Key(types.FLAG)]
    request_content_length: Annotated[bool, Key(types.FLAG)]
    request_content_type: Annotated[bool, Key(types.FLAG)]
    response_content_length: Annotated[bool, Key(types.FLAG)]
    response_content_type: Annotated[bool, Key(types.FLAG)]
    skip_paths: Annotated[tuple[str, ...], Key(types.TEXTS)]


@dataclass(frozen=True)
class RunnerProbeSettings:
    """Whether `/readyz` asks the runners, and how long it waits for them."""

    enabled: Annotated[bool, Key(types.FLAG)]
    timeout_s: Annotated[float, Key(types.SECONDS, "timeout")]


@dataclass(frozen=True)
class LimitSettings:
    """The limits that protect an API server process from its clients."""

    request_rows: Annotated[int, Key(types.COUNT, "max_request_rows")]
    header_bytes: Annotated[int, Key(types.SIZE, "max_header_size")]
    json_nesting: Annotated[int, Key(types.COUNT, "max_json_nesting")]
    multipart_parts: Annotated[int, Key(types.COUNT, "max_multipart_parts")]
    image_pixels: Annotated[int, Key(types.COUNT, "max_image_pixels")]
    receive_s: Annotated[float, Key(types.SECONDS, "timeout_receive")]
    send_s: Annotated[float, Key(types.SECONDS, "timeout_send")]
    queued_bytes: Annotated[int, Key(types.SIZE, "max_queued_size")]
    # None: what the limit on open files allows
    connections: Annotated[int | None, Key(types.COUNT, "max_connections")]


@dataclass(frozen=True)
class TaskSettings:
    """Where tasks are kept, how many, and for how long."""

    # None: a file in the home folder
    url: Annotated[str | None, Key(types.SECRET)] = field(repr=False)
    max_pending: Annotated[int, Key(types.COUNT)]
    concurrency: Annotated[int | None, Key(types.COUNT)]
    keep_s: Annotated[float, Key(types.SECONDS)]
    lease_s: Annotated[float, Key(types.SECONDS)]


@dataclass(frozen=True)
class ServerSettings:
    """The API server's processes."""

    workers: Annotated[int, Key(types.COUNT)]
    id: Annotated[str, Key(types.TEXT)]
    backlog: Annotated[int, Key(types.COUNT)]
    http: HttpSettings
    grpc_port: Annotated[int | None, Key(types.PORT)]  # BentoML's `grpc.port` has no effect
    ssl: SslSettings
    traffic: TrafficSettings
    metrics: ServerMetricsSettings
    tracing: TracingSettings
    log_format: Annotated[str, Key(types.LOG_FORMAT, "logging.format")]
    access_log: Annotated[AccessLogSettings, Section("logging.access")]
    runner_probe: RunnerProbeSettings
    tasks: TaskSettings
    max_request_bytes: Annotated[int, Key(types.SIZE, "max_request_size")]
    limits: Annotated[LimitSettings, Section("")]
    response_cache_bytes: Annotated[int | None, Key(types.SIZE, "response_cache_size")]
    auth_token: Annotated[str | None, Key(types.TOKEN)] = field(repr=False)
    admin_token: Annotated[str | None, Key(types.TOKEN)] = field(repr=False)
    api_keys: Annotated[ApiKeys | None, Key(types.API_KEYS)] = field(repr=False)
    api_keys_file: Annotated[str | None, Key(types.PATH)]
    keep_alive_s: Annotated[float, Key(types.SECONDS, "timeout_keep_alive")]
    graceful_shutdown_s: Annotated[float, Key(types.SECONDS_OR_ZERO, "timeout_graceful_shutdown")]
    shutdown_delay_s: Annotated[float, Key(types.SECONDS_OR_ZERO)]

    @property
    def requires_token(self) -> bool:
        """An empty set of keys admits nobody."""
        return (self.auth_token, self.api_keys, self.api_keys_file) != (None, None, None)


@dataclass(frozen=True)
class TopLevel:
    """The keys that a file may hold outside its sections. They are checked, and not kept."""

    version: Annotated[int, Key(types.VERSION)]  # both versions are read alike


@dataclass(frozen=True)
class Settings:
    """The settings of a whole server."""

    server: ServerSettings
    runners: dict[str, RunnerSettings]  # by declared name
