"""Every key: the kind of value that it takes, its other spellings, and those with no effect.

To add a setting, give it a kind here, a default in `default_configuration.yaml`, a field in
`settings.py`, a line in `build.py` and a row in `docs/configuration.md`. Tests compare them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches

from corkserve.configuration import kinds
from corkserve.configuration.kinds import Kind

STRATEGY = "batching.strategy"
STRATEGY_OPTIONS = "batching.strategy_options"
TARGET_LATENCY = "batching.target_latency_ms"
BUCKETS = "batching.buckets"
QUEUE_SIZE = "batching.max_queue_size"
RETRY_ON_CRASH = "batching.retry_on_crash"

_SHARED = {
    "traffic.timeout": kinds.SECONDS,
    "traffic.max_concurrency": kinds.COUNT.or_null(),
    "traffic.concurrency": kinds.COUNT.or_null(),
    "metrics.enabled": kinds.FLAG,
    "metrics.namespace": kinds.NAMESPACE.or_null(),
}

SERVER_KEYS = {
    "workers": kinds.COUNT,
    "backlog": kinds.COUNT,
    "max_request_size": kinds.SIZE,
    "max_request_rows": kinds.COUNT,
    "max_header_size": kinds.SIZE,
    "max_queued_size": kinds.SIZE,
    "max_json_nesting": kinds.COUNT,
    "max_multipart_parts": kinds.COUNT,
    "max_image_pixels": kinds.COUNT,
    "max_connections": kinds.COUNT.or_null(),
    "auth_token": kinds.TOKEN.or_null(),
    "admin_token": kinds.TOKEN.or_null(),
    "timeout_receive": kinds.SECONDS,
    "timeout_send": kinds.SECONDS,
    "timeout_keep_alive": kinds.SECONDS,
    "timeout_graceful_shutdown": kinds.SECONDS_OR_ZERO,
    "shutdown_delay_s": kinds.SECONDS_OR_ZERO,
    "http.host": kinds.HOST,
    "http.port": kinds.PORT,
    "http.response.trace_id": kinds.FLAG,
    "http.cors.enabled": kinds.FLAG,
    "http.cors.access_control_allow_origins": kinds.TEXTS.or_null(),
    "http.cors.access_control_allow_origin_regex": kinds.REGEX.or_null(),
    "http.cors.access_control_allow_credentials": kinds.FLAG.or_null(),
    "http.cors.access_control_allow_methods": kinds.TEXTS.or_null(),
    "http.cors.access_control_allow_headers": kinds.TEXTS.or_null(),
    "http.cors.access_control_expose_headers": kinds.TEXTS.or_null(),
    "http.cors.access_control_max_age": kinds.WHOLE.or_null(),
    "ssl.enabled": kinds.FLAG.or_null(),
    "ssl.certfile": kinds.PATH.or_null(),
    "ssl.keyfile": kinds.PATH.or_null(),
    "ssl.keyfile_password": kinds.SECRET.or_null(),
    "ssl.ca_certs": kinds.PATH.or_null(),
    "ssl.version": kinds.WHOLE,
    "ssl.cert_reqs": kinds.CERT_REQS,
    "ssl.ciphers": kinds.TEXT,
    **_SHARED,
    "metrics.duration.buckets": kinds.BOUNDS.or_null(),
    "metrics.duration.min": kinds.SECONDS.or_null(),
    "metrics.duration.max": kinds.SECONDS.or_null(),
    "metrics.duration.factor": kinds.FACTOR.or_null(),
    "metrics.otlp": kinds.FLAG.or_null(),
    "tracing.exporter_type": kinds.EXPORTER.or_null(),
    "tracing.sample_rate": kinds.SHARE.or_null(),
    "tracing.excluded_urls": kinds.REGEXES.or_null(),
    "tracing.timeout": kinds.SECONDS.or_null(),
    "tracing.max_tag_value_length": kinds.COUNT.or_null(),
    "tracing.otlp.protocol": kinds.OTLP_PROTOCOL.or_null(),
    "tracing.otlp.endpoint": kinds.TEXT.or_null(),
    "tracing.otlp.compression": kinds.COMPRESSION.or_null(),
    "tracing.otlp.http.certificate_file": kinds.PATH.or_null(),
    "tracing.otlp.http.headers": kinds.HEADERS.or_null(),
    "tracing.otlp.grpc.headers": kinds.HEADERS.or_null(),
    "tracing.otlp.grpc.insecure": kinds.FLAG.or_null(),
    "logging.format": kinds.LOG_FORMAT,
    "logging.access.enabled": kinds.FLAG,
    "logging.access.request_content_length": kinds.FLAG,
    "logging.access.request_content_type": kinds.FLAG,
    "logging.access.response_content_length": kinds.FLAG,
    "logging.access.response_content_type": kinds.FLAG,
    "logging.access.skip_paths": kinds.TEXTS,
    "runner_probe.enabled": kinds.FLAG,
    "runner_probe.timeout": kinds.SECONDS,
}

RUNNER_KEYS = {
    "workers": kinds.WORKERS.or_null(),
    "min_workers": kinds.COUNT.or_null(),
    "max_workers": kinds.COUNT.or_null(),
    "scale_down_delay_s": kinds.SECONDS_OR_ZERO,
    "threads": kinds.THREADS,
    "workers_per_resource": kinds.POSITIVE,
    "batch_timeout_s": kinds.SECONDS,
    "heartbeat_timeout_s": kinds.SECONDS,
    "resources.cpu": kinds.CORES.or_null(),
    "resources.memory": kinds.MEMORY.or_null(),
    "resources.gpu": kinds.GPUS.or_null(),
    **_SHARED,
}

BATCHING_KEYS = {
    "batching.enabled": kinds.FLAG,
    "batching.max_batch_size": kinds.COUNT,
    "batching.max_latency_ms": kinds.MILLISECONDS,
    "batching.split_requests": kinds.FLAG,
    QUEUE_SIZE: kinds.WHOLE.or_null(),
    "batching.max_batch_cost": kinds.POSITIVE.or_null(),
    "batching.isolate_failures": kinds.FLAG,
    RETRY_ON_CRASH: kinds.FLAG.or_null(),
    BUCKETS: kinds.COUNTS.or_null(),
    f"{BUCKETS}.strategy": kinds.BUCKET_STRATEGY,
    f"{BUCKETS}.limit": kinds.COUNT,
    f"{BUCKETS}.min": kinds.COUNT,
    f"{BUCKETS}.step": kinds.COUNT,
    f"{BUCKETS}.manual_buckets": kinds.COUNTS,
    STRATEGY: kinds.STRATEGY,
    TARGET_LATENCY: kinds.MILLISECONDS_OR_ZERO,
    # Any other option is passed on as it is written, for a user's own strategy.
    f"{STRATEGY_OPTIONS}.target_latency_ms": kinds.MILLISECONDS_OR_ZERO.or_null(),
    f"{STRATEGY_OPTIONS}.max_wait_ms": kinds.MILLISECONDS_OR_ZERO.or_null(),
    f"{STRATEGY_OPTIONS}.preferred_batch_sizes": kinds.COUNTS.or_null(),
}

# Both tables also rename whatever lies below a key.
_ALIASES = {
    "resources.nvidia.com/gpu": "resources.gpu",
    f"{STRATEGY_OPTIONS}.max_batch_size": "batching.max_batch_size",
    f"{STRATEGY_OPTIONS}.max_latency": "batching.max_latency_ms",
    f"{STRATEGY_OPTIONS}.max_latency_ms": "batching.max_latency_ms",
}
_OLD_SPELLINGS = {
    "host": "http.host",
    "port": "http.port",
    "cors": "http.cors",
    "timeout": "traffic.timeout",
    "tracing.type": "tracing.exporter_type",
    "tracing.otlp.url": "tracing.otlp.endpoint",
    "http.cors.access_control_allow_origin": "http.cors.access_control_allow_origins",
}

# BentoML's keys that mean nothing here, with whatever lies below them.
_INERT_EVERYWHERE = ("monitoring",)
_INERT_IN_SERVER = (
    *_INERT_EVERYWHERE,
    "endpoints",
    "extra_ports",
    "grpc",
    "http.proxy_port",
    "logging.access.format",
    "logging.formatting",
    "max_runner_connections",
    "replicate_process",
    "runner_connection",
    "runner_probe.period",
    "tracing.jaeger",
    "tracing.zipkin",
    "traffic.external_queue",
)
_INERT_IN_RUNNER = (
    *_INERT_EVERYWHERE,
    "resources.gpu_type",
    "resources.tpu_type",
    "traffic.external_queue",
)


def is_under(key: str, parent: str) -> bool:
    return key == parent or key.startswith(parent + ".")


def needs_batchable(key: str) -> bool:
    """A method that is not batchable still has a queue to bound, and calls to retry."""
    return is_under(key, "batching") and key not in (QUEUE_SIZE, RETRY_ON_CRASH)


def without_alias(key: str) -> str:
    return _renamed(key, _ALIASES)


def modern_spelling(key: str) -> str:
    return _renamed(key, _OLD_SPELLINGS)


def _renamed(key: str, names: Mapping[str, str]) -> str:
    for old, new in names.items():
        if is_under(key, old):
            key = new + key[len(old) :]
    return key


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lowered = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(word.lower(), by_lowered, n=1, cutoff=cutoff)
    return by_lowered[matches[0]] if matches else None


@dataclass(frozen=True)
class Schema:
    """The keys that one section may hold."""

    keys: Mapping[str, Kind]
    inert: tuple[str, ...] = ()

    def kind(self, key: str) -> Kind | None:
        if key.rpartition(".")[0] == STRATEGY_OPTIONS and STRATEGY in self.keys:
            return self.keys.get(key, kinds.ANYTHING)
        return self.keys.get(key)

    def inert_parent(self, key: str) -> str | None:
        return next((parent for parent in self.inert if is_under(key, parent)), None)

    def is_group(self, key: str) -> bool:
        return any(known.startswith(key + ".") for known in (*self.keys, *self.inert))

    def knows(self, key: str) -> bool:
        key = modern_spelling(without_alias(key))
        return bool(self.kind(key) or self.inert_parent(key) or self.is_group(key))


TOP_LEVEL = Schema({"version": kinds.VERSION}, _INERT_EVERYWHERE)
METHOD = Schema(BATCHING_KEYS)
SECTIONS = {
    "runners": Schema(RUNNER_KEYS | BATCHING_KEYS, (*_INERT_IN_RUNNER, "logging", "tracing")),
    "api_server": Schema(SERVER_KEYS, _INERT_IN_SERVER),
    "services": Schema(
        SERVER_KEYS | RUNNER_KEYS | BATCHING_KEYS, _INERT_IN_SERVER + _INERT_IN_RUNNER
    ),
}
