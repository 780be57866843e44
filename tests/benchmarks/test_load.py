"""The load generators, against a small server whose behaviour is known."""

import contextlib
import itertools
import shutil
import statistics
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks import load, wrk
from benchmarks.wire import Request


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/hang":
            self.server.release.wait()
        if self.path in ("/drop", "/hang"):
            self.close_connection = True
            return
        self.send_response(503 if self.path == "/refuse" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def port():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.release = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_port
        server.release.set()
        server.shutdown()


def post(path, body=b"x"):
    return Request(path, body).to_bytes()


def test_poisson_arrivals_are_seeded_and_exponential():
    times = load.poisson(1000, 10, seed=1)
    gaps = [after - before for before, after in itertools.pairwise(times)]
    assert times == load.poisson(1000, 10, seed=1) != load.poisson(1000, 10, seed=2)
    assert statistics.fmean(gaps) == pytest.approx(0.001, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.001, rel=0.05)


def test_each_call_keeps_its_own_reply_whatever_its_size(port):
    bodies = [str(i).encode() * 10 ** (i % 7) for i in range(21)]
    calls = load.closed_loop(port, [post("/", body) for body in bodies], callers=4)
    assert [call.body for call in calls] == bodies


def test_refusals_and_dropped_connections_do_not_stop_a_caller(port):
    calls = load.closed_loop(port, map(post, ["/refuse", "/drop", "/"]), callers=1)
    assert [call.status for call in calls] == [503, 0, 200]


def test_open_loop_sends_on_while_earlier_calls_hang(port):
    schedule = [(0.0, post("/hang")), (0.01, post("/hang")), (0.02, post("/"))]
    calls = load.open_loop(port, schedule, connections=1, patience_s=1)
    assert [call.status for call in calls] == [0, 0, 200]
    assert all(call.sent_s >= call.due_s for call in calls)


def test_a_late_generator_counts_against_the_latency(port):
    (call,) = load.open_loop(port, [(-5.0, post("/"))], connections=1, patience_s=5)
    assert call.latency_ms > 5000


@pytest.mark.skipif(not shutil.which("wrk"), reason="needs wrk")
def test_wrk_counts_no_refusal_as_throughput(port):
    figures = wrk.run(port, Request("/refuse", b"x"), connections=1, seconds=1)
    assert figures["per_s"] == 0
    assert figures["errors"] > 0
