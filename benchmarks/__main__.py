"""Run corkserve and its peers on the same work, and rewrite the tables in the docs."""

import argparse
import dataclasses
import os
import platform
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks import frames, images, large_requests, peers, report, routing, rows, tasks
from benchmarks.endurance import chaos, soak
from benchmarks.endurance.tables import TABLES
from benchmarks.servers import NAMES, Fleet
from benchmarks.suites import SUITES

# Each has `run` and `table`.
_ALONE = {
    "routing": routing,
    "large_requests": large_requests,
    "images": images,
    "frames": frames,
    "tasks": tasks,
}
_USUAL_SUITES = [*SUITES, "simulated", *_ALONE, "chaos"]
_ALL_SUITES = [*_USUAL_SUITES, "soak"]
_ALL_ROWS = [row.name for suite in SUITES.values() for row in suite]


def main() -> None:
    options = _parse_arguments()
    # So that the servers are ended however this process is.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    # Overload opens thousands of connections. The servers inherit the limit.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    # A part of a run is not interleaved with the rest, so it is never mixed into the results.
    write = not (options.no_write or options.only or options.rows or options.against)

    failed = []
    for suite in [] if options.report else options.suites or _USUAL_SUITES:
        began = time.monotonic()
        if suite == "simulated":
            if write and not options.sweep:
                for module in ("benchmarks.simulated", "benchmarks.decision_cost"):
                    subprocess.run([sys.executable, "-m", module], cwd=peers.ROOT, check=True)
        elif suite in _ALONE:
            if not (options.sweep or options.only or options.rows):
                measured = {"machine": _machine(), **_ALONE[suite].run()}
                print(f"\n{_ALONE[suite].table(measured)}\n")
                if write:
                    rows.write(suite, measured)
        elif suite in TABLES:
            if not (options.sweep or options.only or options.rows):
                failed += [] if _endure(suite, options, write) else [suite]
        elif results := _run_suite(suite, options):
            print(f"\n{report.suite_summary(suite, results)}\n")
            if write:
                rows.write(suite, results)
        print(f"{suite} took {time.monotonic() - began:.0f} s", flush=True)
    if write and not options.sweep:
        report.write()
    if failed:
        sys.exit(f"Checks failed in {' and '.join(failed)}.")


def _endure(suite: str, options: argparse.Namespace, write: bool) -> bool:
    """Whether every check passed."""
    is_chaos = suite == "chaos"
    results = uvloop.run(chaos.run() if is_chaos else soak.run(options.soak_seconds))
    results["machine"] = _machine()
    print(f"\n{TABLES[suite](results)}\n")
    if write and (is_chaos or options.soak_seconds >= soak.SECONDS):
        rows.write(suite, results)
    return not (chaos if is_chaos else soak).failures(results)


def _run_suite(suite: str, options: argparse.Namespace) -> dict[str, Any] | None:
    only = options.only or list(NAMES)
    chosen = [
        _beside(row, options.against) if options.against else row
        for row in SUITES[suite]
        if (not options.rows or row.name in options.rows)
        and {"corkserve", *row.candidates} & {*only}
    ]
    if not chosen:
        return None
    servers = [s for s in only if s == "corkserve" or any(s in row.candidates for row in chosen)]
    versions = {server: peers.version_of(server) for server in servers}
    fleet = Fleet()
    try:
        swept = rows.read("sweep")
        for peer in servers:
            known = swept.get(peer, {})
            due = [row for row in chosen if options.sweep or row.name not in known]
            if tried := rows.sweep(due, peer, fleet):
                swept[peer] = known | tried
                if not options.no_write:
                    rows.write("sweep", swept)
        if options.sweep:
            return None
        measured = {row.name: rows.run(row, swept, fleet, only, options.repeats) for row in chosen}
    finally:
        fleet.keep_only([])
    return {"machine": _machine(), "versions": versions, "rows": measured}


def _beside(row: rows.Row, checkout: Path) -> rows.Row:
    """The row with one more entrant: the corkserve of another checkout."""
    settings = row.corkserve | {"checkout": str(checkout.resolve())}
    other = rows.Extra("other checkout", "corkserve", settings)
    return dataclasses.replace(row, extras=[*row.extras, other])


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = f"{len(os.sched_getaffinity(0))} cores of {names[0] if names else platform.machine()}"
    memory_gib = psutil.virtual_memory().total / 2**30
    return f"{cores}, {memory_gib:.0f} GiB, Linux, Python {platform.python_version()}"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(_ALL_SUITES)} (default: all but soak)",
    )
    add(
        "--only", type=_commas, metavar="SERVERS", help="such as corkserve,mosec; stores no results"
    )
    add("--rows", type=_commas, help=f"of {', '.join(_ALL_ROWS)}; stores no results")
    add(
        "--against",
        type=Path,
        metavar="CHECKOUT",
        help="also run the corkserve of another checkout, in turns; stores no results",
    )
    add(
        "--repeats",
        type=int,
        metavar="N",
        help="default: each row's own, from 3 to 21",
    )
    add(
        "--soak-seconds",
        type=float,
        default=soak.SECONDS,
        metavar="S",
        help="default: %(default)g; a shorter soak stores no results",
    )
    add("--no-write", action="store_true", help="print the figures and change no file")
    add("--sweep", action="store_true", help="search the peers' settings again, and do no more")
    add("--report", action="store_true", help="rewrite the pages and plots from stored results")
    options = parser.parse_args()

    def check(kind: str, given: Sequence[str] | None, known: Sequence[str]) -> None:
        for name in given or ():
            if name not in known:
                parser.error(f"no {kind} is called {name!r}; choose from {', '.join(known)}")

    check("suite", options.suites, _ALL_SUITES)
    check("server", options.only, list(NAMES))
    check("row", options.rows, _ALL_ROWS)
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.against and not (options.against / "corkserve" / "__init__.py").exists():
        parser.error(f"--against takes a checkout, and {options.against} has no corkserve/")
    if sys.platform != "linux":
        parser.error("the benchmarks read /proc, so they run only on Linux")
    return options


def _commas(text: str) -> list[str]:
    return text.split(",")


if __name__ == "__main__":
    main()
