"""Scheduling, on a simulated accelerator: a batch sleeps 20 ms, and 1 ms more for each row."""

import functools
import itertools
import random
import statistics
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.rows import Extra, Figures, Row, Trial, WrongAnswer
from benchmarks.servers import Server, Settings
from corkserve.tuning import load

TARGET_MS = 150
CAPACITY = 32 / (0.020 + 32 * 0.001)
LOADS = (0.5, 0.9, 1.5, 3)
CALLERS = (1, 8, 24)

_CORKSERVE = {"max_latency_ms": TARGET_MS}
_WARM_UP_S = 0.5
# Load goes on past the measured window, or its last requests would find an emptying server.
_COOL_DOWN_S = TARGET_MS / 1000


@dataclass(frozen=True)
class Answer:
    latency_ms: float
    batch_rows: int
    model_ms: float


def answers(server: Server, calls: Sequence[tuple[str, load.SentRequest]]) -> list[Answer]:
    """The calls that were answered, once each is seen to hold its own text."""
    found = []
    for text, call in calls:
        if (answer := server.answer(call)) is not None:
            echoed, rows, model_ms = answer.split()
            if echoed != text:
                raise WrongAnswer(f"{server.setup} answered {text!r} with {answer!r}")
            found.append(Answer(call.latency_ms, int(rows), float(model_ms)))
    return found


def open_loop_figures(offered: int, answered: Sequence[Answer], seconds: float) -> Figures:
    good = sum(answer.latency_ms <= TARGET_MS for answer in answered)
    figures = {
        "offered_per_s": offered / seconds,
        "goodput": good / seconds,
        "good_percent": 100 * good / offered,
        "answered_percent": 100 * len(answered) / offered,
    }
    if answered:
        figures["late_percent"] = 100 - 100 * good / len(answered)
        figures["median_ms"] = statistics.median(answer.latency_ms for answer in answered)
        figures["batch_rows"] = statistics.fmean(answer.batch_rows for answer in answered)
    return figures


def with_callers(trial: Trial, *, callers: int) -> Figures:
    seconds = 0.8 if trial.brief else 2
    with trial.fleet.awake(trial.setup) as server:
        requests = (server.request(str(i)) for i in itertools.count())
        calls = load.closed_loop(server.address, requests, callers=callers, seconds=0.3 + seconds)
    measured = [(str(i), call) for i, call in enumerate(calls) if call.due_s >= 0.3]
    answered = answers(server, measured)
    # Little's law. Counting answers in a window this short would be out by up to a batch.
    busy_s = sum(call.latency_ms for _, call in measured) / 1000
    return {
        "per_s": len(answered) * callers / busy_s,
        "median_ms": statistics.median(answer.latency_ms for answer in answered),
        "over_model_ms": statistics.median(a.latency_ms - a.model_ms for a in answered),
        "model_ms": statistics.median(answer.model_ms for answer in answered),
        "errors": len(measured) - len(answered),
    }


def offer(
    server: Server, times: list[float], texts: list[str], patience_s: float
) -> list[tuple[str, load.SentRequest]]:
    schedule = zip(times, map(server.request, texts), strict=True)
    # Enough for every request to take the whole target; more are opened if need be.
    connections = 32 + int(len(times) / times[-1] * TARGET_MS / 1000)
    calls = load.open_loop(server.address, schedule, connections=connections, patience_s=patience_s)
    return list(zip(texts, calls, strict=True))


def capacity(settings: Settings) -> float:
    """Rows a second in full batches, of all workers together. It is arithmetic, not measured."""
    return CAPACITY * sum(1 / slowness for slowness in settings.get("slowness", [1]))


