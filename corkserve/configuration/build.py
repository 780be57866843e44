"""Turns the winning values into settings, with the checks that need more than one key."""

from __future__ import annotations

import math
import os
from typing import Any

from corkserve.configuration import keys, settings
from corkserve.configuration.layers import Layer
from corkserve.configuration.precedence import Winners
from corkserve.dispatcher import plan_buckets
from corkserve.exceptions import ConfigurationError

_MAX_DURATION_BUCKETS = 1000  # each is a series for every route and status


def server_settings(winners: Winners) -> settings.ServerSettings:
    return settings.ServerSettings(
        workers=winners["workers"].value,
        backlog=winners["backlog"].value,
        http=settings.HttpSettings(
            host=winners["http.host"].value,
            port=winners["http.port"].value,
            cors=_cors(winners),
            sends_trace_id=winners["http.response.trace_id"].value,
        ),
        ssl=_ssl(winners),
        traffic=_traffic(winners),
        metrics=settings.ServerMetricsSettings(
            enabled=winners["metrics.enabled"].value,
            namespace=winners["metrics.namespace"].value,
            duration_buckets_s=_duration_buckets_s(winners),
            otlp=winners["metrics.otlp"].value,
        ),
        tracing=_tracing(winners),
        log_format=winners["logging.format"].value,
        access_log=settings.AccessLogSettings(**_below("logging.access", winners)),
        runner_probe=settings.RunnerProbeSettings(
            enabled=winners["runner_probe.enabled"].value,
            timeout_s=winners["runner_probe.timeout"].value,
        ),
        max_request_bytes=winners["max_request_size"].value,
        limits=settings.LimitSettings(
            request_rows=winners["max_request_rows"].value,
            header_bytes=winners["max_header_size"].value,
            json_nesting=winners["max_json_nesting"].value,
            multipart_parts=winners["max_multipart_parts"].value,
            image_pixels=winners["max_image_pixels"].value,
            receive_s=winners["timeout_receive"].value,
            send_s=winners["timeout_send"].value,
            queued_bytes=winners["max_queued_size"].value,
            connections=winners["max_connections"].value,
        ),
        auth_token=winners["auth_token"].value,
        admin_token=winners["admin_token"].value,
        keep_alive_s=winners["timeout_keep_alive"].value,
        graceful_shutdown_s=winners["timeout_graceful_shutdown"].value,
        shutdown_delay_s=winners["shutdown_delay_s"].value,
    )


def runner_settings(
    name: str, winners: Winners, methods: dict[str, settings.BatchingSettings]
) -> settings.RunnerSettings:
    fewest, most = winners["min_workers"], winners["max_workers"]
    if fewest.value and most.value and fewest.value > most.value:
        raise ConfigurationError(
            f"{fewest.source}: min_workers of {name} is {fewest.value}, but max_workers is "
            f"{most.value} ({most.source}). Lower the one or raise the other."
        )
    return settings.RunnerSettings(
        name=name,
        workers=winners["workers"].value,
        min_workers=fewest.value,
        max_workers=most.value,
        scale_down_delay_s=winners["scale_down_delay_s"].value,
        threads=winners["threads"].value,
        workers_per_resource=winners["workers_per_resource"].value,
        batch_timeout_s=_batch_timeout_s(winners),
        heartbeat_timeout_s=winners["heartbeat_timeout_s"].value,
        resources=settings.ResourceSettings(**_below("resources", winners)),
        traffic=_traffic(winners),
        metrics=settings.RunnerMetricsSettings(**_below("metrics", winners)),
        methods=methods,
    )


def batching_settings(label: str, winners: Winners) -> settings.BatchingSettings:
    options = _below(keys.STRATEGY_OPTIONS, winners)
    return settings.BatchingSettings(
        enabled=winners["batching.enabled"].value,
        max_batch_size=winners["batching.max_batch_size"].value,
        max_latency_ms=winners["batching.max_latency_ms"].value,
        split_requests=winners["batching.split_requests"].value,
        max_queue_size=winners[keys.QUEUE_SIZE].value,
        max_batch_cost=winners["batching.max_batch_cost"].value,
        buckets=_buckets(label, winners),
        isolate_failures=winners["batching.isolate_failures"].value,
        retry_on_crash=winners[keys.RETRY_ON_CRASH].value,
        strategy=winners[keys.STRATEGY].value,
        strategy_options={name: value for name, value in options.items() if value is not None},
    )


def buckets_source(winners: Winners) -> str:
    written = (winner for key, winner in winners.items() if keys.is_under(key, keys.BUCKETS))
    return max(written, key=lambda winner: winner.rank).source


