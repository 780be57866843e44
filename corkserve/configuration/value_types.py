"""The types of value that a setting can take, and how each is read from text."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter

from corkserve.configuration.api_keys import read_api_keys
from corkserve.configuration.parsing import Unquoted, guess_types, parse_value
from corkserve.exceptions import ConfigurationError

_TEXT_LIKE = (str, IPv4Address, IPv6Address)
_VARIABLE = re.compile(
    r"\$(?P<escaped>\$(?=\{))"
    r"|\$\{(?P<name>[A-Za-z_]\w*)(?::-(?P<fallback>(?:[^{}]|\{[^{}]*\})*))?\}"
)


@dataclass(frozen=True)
class ValueType:
    """What a setting accepts, and how a written value is converted to it."""

    expected: str  # completes "must be ..."
    annotation: Any
    nullable: bool = False  # null is a value, and can undo what a weaker layer set
    secret: bool = False

    def or_null(self) -> ValueType:
        return replace(self, nullable=True)

    def convert(self, value: Any) -> Any:
        """Raises ValueError if `value` is not of this type."""
        return self._adapter.validate_python(value)

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)


class _ApiKeysType(ValueType):
    """Keys can be wrong in many ways, so its errors say which."""

    def convert(self, value: Any) -> Any:
        return read_api_keys(value)


def expand_variables(value: Any, environ: Mapping[str, str], where: str) -> Any:
    """Fills in `${NAME}` and `${NAME:-fallback}`. `$${` is a literal `${`."""

    def substitute(match: re.Match[str]) -> str:
        if match["escaped"]:
            return "$"
        name, fallback = match["name"], match["fallback"]
        if fallback is not None:
            return environ.get(name) or _VARIABLE.sub(substitute, fallback)
        if name not in environ:
            raise ConfigurationError(
                f"{where} uses ${{{name}}}, which is not set. "
                f"Set it, or give a fallback: ${{{name}:-value}}."
            )
        return environ[name]

    if isinstance(value, str) and _VARIABLE.search(value):
        text = _VARIABLE.sub(substitute, value)
        return None if text in ("", "~", "null") else Unquoted(text)
    if type(value) in (list, tuple):
        return type(value)(expand_variables(item, environ, where) for item in value)
    if type(value) is dict:
        return {key: expand_variables(item, environ, where) for key, item in value.items()}
    return value


def _trimmed(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _as_number(value: Any) -> Any:
    if isinstance(value, bool):  # an int to Python, but `workers=True` is a mistake
        raise ValueError("not a number")
    if not isinstance(value, str):
        return value
    try:
        return int(value)
    except ValueError:
        return float(value)


def _as_text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if isinstance(value, _TEXT_LIKE) or type(value) is int else value


def _parsed(text: str) -> Any:
    try:
        return parse_value(text.strip(), "a value")
    except ConfigurationError as error:
        raise ValueError(error) from None


def _as_bracketed_list(value: Any) -> Any:
    return _parsed(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


def _as_list(value: Any) -> Any:
    """A variable cannot hold a YAML list, so `a, b` and `[a, b]` as text are lists too."""
    value = _as_bracketed_list(value)
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, (int, float)) else value


def _as_cores(value: Any) -> Any:
    if isinstance(value, str) and value.strip().endswith("m"):
        return float(value.strip()[:-1]) / 1000
    return value


def _as_size(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub(r"(?<=[KMGT]i)$", "B", value.strip())  # Kubernetes writes 256Mi
    return _as_number(value)


def _as_memory(value: Any) -> Any:
    """A bare number is GiB to BentoML and bytes to Kubernetes. No size could be meant as either."""
    try:
        number = _as_number(value)
    except ValueError:
        return _as_size(value)
    is_gib = isinstance(number, (int, float)) and number < 2**20
    return f"{number:f}GiB" if is_gib else number


def _as_headers(value: Any) -> Any:
    if isinstance(value, str):
        value = [item.strip().split("=", 1) for item in value.split(",")]
    try:
        return {str(name).lower(): text for name, text in dict(value).items()}
    except TypeError as error:
        raise ValueError(error) from None


def _whole_if_possible(value: float) -> float:
    return int(value) if value.is_integer() else value


def _as_whole_cost(bound: float) -> int:
    """A batch's cost is a whole number, so a bound of 100.5 allows the same batches as 100."""
    return max(1, int(bound))


def _check_gpus(value: float | tuple[int, ...]) -> float | tuple[int, ...]:
    if len(set(value)) < len(value) if isinstance(value, tuple) else value > 1 and value % 1:
        raise ValueError("not a set of devices")
    return value


def _check_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(error) from None
    return pattern


def _check_strategy(value: Any) -> str | type:
    if isinstance(value, type):
        return value
    if isinstance(value, str) and value.strip():
        return value.strip()
    raise ValueError("not a strategy")


def _integer(**bounds: Any) -> Any:
    return Annotated[int, Field(**bounds), BeforeValidator(_as_number)]


def _number(**bounds: Any) -> Any:
    return Annotated[
        float,
        Field(allow_inf_nan=False, **bounds),
        BeforeValidator(_as_number),
        AfterValidator(_whole_if_possible),
    ]


