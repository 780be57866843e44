"""Rewrites the marked blocks of the docs, and the plots, from the stored results."""

import re
from collections.abc import Callable
from typing import Any

from benchmarks import (
    frames,
    grpc_tables,
    huggingface_tables,
    images,
    large_requests,
    peers,
    real_tables,
    routing,
    rows,
    split_tables,
    summaries,
    tables,
    tasks,
    workload_tables,
)
from benchmarks.endurance.tables import TABLES, soak_minutes
from benchmarks.servers import NAMES
from benchmarks.stored import Results
from benchmarks.suites import SUITES, real
from benchmarks.targets import TARGETS

DOCS = peers.ROOT / "docs"


def suite_summary(suite: str, stored: dict[str, Any]) -> str:
    results = Results(stored)
    verdicts = f"\n\n{tables.targets({suite: results})}" if TARGETS[suite] else ""
    return _table(suite, results) + verdicts


def fill(page: str, blocks: dict[str, str]) -> str:
    """Replace what stands between each `<!-- begin NAME -->` and `<!-- end NAME -->`."""
    for name, block in blocks.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        marked = re.search(f"{begin}.*?{end}", page, re.DOTALL)
        if not marked:
            raise ValueError(f"The page has no place for {name}. Add the lines {begin} and {end}.")
        page = f"{page[: marked.start()]}{begin}\n\n{block}\n\n{end}{page[marked.end() :]}"
    return page


def blocks() -> dict[str, dict[str, str]]:
    """Each page's blocks, by the page's path in the repository."""
    results = {name: Results(rows.read(name)) for name in TARGETS}
    made = {name: _table(name, found) for name, found in results.items() if name not in real.TITLES}
    others = {**TABLES, "large_requests": large_requests.table, "routing": routing.table}
    others |= {"images": images.table, "frames": frames.table, "tasks": tasks.table}
    for name, table in others.items():
        made[name] = _from_stored(name, table)
    with_peers = {suite: results[suite] for suite in SUITES if suite not in split_tables.TABLES}

    scaling = {name: made.pop(name) for name in [*split_tables.TABLES, "routing"]}
    scaling["shares"] = summaries.shares(results["workers"])
    own_settings = {*real.TITLES, *huggingface_tables.COLUMNS}
    for_contributors = {
        "settings": tables.settings(
            r for name, r in with_peers.items() if name not in own_settings
        ),
        "huggingface_settings": huggingface_tables.settings(results),
        "real_settings": real_tables.settings(results),
        "simulated": made.pop("simulated"),
        "soak_minutes": _from_stored("soak", soak_minutes),
        "targets": tables.targets(results),
    }
    performance = made | {
        "machine": _machines({suite: found.stored for suite, found in with_peers.items()}),
        "real": real_tables.figures(results),
        "real_batching": real_tables.batching(results),
        "comparisons": summaries.comparisons(results),
        "simulated_summary": _from_stored("simulated", summaries.simulated),
    }
    return {
        "README.md": {"headline": real_tables.headline(results)},
        "docs/performance.md": performance,
        "docs/scaling.md": scaling,
        "benchmarks/README.md": for_contributors,
    }


def write() -> None:
    for name, made in blocks().items():
        page = peers.ROOT / name
        page.write_text(fill(page.read_text(encoding="utf-8"), made), encoding="utf-8")
        print(f"Wrote {page}")
    if accel := rows.read("accel"):
        from benchmarks import plots  # Only this needs matplotlib.

        (DOCS / "images").mkdir(exist_ok=True)
        plots.goodput(Results(accel), DOCS / "images" / "goodput.png")
        plots.cost_curve(Results(accel), DOCS / "images" / "cost-curve.png")


def _from_stored(suite: str, table: Callable[[dict[str, Any]], str]) -> str:
    return table(stored) if (stored := rows.read(suite)) else "Not run yet."


def _table(name: str, results: Results) -> str:
    if not results.stored:
        return "Not run yet."
    if name in real.TITLES:
        return "\n\n".join(t({name: results}) for t in (real_tables.figures, real_tables.batching))
    if name in huggingface_tables.COLUMNS:
        return huggingface_tables.figures(name, results)
    if name == "simulated":
        return tables.scenarios(results.stored)
    if name == "decision_cost":
        return tables.decision_cost(results.stored)
    if name == "workloads":
        return workload_tables.workloads(results)
    if name == "grpc":
        return grpc_tables.figures(results)
    if name == "steps":
        return workload_tables.steps(results)
    if name in split_tables.TABLES:
        return split_tables.TABLES[name](results)
    return tables.figures(name, results)


def _machines(stored: dict[str, dict[str, Any]]) -> str:
    """One line for each machine, since suites can be run apart."""
    machines: dict[str, tuple[list[str], dict[str, None]]] = {}
    for suite, results in stored.items():
        if results:
            suites, versions = machines.setdefault(results["machine"], ([], {}))
            suites.append(suite)
            versions |= dict.fromkeys(
                f"{NAMES[name]} {v}" for name, v in results["versions"].items()
            )
    return "\n".join(
        f"- {machine}, for {', '.join(suites)}. {', '.join(versions)}."
        for machine, (suites, versions) in machines.items()
    )
