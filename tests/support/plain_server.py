"""A small HTTP server whose behaviour is known, for testing load generators."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from corkserve.tuning.load import Address


class _Handler(BaseHTTPRequestHandler):
    """Echoes the body, unless the path asks for some misbehaviour."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/hang":
            self.server.release.wait()
        if self.path == "/garble":
            self.wfile.write(b"this is not HTTP\r\n\r\n")
        if self.path in ("/drop", "/hang", "/garble"):
            self.close_connection = True
            return
        is_stranger = self.path == "/private" and self.headers["Authorization"] != "Bearer sesame"
        self.send_response(401 if is_stranger else 503 if self.path == "/refuse" else 200)
        if self.path == "/close":
            self.send_header("Connection", "close")
        if self.path == "/chunks":
            self.send_header("Transfer-Encoding", "chunked")
            body = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
        else:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def plain_server(tls=None):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.release = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Address("127.0.0.1", server.server_port)
        finally:
            server.release.set()
            server.shutdown()
