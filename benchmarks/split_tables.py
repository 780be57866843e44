"""The suites `workers` and `links` as Markdown tables."""

from benchmarks.stored import Results
from benchmarks.suites.accel import capacity
from benchmarks.suites.split import BUSY, LINKS, OVERLOAD
from benchmarks.tables import cell, markdown, number

_LINK_LINES = [
    ("echo, 1 connection, median ms", "link_echo_1", "median_ms"),
    ("echo, 64 connections, requests/s", "link_echo_64", "per_s"),
    ("tensor, 16 connections, requests/s", "link_tensor_16", "per_s"),
]
_WORKER_LINES = [
    ("1.2x capacity, goodput/s", OVERLOAD, "goodput"),
    ("1.2x capacity, % of answers late", OVERLOAD, "late_percent"),
    ("0.9x capacity, % good", BUSY, "good_percent"),
    ("0.9x capacity, median ms", BUSY, "median_ms"),
    ("0.9x capacity, API server's CPU, µs a request", BUSY, "front_cpu_us"),
]


def workers(results: Results) -> str:
    entrants = next(iter(results.rows.values()))
    lines = _lines(results, _WORKER_LINES, list(entrants))
    capacities = [number(capacity(entry["settings"])) for entry in entrants.values()]
    header = ["", "1 worker", *list(entrants)[1:]]
    return markdown(header, [["capacity, requests/s", *capacities], *lines]) + _note(results)


def links(results: Results) -> str:
    lines = _lines(results, _LINK_LINES, ["corkserve", *LINKS])
    return markdown(["", "Unix socket", *LINKS], lines) + _note(results)


def _lines(results: Results, lines: list[tuple[str, str, str]], who: list[str]) -> list[list[str]]:
    return [
        [title, *(cell(results, row, figure, each) for each in who)]
        for title, row, figure in lines
        if row in results.rows
    ]


def _note(results: Results) -> str:
    repeats = len(next(iter(results.rows.values()))["corkserve"]["runs"])
    machine = results.stored["machine"]
    return f"\n\nMedians of {repeats} interleaved runs, ± half their range, on {machine}."


TABLES = {"workers": workers, "links": links}
