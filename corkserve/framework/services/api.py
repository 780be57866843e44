"""`@api`: marks a method of a service as one that callers can reach."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from corkserve.configuration.settings import QUEUE_SETTINGS, SEQUENCE_SETTINGS, BatchingSettings
from corkserve.exceptions import ConfigurationError
from corkserve.framework.services.keywords import ApiKeywords
from corkserve.framework.services.method import ApiMethod
from corkserve.runners.description import Padding, RowLayout

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from corkserve.framework.services.static_types import Api, Decorator, TaskApi, TaskDecorator

P = ParamSpec("P")
R = TypeVar("R")

_NOT_METHODS = (staticmethod, classmethod)
_ROW_KEYS = ("length", "pad_value", "pad_dim", "trim_dim")
_BATCHING_KEYS = tuple(each.name for each in fields(BatchingSettings) if each.name != "enabled")


@overload
def api(function: Callable[Concatenate[Any, P], R], /) -> Api[P, R]: ...
@overload
def api(**options: Unpack[ApiKeywords]) -> Decorator: ...
def api(function: Any = None, /, **options: Any) -> Any:
    """Serve a method at `POST /<its name>`, or at `route`.

    With `batchable=True`, concurrent requests are merged along `batch_dim` of the first parameter,
    and of any marked `Batched`. The method returns one row for each row that it is given, and each
    caller gets its own. A setting that is left as None comes from the configuration, where
    `max_batch_size` is 100 rows and `max_latency_ms` is 60,000 by default. A worker runs one
    batch at a time, unless `max_concurrent_batches` says that the method is safe to overlap.

    On a generator, `max_sequences` bounds how many run at once in a worker, and their calls to the
    service's batchable methods share batches. A `private` method has no route.
    """
    if function is None:
        return functools.partial(api, **options)
    return _api_method(function, options, is_task=False)


@overload
def task(function: Callable[Concatenate[Any, P], R], /) -> TaskApi[P, R]: ...
@overload
def task(**options: Unpack[ApiKeywords]) -> TaskDecorator: ...
def task(function: Any = None, /, **options: Any) -> Any:
    """As `@api`, and a request can also be submitted: it is stored, and answered later.

    A task has no deadline, runs in the time that live requests leave, and survives a crash. It
    runs at least once.
    """
    if function is None:
        return functools.partial(task, **options)
    return _api_method(function, options, is_task=True)


def _api_method(function: Any, options: Mapping[str, Any], *, is_task: bool) -> ApiMethod:
    if not inspect.isfunction(inspect.unwrap(function)) or isinstance(function, _NOT_METHODS):
        raise ConfigurationError(
            f"@api goes on a method that takes `self`, and its options go by keyword: {function!r}."
        )
    label = function.__qualname__.rpartition("<locals>.")[2]
    if function.__name__.startswith("__"):
        raise ValueError(f"{label} cannot be an API: its name starts with two underscores.")
    first = next(iter(inspect.signature(function).parameters.values()), None)
    if first is None or (first.name != "self" and first.annotation is not first.empty):
        raise ConfigurationError(f"{label} has @api, so it needs `self` as its first parameter.")
    given = {key: value for key, value in options.items() if value is not None}
    _check(label, options, given)
    method = ApiMethod(
        function,
        label,
        route=given.get("route"),
        input_spec=given.get("input_spec"),
        output_spec=given.get("output_spec"),
        rows=_row_options(label, given) if given.get("batchable") else None,
        batching={key: given[key] for key in _BATCHING_KEYS if key in given},
        warmup=given.get("warmup"),
        ignored_arguments=_ignored_arguments(function.__name__, given),
        is_task=is_task,
        is_private=given.get("private", False),
    )
    if "max_sequences" in given and (method.batchable or not method.is_stream):
        raise ConfigurationError(
            f"@api on {label}: max_sequences is for a generator that serves one request, and so is "
            "not batchable. Put batchable=True on the method that it calls for each step."
        )
    return method


def _check(label: str, options: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Checks the arguments of `@api`. Batching settings are checked at start-up instead."""
    known = ApiKeywords.__annotations__
    for key in options.keys() - known:
        import difflib

        nearest = difflib.get_close_matches(key, known, 1, 0)[0]
        raise ConfigurationError(
            f"@api on {label} has no argument {key!r}. Did you mean {nearest}?"
        )
    problems = {
        "route must start with a slash": not str(given.get("route", "/")).startswith("/"),
        "batchable must be True or False": given.get("batchable", False) not in (True, False),
        "private must be True or False": given.get("private", False) not in (True, False),
        "a private method has no route": bool(given.get("private")) and "route" in given,
        "length must be a function of one row": not callable(given.get("length", len)),
        "pad_value must be a number": not isinstance(given.get("pad_value", 0), numbers.Real),
        "pad_dim and trim_dim need a pad_value": "pad_value" not in given
        and bool(given.keys() & {"pad_dim", "trim_dim"}),
        "buckets, length and pad_value need batchable=True": not given.get("batchable")
        and bool(given.keys() & {"buckets", *_ROW_KEYS}),
        "max_concurrent_batches needs batchable=True. To run several requests to a sync method at "
        "once, set `threads` on its service": not given.get("batchable")
        and given.get("max_concurrent_batches", 1) != 1,
        "input_spec must be a pydantic model": "input_spec" in given
        and not hasattr(given["input_spec"], "model_fields"),
        "warmup must be a dict of arguments, or a function that returns one": not (
            callable(warmup := given.get("warmup", {})) or isinstance(warmup, Mapping)
        ),
    }
    for problem, is_present in problems.items():
        if is_present:
            raise ConfigurationError(f"@api on {label}: {problem}.")


def _ignored_arguments(function_name: str, given: Mapping[str, Any]) -> dict[str, str]:
    """The given arguments that have no effect on this method, each with advice."""
    ignored = {}
    if given.get("name", function_name) != function_name:
        ignored["name"] = "A method goes by its function's name. Set route= to choose its path."
    if not given.get("batchable"):
        used = SEQUENCE_SETTINGS if "max_sequences" in given else QUEUE_SETTINGS
        keys = [key for key in _BATCHING_KEYS if key in given and key not in used]
        keys += ["batch_dim"] * (given.get("batch_dim", 0) not in (0, (0, 0)))
        ignored |= dict.fromkeys(keys[:1], "Add batchable=True.")
    return ignored


def _row_options(label: str, given: Mapping[str, Any]) -> RowLayout:
    input_dim, output_dim = batch_dims(label, given.get("batch_dim", 0))
    if given.get("pad_dim") == input_dim:
        raise ConfigurationError(f"@api on {label}: pad_dim and batch_dim must be different axes.")
    length, pad_value, pad_dim, trim_dim = map(given.get, _ROW_KEYS)
    if output_dim in (trim_dim.values() if isinstance(trim_dim, Mapping) else [trim_dim]):
        raise ConfigurationError(f"@api on {label}: trim_dim and batch_dim must be different axes.")
    pad_dim = int(input_dim == 0) if pad_dim is None else pad_dim
    padding = None if pad_value is None else Padding(pad_value, pad_dim, trim_dim)
    return RowLayout(None, input_dim, output_dim, length, padding)


def batch_dims(label: str, batch_dim: Any) -> tuple[int, int]:
    dims = tuple(batch_dim) if isinstance(batch_dim, (tuple, list)) else (batch_dim, batch_dim)
    if len(dims) != 2 or not all(type(dim) is int for dim in dims):
        raise ConfigurationError(
            f"batch_dim of {label} is {batch_dim!r}. Use an axis, or a pair (input, output)."
        )
    return dims
