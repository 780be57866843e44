"""Tasks on SQLite: under kills, how fast they are stored, and a backlog beside live requests."""

import contextlib
import http.client
import itertools
import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import peers
from benchmarks.servers import Server, Setup
from benchmarks.suites import accel
from benchmarks.tables import markdown, number
from corkserve.tuning import load

_KILLED_TASKS, _TASKS_PER_KILL = 1000, 80
_VICTIMS = ("every process", "worker", "API server")
_CALLERS, _BACKLOG = 16, 6000
_LIVE_SHARE, _LIVE_S = 0.5, 5
_ROUNDS = 3
_PATIENCE_S = 60


class _TaskSetup(Setup):
    """The harness's own interpreter and checkout."""

    python = Path(sys.executable)
    target = "tasks_app:Model"


@contextlib.contextmanager
def _serve(**tasks: Any) -> Iterator[Server]:
    # Beside the checkout, since the usual temporary folder may be in memory.
    (runs := peers.ROOT / "benchmarks" / ".runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=runs) as folder:
        tasks["url"] = f"sqlite:///{folder}/tasks.sqlite"
        settings = {"tasks": tasks, "target_ms": accel.TARGET_MS, "checkout": str(peers.ROOT)}
        server = Server(_TaskSetup("corkserve", "accel", settings))
        server.start()
        try:
            yield server
        finally:
            server.stop()


def _ask(server: Server, verb: str, path: str, body: Any = None) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 10)) as line:
        line.request(verb, path, body and json.dumps(body), {"content-type": "application/json"})
        reply = line.getresponse()
        return reply.status, reply.read()


def _submit(server: Server, text: str) -> str | None:
    """The task's id, if it was acknowledged."""
    with contextlib.suppress(OSError, http.client.HTTPException):
        status, body = _ask(server, "POST", "/predict/submit", {"rows": [text]})
        return json.loads(body)["task_id"] if status == 200 else None
    return None


def _kill(server: Server, victim: str) -> None:
    if victim == "every process":
        server.stop()
        return
    name = "Model:1" if victim == "worker" else "api:1"
    for process in server.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if name in process.cmdline():
                process.kill()
                return
    raise RuntimeError(f"There was no {victim} to kill.")


def _verdict(server: Server, task_id: str, text: str, until_s: float) -> str:
    while True:
        status, body = _ask(server, "GET", f"/predict/get?task_id={task_id}")
        if status == 200:
            return "right" if [a.split()[0] for a in json.loads(body)] == [text] else "wrong"
        if status != 400 or time.monotonic() > until_s:
            return "failed" if status == 500 else "lost"
        time.sleep(0.05)


def under_kills() -> dict[str, Any]:
    """Each kill comes at a random one of a round's submits, while the earlier ones run."""
    texts, acknowledged, kills = map(str, itertools.count()), {}, Counter[str]()
    draw, victims = random.Random(0), itertools.cycle(_VICTIMS)
    with _serve(lease_s=2) as server, ThreadPoolExecutor(8) as callers:
        while missing := _KILLED_TASKS - len(acknowledged):
            own = [next(texts) for _ in range(min(_TASKS_PER_KILL, missing))]
            victim, last, is_due = next(victims), draw.choice(own[-20:]), threading.Event()

            def submit(text: str, last: str = last, is_due: Any = is_due) -> str | None:
                task_id = _submit(server, text)
                if text == last:
                    is_due.set()
                return task_id

            ids = callers.map(submit, own)
            is_due.wait()
            _kill(server, victim)
            kills[victim] += 1
            acknowledged |= {each: text for each, text in zip(ids, own, strict=True) if each}
            server.start() if victim == "every process" else server.wait_for_answer(_PATIENCE_S)
        until_s = time.monotonic() + _PATIENCE_S
        verdicts = Counter(_verdict(server, *pair, until_s) for pair in acknowledged.items())
    return {"kills": dict(kills), "acknowledged": len(acknowledged), "verdicts": dict(verdicts)}


def _completed(server: Server) -> tuple[float, float]:
    """How many tasks have completed, and when that was read."""
    began_s, text = time.monotonic(), _ask(server, "GET", "/metrics")[1].decode()
    count = sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == "corkserve_tasks_ended_total" and sample.labels["status"] == "completed"
    )
    return count, began_s


def beside_live_requests(seed: int) -> dict[str, float]:
    """The tasks that are submitted first are the backlog for the live requests after them."""
    with _serve() as server:
        bodies = (json.dumps({"rows": [f"task{i}"]}).encode() for i in range(_BACKLOG))
        headers = {"content-type": "application/json"}
        submits = [load.Payload("/predict/submit", body, headers) for body in bodies]
        messages = [each.to_bytes(server.address) for each in submits]
        calls = load.closed_loop(server.address, messages, callers=_CALLERS)
        stored = sum(call.status == 200 for call in calls)

        times = load.poisson(_LIVE_SHARE * accel.CAPACITY, _LIVE_S, seed)
        texts = [str(i) for i in range(len(times))]
        before, began_s = _completed(server)
        answered = accel.answers(server, accel.offer(server, times, texts, patience_s=0.5))
        after, ended_s = _completed(server)
    if after + 100 > stored:
        raise RuntimeError("The backlog ran out, so the model's use means nothing.")
    live = accel.open_loop_figures(len(texts), answered, _LIVE_S)
    return {
        "submits_per_s": stored / max(call.done_s for call in calls),
        "submit_ms": statistics.median(call.latency_ms for call in calls),
        "good_percent": live["good_percent"],
        "median_ms": live["median_ms"],
        "use": (after - before + len(answered)) / (ended_s - began_s) / accel.CAPACITY,
    }


def run() -> dict[str, Any]:
    return {"kills": under_kills(), "rounds": [*map(beside_live_requests, range(_ROUNDS))]}


def table(stored: dict[str, Any]) -> str:
    def median(figure: str) -> float:
        return float(statistics.median(each[figure] for each in stored["rounds"]))

    killed = stored["kills"]
    verdicts = Counter(killed["verdicts"])
    kills = ", ".join(f"{victim} {count}" for victim, count in killed["kills"].items())
    lines = [
        [f"Tasks acknowledged under kills ({kills})", f"{killed['acknowledged']:,}"],
        ["Of those, completed with their own result", f"{verdicts['right']:,}"],
        [
            "Lost, failed, or given another's result",
            f"{verdicts['lost']}, {verdicts['failed']}, {verdicts['wrong']}",
        ],
        [f"Submits a second, from {_CALLERS} callers", number(median("submits_per_s"))],
        ["A submit, median ms", number(median("submit_ms"))],
        ["Live requests in time beside a backlog", f"{median('good_percent'):.1f}%"],
        ["Their median ms", number(median("median_ms"))],
        ["Rows served meanwhile, as a share of capacity", f"{100 * median('use'):.1f}%"],
    ]
    return (
        f"{markdown(['Figure', 'corkserve'], lines)}\n\nThe kills are one run, and the rest are "
        f"medians of {len(stored['rounds'])}, on {stored['machine']}."
    )
