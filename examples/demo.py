"""Serves the classifier, loads it for a few seconds, and shows what the dispatcher learned."""

import argparse
import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import httpx
import numpy as np
from classifier.waves import KINDS, random_waves
from prometheus_client.parser import text_string_to_metric_families
from rich.bar import Bar
from rich.console import Console
from rich.table import Table

FOLDER = Path(__file__).parent / "classifier"
CALLERS = (1, 4, 16, 64)
console = Console(highlight=False)


@contextlib.contextmanager
def classifier() -> Iterator[httpx.URL]:
    command = [sys.executable, "-m", "corkserve", "serve", "--development", "--port", "0"]
    env = {**os.environ, "CORKSERVE_CONFIG": "configuration.yaml"}
    with subprocess.Popen(
        command, cwd=FOLDER, env=env, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            with console.status("Training and serving examples/classifier"):
                url = wait_for_url(server.stderr)
            # A log that nobody reads would in the end block the server.
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield url
        finally:
            server.terminate()
            server.wait()


def wait_for_url(log: Iterator[str]) -> httpx.URL:
    lines = []
    for line in log:
        if found := re.search(r"Serving on (\S+)", line):
            return httpx.URL(found[1])
        lines.append(line)
    sys.exit("The server did not start.\n" + "".join(lines))


async def call_until(url: httpx.URL, signal: np.ndarray, ends_s: float, replies: list) -> None:
    """One caller, on a bare socket: an HTTP library would be slower than the server."""
    body = json.dumps({"signals": [signal.tolist()]})
    head = f"POST /classify HTTP/1.1\r\nHost: {url.host}\r\nContent-Type: application/json\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    reader, writer = await asyncio.open_connection(url.host, url.port)
    with contextlib.closing(writer):
        while (sent_s := time.perf_counter()) < ends_s:
            writer.write(request)
            reply = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", reply)[1]))
            replies.append((int(reply.split()[1]), time.perf_counter() - sent_s))


async def load(url: httpx.URL, callers: int, duration_s: float) -> tuple[list, float]:
    """Each reply's status and latency, and how long they all took."""
    replies, started_s = [], time.perf_counter()
    signals, _ = random_waves(callers, seed=1000)
    await asyncio.gather(*(call_until(url, s, started_s + duration_s, replies) for s in signals))
    return replies, time.perf_counter() - started_s


def scrape(http: httpx.Client) -> dict[str, Counter]:
    """Each metric's value, under its `le` label if it has one and otherwise under None."""
    metrics = defaultdict(Counter)
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for sample in family.samples:
            metrics[sample.name][sample.labels.get("le")] += sample.value
    return metrics


def batches_and_rows(http: httpx.Client) -> np.ndarray:
    metrics, name = scrape(http), "bentoml_service_adaptive_batch_size"
    return np.array([metrics[f"{name}_count"][None], metrics[f"{name}_sum"][None]])


def table(title: str, *columns: str) -> Table:
    console.print(f"\n[bold]{title}")
    result = Table(box=None, header_style="dim")
    for column in columns:
        result.add_column(column.lstrip(">"), justify="right" if ">" in column else "left")
    return result


def show_answers(http: httpx.Client) -> None:
    signals, kinds = random_waves(len(KINDS), seed=2000)
    verdicts = http.post("/classify", json={"signals": signals.tolist()}).raise_for_status().json()
    answers = table("Answers", "signal", "sent", "answer", ">confidence")
    for signal, kind, verdict in zip(signals, kinds, verdicts, strict=True):
        line = "".join("▁▂▃▄▅▆▇█"[int(v)] for v in np.clip((signal[:40] + 1) * 4, 0, 7))
        answer = f"[{'green' if verdict['kind'] == KINDS[kind] else 'red'}]{verdict['kind']}"
        answers.add_row(f"[cyan]{line}", KINDS[kind], answer, f"{verdict['confidence']:.0%}")
    console.print(answers)


def show_load(http: httpx.Client, duration_s: float) -> None:
    columns = ">callers", ">answers/s", ">median", ">mean batch", ">not 200"
    rounds = table("Under load, with one row in each request", *columns)
    for callers in CALLERS:
        before = batches_and_rows(http)
        with console.status(f"{callers} at once"):
            replies, elapsed_s = asyncio.run(load(http.base_url, callers, duration_s))
        batches, rows = batches_and_rows(http) - before
        good_s = [latency_s for status, latency_s in replies if status == 200]
        rounds.add_row(
            str(callers),
            f"[green]{len(good_s) / elapsed_s:,.0f}",
            f"{np.median(good_s) * 1000:.1f} ms",
            f"{rows / batches:.1f}",
            str(len(replies) - len(good_s)),
        )
    console.print(rounds)


def show_histogram(metrics: dict[str, Counter]) -> None:
    totals = metrics["bentoml_service_adaptive_batch_size_bucket"]
    bounds = [int(float(bound)) for bound in totals if bound != "+Inf"]
    counts = np.diff(list(totals.values())[:-1], prepend=0)
    histogram = table("Batch sizes (bentoml_service_adaptive_batch_size)", ">rows", "", ">batches")
    for below, bound, count in zip([0, *bounds], bounds, counts, strict=False):
        label = str(bound) if bound == below + 1 else f"{below + 1}-{bound}"
        histogram.add_row(
            label, Bar(max(counts), 0, count, width=40, color="cyan"), f"{count:,.0f}"
        )
    console.print(histogram)


def show_cost(metrics: dict[str, Counter]) -> None:
    fixed_ms = metrics["corkserve_cost_fixed_seconds"][None] * 1000
    per_row_ms = metrics["corkserve_cost_per_row_seconds"][None] * 1000
    title = f"Fitted cost: a batch takes {fixed_ms:.3f} ms + {per_row_ms:.3f} ms x rows"
    line = table(title, ">rows", "", ">batch", ">each row")
    for rows in (1, 16, 32, 48, 64):
        cost_ms = fixed_ms + rows * per_row_ms
        bar = Bar(fixed_ms + 64 * per_row_ms, 0, cost_ms, width=40, color="magenta")
        line.add_row(str(rows), bar, f"{cost_ms:.2f} ms", f"{cost_ms / rows:.3f} ms")
    console.print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="how long to send load")
    duration_s = parser.parse_args().seconds
    if not duration_s >= 0.1:
        parser.error("--seconds must be at least 0.1")
    with classifier() as url, httpx.Client(base_url=url, trust_env=False) as http:
        console.print(f"Serving examples/classifier on {url}")
        show_answers(http)
        show_load(http, duration_s / len(CALLERS))
        metrics = scrape(http)
    show_histogram(metrics)
    show_cost(metrics)


if __name__ == "__main__":
    main()
