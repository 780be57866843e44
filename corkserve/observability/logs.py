"""corkserve's own log, as text or as JSON. Users' loggers are left as they set them."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import sys
import time
from datetime import datetime, timezone
from typing import Any

log = logging.getLogger("corkserve")

TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"
# Tells a child process the format, since it may log before it has read any settings.
FORMAT_VARIABLE = "_CORKSERVE_LOG_FORMAT"
LONGEST_FIELD = 200  # In characters, of what a caller chose, such as a path or a header.

_LEVELS = {"corkserve": logging.INFO, "uvicorn": logging.WARNING, "asyncio": logging.WARNING}
# What could end a line, drive a terminal or reorder text. Tabs and "\n" are not among them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_descriptor: int | None = None  # Our own copy of stderr, which the user's code cannot close.
_is_json = False


def configure_logging(process_name: str) -> None:
    global _descriptor
    if _descriptor is None:
        _descriptor = os.dup(2)
    handler = _Handler()
    handler.setFormatter(_Formatter(process_name))
    for name, level in _LEVELS.items():
        logger = logging.getLogger(name)
        logger.handlers[:] = [handler]
        logger.setLevel(level)
        logger.propagate = False
    for name in (*_LEVELS, "uvicorn.error"):
        logging.getLogger(name).__class__ = _EnabledLogger
    set_log_format(os.environ.get(FORMAT_VARIABLE, "text"))


def set_log_format(name: str) -> None:
    global _is_json
    _is_json = name == "json"


def adopt_logger(name: str) -> None:
    """Write a library's warnings in our format."""
    logger = logging.getLogger(name)
    if not logger.hasHandlers():
        logger.handlers[:] = log.handlers


def log_unhandled_records() -> None:
    """Write what reaches no handler at any level, and not only from WARNING, as Python does.

    A handler on the root logger would do that too, but make the user's `basicConfig` do nothing.
    """
    if _descriptor is not None:  # Someone else's process keeps its own ways.
        logging.lastResort = log.handlers[0]


def write_lines(text: str) -> None:
    """Add whole lines to the log. It never raises, and `output.py` keeps it from blocking."""
    try:
        if _descriptor is None:  # An app that runs in someone else's process.
            sys.stderr.write(text)
            return
        data = text.encode(errors="backslashreplace")
        while data:
            data = data[os.write(_descriptor, data) :]
    except (OSError, ValueError, AttributeError):  # It is full, closed or None.
        pass


def flush_logs() -> None:
    """Call before `os._exit`. Our own lines are never held back, but the user's prints may be."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # The user's code may have closed or replaced it.
            stream.flush()


def line_prefix(process_name: str) -> str:
    """How an INFO line starts, for the access log, which is too busy to go through `logging`."""
    return f"{time.strftime(TIME_FORMAT)} [INFO] [{process_name}] "


def json_head(level: str, process_name: str) -> dict[str, Any]:
    """The fields that every JSON line starts with."""
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    return {"time": now, "level": level, "process": process_name}


def trace_fields(span: Any) -> dict[str, str]:
    context = span.get_span_context()
    if not context.is_valid:
        return {}
    return {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}


class _EnabledLogger(logging.Logger):
    """Stays on when `dictConfig` or `fileConfig` disables every logger that it does not name."""

    @property
    def disabled(self) -> bool:
        return False

    @disabled.setter
    def disabled(self, _value: bool) -> None:
        pass


class _Handler(logging.Handler):
    """Writes each record at once, and never raises into the code that logs."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception:  # An argument's `__str__` raised, or the arguments do not fit.
            notice = f"A message from {record.pathname}:{record.lineno} could not be formatted."
            text = self.format(logging.makeLogRecord({"msg": notice, "levelname": "ERROR"}))
        write_lines(f"{text}\n")


class _Formatter(logging.Formatter):
    """Also shows a record's `request_id`, `client_request_id` and `span`, if it has them."""

    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        fields = {"message": record.getMessage()}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        for name in ("request_id", "client_request_id"):
            if value := getattr(record, name, None):
                fields[name] = str(value)[:LONGEST_FIELD]
        return self._as_json(record, fields) if _is_json else self._as_text(record, fields)

    def _as_json(self, record: logging.LogRecord, fields: dict[str, str]) -> str:
        span = getattr(record, "span", None)
        if span is None and (trace := sys.modules.get("opentelemetry.trace")) is not None:
            span = trace.get_current_span()
        trace_ids = {} if span is None else trace_fields(span)
        return json.dumps(json_head(record.levelname, self._process_name) | fields | trace_ids)

    def _as_text(self, record: logging.LogRecord, fields: dict[str, str]) -> str:
        """Only a record's first line starts at the margin, so no text can pass for a record."""
        first, *more = fields["message"].split("\n")
        when = self.formatTime(record, TIME_FORMAT)
        first = f"{when} [{record.levelname}] [{self._process_name}] {first}"
        if "client_request_id" in fields:
            first += f" client_request_id={fields['client_request_id']!a}"
        if "request_id" in fields:
            first += f" id={fields['request_id']}"
        if "exception" in fields:
            more += fields["exception"].split("\n")
        return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], "\n  ".join([first, *more]))
