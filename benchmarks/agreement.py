"""Whether `corkserve bench` and wrk report the same figures, on the simulated accelerator."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import wire, wrk
from benchmarks.servers import Fleet, Server, Setup

RESULTS = Path(__file__).with_name("results") / "agreement.json"
_CALLERS = (1, 8, 64)
_SECONDS = 4


def measure() -> list[dict[str, Any]]:
    fleet = Fleet()
    try:
        with fleet.awake(Setup("corkserve", "accel")) as server:
            return [_compare(server, callers) for callers in _CALLERS]
    finally:
        fleet.keep_only([])


def _compare(server: Server, callers: int) -> dict[str, Any]:
    """Each tool sends its own request: bench makes one up from the schema."""
    command = [sys.executable, "-m", "corkserve", "bench", server.address.origin, "--json"]
    command += [f"--concurrency={callers}", f"--duration={_SECONDS}"]
    (step,) = json.loads(subprocess.check_output(command))["steps"]
    request = wire.encode("corkserve", "text")
    theirs = wrk.run(server.port, request, connections=callers, seconds=_SECONDS)
    ours = {"per_s": step["throughput_per_s"], "median_ms": step["latency_ms"]["p50"]}
    return {"callers": callers, "bench": ours, "wrk": {name: theirs[name] for name in ours}}


def main() -> None:
    rows = measure()
    print("| Callers | Figure | bench | wrk | Apart |\n|--:|---|--:|--:|--:|")
    for row in rows:
        for name, ours in row["bench"].items():
            theirs = row["wrk"][name]
            cells = f"{ours:,.1f} | {theirs:,.1f} | {ours / theirs - 1:+.1%}"
            print(f"| {row['callers']} | {name} | {cells} |")
    RESULTS.write_text(json.dumps({"simulated": True, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