def under_poisson(
    trial: Trial, *, share: float, bad_share: float = 0, seconds: float = 3
) -> Figures:
    seconds = 1.2 if trial.brief else seconds
    per_s = share * capacity(trial.setup.settings)
    times = load.poisson(per_s, _WARM_UP_S + seconds + _COOL_DOWN_S, trial.seed)
    texts = [str(i) for i in range(len(times))]
    for i in random.Random(trial.seed).sample(range(len(texts)), round(bad_share * len(texts))):
        texts[i] = "bad"
    with trial.fleet.awake(trial.setup) as server:
        began_cpu_s = server.front_cpu_s()
        # With bad inputs the question is whether an answer comes at all, however late.
        calls = offer(server, times, texts, patience_s=30 if bad_share else 0.5)
        front_cpu_s = server.front_cpu_s() - began_cpu_s
    measured = [
        (text, call)
        for text, call in calls
        if text != "bad" and _WARM_UP_S <= call.due_s < _WARM_UP_S + seconds
    ]
    lags = sorted((call.sent_s - call.due_s) * 1000 for _, call in calls if call.status)
    return open_loop_figures(len(measured), answers(server, measured), seconds) | {
        "front_cpu_us": 1e6 * front_cpu_s / len(calls),
        "lag_median_ms": lags[len(lags) // 2],
        "lag_p99_ms": lags[len(lags) * 99 // 100],
    }


def _cost_curve(trial: Trial) -> Figures:
    """Raise the load so that batches of all sizes run, then read the line that was learned."""
    shares = (0.05, 0.3, 0.6, 0.85, 1.05)
    times = [
        second + due_s
        for second, share in enumerate(shares)
        for due_s in load.poisson(share * CAPACITY, 1, trial.seed + second)
    ]
    with trial.fleet.awake(trial.setup) as server:
        calls = offer(server, times, [str(i) for i in range(len(times))], patience_s=0.5)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{server.port}/metrics") as reply:
            metrics = reply.read().decode().splitlines()

    def gauge_ms(name: str) -> float:
        (line,) = (line for line in metrics if line.startswith(name + "{"))
        return float(line.rpartition(" ")[2]) * 1000

    batches = sorted({(answer.batch_rows, answer.model_ms) for answer in answers(server, calls)})
    return {
        "fixed_ms": gauge_ms("corkserve_cost_fixed_seconds"),
        "per_row_ms": gauge_ms("corkserve_cost_per_row_seconds"),
        "batch_rows": [rows for rows, _ in batches],
        "batch_ms": [model_ms for _, model_ms in batches],
    }


def _for_callers(callers: int) -> dict[str, list[Settings]]:
    """A batch limit equal to the number of callers lets a fixed window close early."""
    exact = {"max_batch_size": callers}
    if callers == 1:
        return {
            "bentoml": [exact],
            "mosec": [exact],
            "triton": [exact],
            "litserve": [exact, exact | {"fast_queue": True}],
        }
    return {
        "bentoml": [{}, exact],
        "mosec": [{"wait_ms": 1}, {"wait_ms": 3}, exact | {"wait_ms": 10}],
        "triton": [{"wait_ms": 1}, {"wait_ms": 3}, exact | {"wait_ms": 10}],
        "litserve": [exact | {"wait_ms": wait, "fast_queue": True} for wait in (10, 40)],
    }


_BENTOML_BOUNDS: list[Settings] = [
    *({"max_concurrency": bound} for bound in (24, 32, 48)),
    {"max_concurrency": 40, "max_latency_ms": TARGET_MS},
]
_BELOW_CAPACITY: dict[str, list[Settings]] = {
    "bentoml": [{}, *_BENTOML_BOUNDS],
    "mosec": [{"wait_ms": wait} for wait in (0, 1, 3)],
    "triton": [{"wait_ms": wait} for wait in (0, 1, 3)],
    "litserve": [{"fast_queue": True}, {"fast_queue": True, "timeout_ms": 60}],
}
_OVERLOADED: dict[str, list[Settings]] = {
    "bentoml": _BENTOML_BOUNDS,
    "mosec": [{"wait_ms": 1, "queue": bound} for bound in (24, 32, 40, 48)],
    "triton": [{"queue": 32}, *({"timeout_ms": timeout} for timeout in (40, 60, 80))],
    "litserve": [{"fast_queue": True, "timeout_ms": timeout} for timeout in (30, 60)],
}
_UNTUNED = [
    Extra(f"{peer} untuned", peer, {key: TARGET_MS}, once=True)
    for peer, key in [
        ("bentoml", "max_latency_ms"),
        ("mosec", "timeout_ms"),
        ("triton", "timeout_ms"),
        ("litserve", "timeout_ms"),
    ]
]


def _on_time_then_quick(figures: Figures) -> float:
    """Among settings that keep 99% of requests good, the lowest median wins."""
    if figures["good_percent"] < 99:
        return float(figures["good_percent"] / 100)
    return float(TARGET_MS / figures["median_ms"])


_row = functools.partial(Row, model="accel", repeats=3, contenders_only=True)

ROWS = [
    *(
        _row(
            f"callers_{callers}",
            measure=functools.partial(with_callers, callers=callers),
            score=lambda figures: figures["per_s"],
            candidates=_for_callers(callers),
            corkserve=_CORKSERVE,
            extras=[Extra("corkserve unbatched", "corkserve", {"batching": False})]
            * (callers == 8),
        )
        for callers in CALLERS
    ),
    *(
        _row(
            f"load_{share}",
            measure=functools.partial(under_poisson, share=share),
            score=_on_time_then_quick if share < 1 else lambda figures: figures["goodput"],
            candidates=_BELOW_CAPACITY if share < 1 else _OVERLOADED,
            corkserve=_CORKSERVE,
            extras=_UNTUNED,
        )
        for share in LOADS
    ),
    _row(
        "bad_inputs",
        measure=functools.partial(under_poisson, share=0.3, bad_share=0.01),
        score=lambda figures: figures["answered_percent"],
        candidates={peer: options[:1] for peer, options in _BELOW_CAPACITY.items()},
    ),
    _row(
        "cost_curve", measure=_cost_curve, score=len, candidates={}, corkserve=_CORKSERVE, repeats=1
    ),
]
