"""Turns the winning values into settings.

Most fields get their key's value as it is. This module has the exceptions: the values that are
computed from several keys, and the checks that need more than one.
"""

from __future__ import annotations

import math
import os
from typing import Any

from corkserve.configuration import schema
from corkserve.configuration.cors import check_cors
from corkserve.configuration.layers import Assignment, Layer
from corkserve.configuration.precedence import Winners
from corkserve.configuration.settings import BatchingSettings, RunnerSettings, ServerSettings
from corkserve.dispatcher import plan_buckets
from corkserve.exceptions import ConfigurationError

_MAX_DURATION_BUCKETS = 1000  # each is a series for every route and status


def server_settings(winners: Winners) -> ServerSettings:
    check_cors(winners)
    values = _values(winners) | _ssl(winners)
    values["metrics.duration.buckets"] = _duration_buckets_s(winners)
    values["tracing.excluded_urls"] = values["tracing.excluded_urls"] or ()
    if path := values["tracing.otlp.http.certificate_file"]:
        values["tracing.otlp.http.certificate_file"] = os.path.abspath(path)
    values["api_keys_file"] = _path(winners["api_keys_file"])
    return schema.SERVER.build(values)


def runner_settings(
    name: str, winners: Winners, methods: dict[str, BatchingSettings]
) -> RunnerSettings:
    fewest, most = winners["min_workers"], winners["max_workers"]
    if fewest.value and most.value and fewest.value > most.value:
        raise ConfigurationError(
            f"{fewest.source}: min_workers of {name} is {fewest.value}, but max_workers is "
            f"{most.value} ({most.source}). Lower the one or raise the other."
        )
    values = _values(winners)
    values["batch_timeout_s"] = _batch_timeout_s(winners)
    values[schema.MONITOR_OPTIONS] = _below(schema.MONITOR_OPTIONS, winners)
    return schema.RUNNER.build(values, name=name, methods=methods)


def batching_settings(label: str, winners: Winners) -> BatchingSettings:
    values = _values(winners)
    values[schema.BUCKETS] = _buckets(label, winners)
    options = _below(schema.STRATEGY_OPTIONS, winners).items()
    values[schema.STRATEGY_OPTIONS] = {name: value for name, value in options if value is not None}
    return schema.BATCHING.build(values)


def buckets_source(winners: Winners) -> str:
    written = (winner for key, winner in winners.items() if schema.is_under(key, schema.BUCKETS))
    return max(written, key=lambda winner: winner.rank).source


def _values(winners: Winners) -> dict[str, Any]:
    return {key: winner.value for key, winner in winners.items()}


def _below(parent: str, winners: Winners) -> dict[str, Any]:
    prefix = parent + "."
    return {
        key.removeprefix(prefix): winner.value
        for key, winner in winners.items()
        if key.startswith(prefix)
    }


def _path(winner: Assignment) -> str | None:
    """The server runs in the target's folder. Only a path in code was written with that in mind."""
    path: str | None = winner.value
    return os.path.abspath(path) if path and winner.layer is not Layer.CODE else path


def _batch_timeout_s(winners: Winners) -> float:
    limit = winners["batch_timeout_s"]
    # Whoever lets a request take an hour does not expect its worker to be killed sooner.
    allowed_s = winners["traffic.timeout"].value if limit.layer is Layer.DEFAULT else 0
    return float(max(limit.value, allowed_s))


def _ssl(winners: Winners) -> dict[str, Any]:
    """The effective value of each `ssl` key."""
    values = _below("ssl", winners)
    if values["enabled"] is not False and not values["certfile"]:
        # Whoever set one of these expects TLS, and must not get plain HTTP without a word.
        for key in ("enabled", "keyfile", "ca_certs"):
            if values[key]:
                raise ConfigurationError(
                    f"{winners[f'ssl.{key}'].source}: ssl.{key} is set, but ssl.certfile is not. "
                    "Name the certificate, or set ssl.enabled to false."
                )
    values |= {key: _path(winners[f"ssl.{key}"]) for key in ("certfile", "keyfile", "ca_certs")}
    values["enabled"] = values["enabled"] is not False and bool(values["certfile"])
    return {f"ssl.{key}": value for key, value in values.items()}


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
    rule = _below(schema.BUCKETS, winners)
    if "manual_buckets" in rule:
        rule.setdefault("strategy", "manual")
    size = winners["batching.max_batch_size"]
    try:
        return plan_buckets(rule or winners[schema.BUCKETS].value, size.value)
    except ConfigurationError as error:
        raise ConfigurationError(
            f"{buckets_source(winners)}: {label}: {error} "
            f"(The source of max_batch_size: {size.source}.)"
        ) from None
