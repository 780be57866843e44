"""corkserve's own log, as text or as JSON. Users' loggers are left as they set them."""

from __future__ import annotations

import json
import logging
import os
import sys
import time
from datetime import datetime, timezone
from typing import Any

log = logging.getLogger("corkserve")

TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"
# Tells a child process the format, since it may log before it has read any settings.
FORMAT_VARIABLE = "_CORKSERVE_LOG_FORMAT"


def configure_logging(process_name: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process_name))
    for logger, level in ((log, logging.INFO), (logging.getLogger("uvicorn"), logging.WARNING)):
        logger.handlers[:] = [handler]
        logger.setLevel(level)
        logger.propagate = False
    set_log_format(os.environ.get(FORMAT_VARIABLE, "text"))


def set_log_format(name: str) -> None:
    for handler in log.handlers:
        if isinstance(handler.formatter, _Formatter):
            handler.formatter.is_json = name == "json"


def adopt_logger(name: str) -> None:
    """Write a library's warnings in our format."""
    logger = logging.getLogger(name)
    if not logger.hasHandlers():
        logger.handlers[:] = log.handlers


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


class _Formatter(logging.Formatter):
    """A record's `span` attribute, or else the current span, gives it its trace ids."""

    def __init__(self, process_name: str) -> None:
        name = process_name.replace("%", "%%")
        super().__init__(f"%(asctime)s [%(levelname)s] [{name}] %(message)s", TIME_FORMAT)
        self.is_json = False
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        if not self.is_json:
            return super().format(record)
        fields = json_head(record.levelname, self._process_name)
        fields["message"] = record.getMessage()
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        span = getattr(record, "span", None)
        if span is None and (trace := sys.modules.get("opentelemetry.trace")) is not None:
            span = trace.get_current_span()
        return json.dumps(fields if span is None else fields | trace_fields(span))
