"""The monitor of `monitoring.type: otlp`: each row is the body of an OpenTelemetry log record."""

from __future__ import annotations

import atexit
import dataclasses
import json
import random
import time
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.util.re import parse_env_headers

from corkserve.configuration.settings import TracingSettings
from corkserve.framework.context import server_context
from corkserve.framework.monitors.base import Columns
from corkserve.framework.monitors.rows import Row, RowMonitor, server_fields
from corkserve.observability.logs import adopt_logger
from corkserve.observability.otel.exporters import finish_briefly, make_exporter, make_resource


class OTLPMonitor(RowMonitor):
    """Sends rows in the background. The `OTEL_*` variables decide what its options do not."""

    PRESERVED_COLUMNS = (*RowMonitor.PRESERVED_COLUMNS, "bento_meta")

    def __init__(self, name: str, meta_sample_rate: float = 1.0, **options: Any) -> None:
        super().__init__(name)
        self._meta_sample_rate = float(meta_sample_rate)
        self._has_new_schema = False
        adopt_logger("opentelemetry")
        resource = make_resource(":".join(filter(None, (server_context.bento_name, name))))
        provider = LoggerProvider(resource=resource, shutdown_on_exit=False)
        exporter = make_exporter(_exporter_settings(options), "logs")
        provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
        atexit.register(finish_briefly, provider.shutdown)
        self._logger = provider.get_logger("bentoml_monitor_data")

    def export_schema(self, columns_schema: Columns) -> None:
        self._has_new_schema = True

    def _shared_fields(self) -> Row:
        fields: Row = {"timestamp": time.time()}
        if self._has_new_schema or random.random() < self._meta_sample_rate:
            self._has_new_schema = False
            about = {"monitor_name": self.name, "schema": self.columns_schema}
            fields["bento_meta"] = server_fields() | about
        return fields

    def _write(self, rows: list[Row]) -> None:
        # Half a surrogate pair in one caller's text would fail the export of all the rows.
        for row in json.loads(json.dumps(rows, ensure_ascii=False).encode(errors="replace")):
            self._logger.emit(body=row, context=Context())  # The current span may be a batch's.


def _exporter_settings(options: dict[str, Any]) -> TracingSettings:
    headers, timeout = options.get("headers"), options.get("timeout")
    headers = dict(parse_env_headers(headers)) if isinstance(headers, str) else headers
    fields: dict[str, Any] = {each.name: None for each in dataclasses.fields(TracingSettings)}
    fields |= {key: options.get(key) for key in ("endpoint", "protocol", "compression", "insecure")}
    fields |= {"http_headers": headers, "grpc_headers": headers}
    fields |= {"timeout_s": timeout and float(timeout)}
    fields["certificate_file"] = options.get("credentials")
    return TracingSettings(**fields)