def _text(**constraints: Any) -> Any:
    return Annotated[str, Field(strict=True, **constraints), BeforeValidator(_as_text)]


def _before(annotation: Any, read: Callable[[Any], Any]) -> Any:
    return Annotated[annotation, BeforeValidator(read)]


def _after(annotation: Any, check: Callable[[Any], Any]) -> Any:
    return Annotated[annotation, AfterValidator(check)]


def _list_of(item: Any, read: Callable[[Any], Any] = _as_list) -> Any:
    return _before(tuple[item, ...], read)


def _dict_of(item: Any) -> Any:
    return dict[str, item]


def _count_or(word: Any) -> Any:
    return _integer(ge=1) | _before(word, _lowered)


def _choice(expected: str, words: Any) -> ValueType:
    return ValueType(expected, _before(words, _lowered))


FLAG = ValueType("true or false", _before(bool, _trimmed))
COUNT = ValueType("a whole number of at least 1", _integer(ge=1))
COUNTS = ValueType("a list of whole numbers of at least 1", _list_of(_integer(ge=1)))
WHOLE = ValueType("a whole number of at least 0", _integer(ge=0))
POSITIVE = ValueType("a number above 0", _number(gt=0))
COST = ValueType(POSITIVE.expected, _after(POSITIVE.annotation, _as_whole_cost))
FACTOR = ValueType("a number above 1", _number(gt=1))
SECONDS = ValueType("a number of seconds above 0", _number(gt=0))
SECONDS_OR_ZERO = ValueType("a number of seconds, 0 or more", _number(ge=0))
MILLISECONDS = ValueType("a number of milliseconds above 0", _number(gt=0))
MILLISECONDS_OR_ZERO = ValueType("a number of milliseconds, 0 or more", _number(ge=0))
BOUNDS = ValueType(
    "a list of seconds above 0",
    _list_of(Annotated[float, Field(gt=0), BeforeValidator(_as_number)]),
)
SIZE = ValueType(
    "a number of bytes or a size such as 64MiB",
    _after(_before(Annotated[ByteSize, Field(ge=1)], _as_size), int),
)
MEMORY = ValueType("a size such as 500Mi or 2Gi", _before(SIZE.annotation, _as_memory))
TEXT = ValueType("text", _text(min_length=1))
TEXTS = ValueType("a list of text", _list_of(_text(min_length=1)))
SECRET = ValueType("text", _text(), secret=True)
TOKEN = ValueType(
    "a token of visible ASCII characters with no spaces",
    _before(_text(pattern=r"^[!-~]+$"), _trimmed),
    secret=True,
)
API_KEYS = _ApiKeysType("names with their keys", Any, secret=True)
PATH = ValueType("a file's path", _after(_text(min_length=1), os.path.expanduser))
URL_PATH = ValueType("a path such as /health", _text(pattern=r"^/[!-~]*$"))
REGEX = ValueType("a regular expression", _after(_text(), _check_regex))
HOST = ValueType("an IP address or a host name", _before(_text(pattern=r"^[\w.:%-]+$"), _trimmed))
PORT = ValueType("a port from 0 to 65535", _integer(ge=0, le=65535))
CERT_REQS = ValueType("0, 1 or 2", _integer(ge=0, le=2))
NAMESPACE = ValueType(
    "a metric prefix of letters, digits and underscores",
    _before(_text(pattern=r"^[a-zA-Z_:][a-zA-Z0-9_:]*$"), _trimmed),
)
WORKERS = ValueType("a whole number of at least 1, or cpu_count", _count_or(Literal["cpu_count"]))
COUNT_OR_AUTO = ValueType("a whole number of at least 1, or auto", _count_or(Literal["auto"]))
CORES = ValueType("a number of cores above 0, such as 2 or 500m", _before(_number(gt=0), _as_cores))
GPUS = ValueType(
    "a whole number of GPUs, a fraction of one, or a list of different device numbers",
    _after(_number(ge=0) | _list_of(_integer(ge=0), _as_bracketed_list), _check_gpus),
)
STRATEGY = ValueType("a strategy's name, import path or class", _after(Any, _check_strategy))
BUCKET_STRATEGY = _choice(
    "exponential, linear or manual", Literal["exponential", "exp", "linear", "manual"]
)
SHARE = ValueType("a number from 0 to 1", _number(ge=0, le=1))
REGEXES = ValueType("a list of regular expressions", _list_of(REGEX.annotation))
LOG_FORMAT = _choice("text or json", Literal["text", "json"])
EXPORTER = _choice("otlp", Literal["otlp", "jaeger", "zipkin", "in_memory"])
OTLP_PROTOCOL = _choice("http or grpc", Literal["http", "http/protobuf", "grpc"])
COMPRESSION = _choice("gzip, deflate or none", Literal["gzip", "deflate", "none"])
HEADERS = ValueType(
    "header names with their values", _before(_dict_of(_text()), _as_headers), secret=True
)
VERSION = ValueType("1 or 2", _integer(ge=1, le=2))
ANYTHING = ValueType("anything", _after(Any, guess_types), nullable=True)
