"""Batch-size buckets: the only sizes that a model compiled for fixed shapes is ever given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from corkserve.exceptions import ConfigurationError

_KEYS = ("strategy", "limit", "min", "step", "manual_buckets")


def plan_buckets(
    spec: Sequence[int] | Mapping[str, Any] | None, max_batch_size: int
) -> tuple[int, ...]:
    """The rising bucket sizes that `spec` describes. The last is always `max_batch_size`.

    `spec` is a list of sizes in any order, or a mapping of `strategy` (exponential, linear or
    manual), `limit`, `min`, `step` and `manual_buckets`. None or an empty list means no buckets.
    """
    if isinstance(spec, Mapping):
        return _generated({k: v for k, v in spec.items() if v is not None}, max_batch_size)
    if spec is None:
        return ()
    sizes = batch_sizes("buckets", spec, max_batch_size)
    return tuple(sorted({*sizes, max_batch_size})) if sizes else ()


def whole_number(key: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigurationError(
            f"{key} is {value!r}. Set it to a whole number of at least {least}."
        )
    return value


def batch_sizes(key: str, listed: object, max_batch_size: int) -> list[int]:
    if not isinstance(listed, (list, tuple, range, set, frozenset)):
        raise ConfigurationError(f"{key} is {listed!r}. Give a list of sizes, such as [1, 4, 8].")
    sizes = [whole_number(f"A size in {key}", size) for size in listed]
    if sizes and max(sizes) > max_batch_size:
        raise ConfigurationError(
            f"{key} holds {max(sizes)}, above max_batch_size ({max_batch_size}). "
            "Remove that size or raise max_batch_size."
        )
    return sizes


def _generated(spec: Mapping[str, Any], max_batch_size: int) -> tuple[int, ...]:
    for key in spec:
        if key not in _KEYS:
            raise ConfigurationError(f"buckets.{key} is not a setting. Use {', '.join(_KEYS)}.")
    strategy = str(spec.get("strategy", "exponential")).lower()
    if strategy == "manual":
        return _manual(spec.get("manual_buckets", ()), max_batch_size)
    if strategy not in ("exponential", "exp", "linear"):
        raise ConfigurationError(
            f"buckets.strategy is {spec['strategy']!r}. Use exponential, linear or manual."
        )
    linear = strategy == "linear"
    limit = whole_number("buckets.limit", spec.get("limit", 1))
    least = whole_number("buckets.min", spec.get("min", 1))
    step = whole_number("buckets.step", spec.get("step", 2), least=1 if linear else 2)
    if least > max_batch_size:
        raise ConfigurationError(
            f"buckets.min ({least}) is above max_batch_size ({max_batch_size}). Lower it."
        )
    sizes = [max_batch_size]
    while len(sizes) < limit:
        smaller = sizes[-1] - step if linear else sizes[-1] // step
        if smaller < least:
            break
        sizes.append(smaller)
    return tuple(reversed(sizes))


def _manual(listed: object, max_batch_size: int) -> tuple[int, ...]:
    sizes = batch_sizes("buckets.manual_buckets", listed, max_batch_size)
    if len(set(sizes)) < len(sizes):
        raise ConfigurationError(f"buckets.manual_buckets repeats a size: {sizes}. List each once.")
    if max_batch_size not in sizes:
        raise ConfigurationError(
            f"buckets.manual_buckets is {sizes}, but its largest size must be max_batch_size. "
            f"Add {max_batch_size}."
        )
    return tuple(sorted(sizes))
