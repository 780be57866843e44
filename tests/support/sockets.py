"""HTTP written by hand, for what no client library would send."""

import http.client
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

PATIENCE_S = 30  # Only a failing test waits this long.


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str


def head(path, length=None, *lines, method="POST"):
    own = [f"{method} {path} HTTP/1.1", "Host: test", "Content-Type: application/json"]
    own += [] if length is None else [f"Content-Length: {length}"]
    return "\r\n".join([*own, *lines, "", ""]).encode()


def request(path, body, *lines):
    return head(path, len(body), *lines) + body


class Line:
    """One connection to a `Server`."""

    def __init__(self, server, data=b"", receive_buffer_bytes=None):
        self.socket = socket.socket()
        self.socket.settimeout(PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_buffer_bytes:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
        self.socket.connect(("127.0.0.1", urlsplit(server.url).port))
        self.file = self.socket.makefile("rb")
        self.send(data)

    def send(self, data):
        self.socket.sendall(data)
        return self

    def answer(self):
        """The next response, which must have a length. None if the server has closed."""
        if not (status_line := self.file.readline()):
            return None
        headers = http.client.parse_headers(self.file)
        body = self.file.read(int(headers.get("content-length", 0)))
        return Answer(int(status_line.split()[1]), headers, body.decode(errors="replace"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()


def ask(server, data):
    with Line(server, data) as line:
        return line.answer()
