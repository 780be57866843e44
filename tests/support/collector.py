"""An OTLP receiver on loopback, over HTTP and gRPC, which decodes with the official classes."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as traces_grpc

_KINDS = {
    "/v1/logs": logs.ExportLogsServiceRequest,
    "/v1/traces": traces.ExportTraceServiceRequest,
    "/v1/metrics": metrics.ExportMetricsServiceRequest,
}


def attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


class Collector:
    def __init__(self):
        self.spans = []
        self.services = {}  # By span id.
        self.metrics = []
        self.logs = []
        self.headers = {}
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.headers["content-encoding"] == "gzip":
                    body = gzip.decompress(body)
                collector.take(_KINDS[self.path].FromString(body), self.headers.items())
                self.send_response_only(200)
                self.send_header("content-length", "0")
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self._grpc = None

    def listen_for_grpc(self):
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        traces_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        metrics_grpc.add_MetricsServiceServicer_to_server(self, self._grpc)
        port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        return f"http://127.0.0.1:{port}"

    def Export(self, request, context):
        self.take(request, context.invocation_metadata())
        if isinstance(request, traces.ExportTraceServiceRequest):
            return traces.ExportTraceServiceResponse()
        return metrics.ExportMetricsServiceResponse()

    def take(self, request, headers):
        self.headers |= {name.lower(): value for name, value in headers}
        for each in getattr(request, "resource_spans", ()):
            for span in (span for scope in each.scope_spans for span in scope.spans):
                self.services[span.span_id] = attributes(each.resource)["service.name"]
                self.spans.append(span)
        for each in getattr(request, "resource_metrics", ()):
            self.metrics += [metric for scope in each.scope_metrics for metric in scope.metrics]
        for each in getattr(request, "resource_logs", ()):
            self.logs += [record for scope in each.scope_logs for record in scope.log_records]

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace_id.hex() == trace_id]

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        if self._grpc is not None:
            self._grpc.stop(0)
