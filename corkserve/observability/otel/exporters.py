"""The official OTLP exporters. They read the `OTEL_*` variables for whatever is not set."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from corkserve._version import __version__
from corkserve.configuration.settings import TracingSettings
from corkserve.observability.otel import config, variables

_CLASSES = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
    "logs": ("_log_exporter", "OTLPLogExporter"),
}
_COMPRESSIONS = {"gzip": "Gzip", "deflate": "Deflate", "none": "NoCompression"}
_LAST_EXPORT_S = 2.0


@variables.only_valid()
def make_exporter(settings: TracingSettings, signal: str) -> Any:
    protocol = config.protocol(settings, signal)
    package = f"opentelemetry.exporter.otlp.proto.{protocol}"
    options: dict[str, Any] = {"endpoint": settings.endpoint, "timeout": settings.timeout_s}
    if protocol == "grpc":
        options |= {"headers": settings.grpc_headers, "insecure": settings.insecure}
    else:
        options |= {"headers": settings.http_headers, "certificate_file": settings.certificate_file}
        options["endpoint"] = settings.endpoint and _http_url(settings.endpoint, signal)
    # Of the variables' values, the gRPC exporter would itself accept only gzip.
    if compression := config.compression(settings, signal):
        kinds = importlib.import_module("grpc" if protocol == "grpc" else package).Compression
        options["compression"] = getattr(kinds, _COMPRESSIONS[compression])
    module, name = _CLASSES[signal]
    return getattr(importlib.import_module(f"{package}.{module}"), name)(**options)


@variables.only_valid()
def make_resource(service_name: str) -> Resource:
    own = {"service.name": service_name, "corkserve.version": __version__}
    found = Resource.create({**own, "process.pid": os.getpid()}).merge(
        OTELResourceDetector().detect()
    )
    return _OneResource(found.attributes, found.schema_url)


class _OneResource(Resource):
    """The exporter hashes each span's resource, which the SDK does by writing it out as JSON."""

    def __hash__(self) -> int:
        return 0


def finish_briefly(last_export: Callable[[], object]) -> None:
    """An exporter retries for a long time, and a dead collector must not hold up an exit."""
    thread = threading.Thread(target=last_export, daemon=True)
    thread.start()
    thread.join(_LAST_EXPORT_S)


def _http_url(endpoint: str, signal: str) -> str:
    endpoint = endpoint.rstrip("/") if "://" in endpoint else f"http://{endpoint}"
    if signal != "metrics" and urlsplit(endpoint).path:
        return endpoint
    return f"{endpoint.removesuffix('/v1/traces')}/v1/{signal}"
