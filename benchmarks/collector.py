"""Takes OTLP over HTTP and throws it away, as if the collector ran on another machine."""

import functools
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Collector(ThreadingHTTPServer):
    received_bytes = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/v1/traces"


class _Handler(BaseHTTPRequestHandler):
    server: Collector

    def do_POST(self) -> None:
        self.server.received_bytes += len(self.rfile.read(int(self.headers["content-length"])))
        self.send_response_only(200)
        self.send_header("content-length", "0")
        self.end_headers()


@functools.cache
def running() -> Collector:
    collector = Collector(("127.0.0.1", 0), _Handler)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    return collector