def _below(parent: str, winners: Winners) -> dict[str, Any]:
    prefix = parent + "."
    return {
        key.removeprefix(prefix): winner.value
        for key, winner in winners.items()
        if key.startswith(prefix)
    }


def _traffic(winners: Winners) -> settings.TrafficSettings:
    values = _below("traffic", winners)
    return settings.TrafficSettings(timeout_s=values.pop("timeout"), **values)


def _tracing(winners: Winners) -> settings.TracingSettings:
    values = _below("tracing", winners)
    certificate_file = values["otlp.http.certificate_file"]
    return settings.TracingSettings(
        exporter_type=values["exporter_type"],
        sample_rate=values["sample_rate"],
        excluded_urls=values["excluded_urls"] or (),
        timeout_s=values["timeout"],
        max_tag_value_length=values["max_tag_value_length"],
        protocol=values["otlp.protocol"],
        endpoint=values["otlp.endpoint"],
        compression=values["otlp.compression"],
        certificate_file=certificate_file and os.path.abspath(certificate_file),
        insecure=values["otlp.grpc.insecure"],
        http_headers=values["otlp.http.headers"],
        grpc_headers=values["otlp.grpc.headers"],
    )


def _batch_timeout_s(winners: Winners) -> float:
    limit = winners["batch_timeout_s"]
    # Whoever lets a request take an hour does not expect its worker to be killed sooner.
    allowed_s = winners["traffic.timeout"].value if limit.layer is Layer.DEFAULT else 0
    return float(max(limit.value, allowed_s))


def _cors(winners: Winners) -> settings.CorsSettings:
    cors = settings.CorsSettings(**_below("http.cors", winners))
    if cors.enabled and not (
        cors.access_control_allow_origins or cors.access_control_allow_origin_regex
    ):
        raise ConfigurationError(
            f"{winners['http.cors.enabled'].source}: http.cors.enabled is true, but no origin is "
            'allowed. Set http.cors.access_control_allow_origins, to ["*"] for all.'
        )
    return cors


def _ssl(winners: Winners) -> settings.SslSettings:
    values = _below("ssl", winners)
    if values["enabled"] is not False and not values["certfile"]:
        # Whoever set one of these expects TLS, and must not get plain HTTP without a word.
        for key in ("enabled", "keyfile", "ca_certs"):
            if values[key]:
                raise ConfigurationError(
                    f"{winners[f'ssl.{key}'].source}: ssl.{key} is set, but ssl.certfile is not. "
                    "Name the certificate, or set ssl.enabled to false."
                )
    # The server runs in the target's folder. Only a path in code was written with that in mind.
    for key in ("certfile", "keyfile", "ca_certs"):
        if values[key] and winners[f"ssl.{key}"].layer is not Layer.CODE:
            values[key] = os.path.abspath(values[key])
    values["enabled"] = values["enabled"] is not False and bool(values["certfile"])
    return settings.SslSettings(**values)


def _duration_buckets_s(winners: Winners) -> tuple[float, ...] | None:
    values = _below("metrics.duration", winners)
    given = [key for key in ("min", "max", "factor") if values.get(key) is not None]
    if not given:
        return tuple(sorted(set(values["buckets"] or ()) - {math.inf})) or None

    where = f"{winners[f'metrics.duration.{given[0]}'].source}: metrics.duration"
    if len(given) < 3:
        raise ConfigurationError(f"{where} needs all of min, max and factor, or none of them.")
    bound_s, max_s = values["min"], values["max"]
    if bound_s >= max_s:
        raise ConfigurationError(f"{where}.min ({bound_s}) must be below max ({max_s}).")
    bounds_s: list[float] = []
    while (rounded_s := float(f"{bound_s:.12g}")) < max_s:  # 0.1 * 3 should be labelled 0.3
        if len(bounds_s) == _MAX_DURATION_BUCKETS:
            raise ConfigurationError(
                f"{where} gives more than {_MAX_DURATION_BUCKETS} buckets. Raise factor."
            )
        bounds_s.append(rounded_s)
        bound_s *= values["factor"]
    return (*bounds_s, float(max_s))


def _buckets(label: str, winners: Winners) -> tuple[int, ...]:
    rule = _below(keys.BUCKETS, winners)
    if "manual_buckets" in rule:
        rule.setdefault("strategy", "manual")
    size = winners["batching.max_batch_size"]
    try:
        return plan_buckets(rule or winners[keys.BUCKETS].value, size.value)
    except ConfigurationError as error:
        raise ConfigurationError(
            f"{buckets_source(winners)}: {label}: {error} "
            f"(The source of max_batch_size: {size.source}.)"
        ) from None
