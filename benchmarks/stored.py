"""Reading a suite's stored results."""

from typing import Any

from benchmarks.rows import medians
from benchmarks.servers import NAMES
from benchmarks.suites import SUITES

PEERS = [name for name in NAMES if name != "corkserve"]
_ROWS = {row.name: row for suite in SUITES.values() for row in suite}


class Results:
    """A suite's results. Asking for what was not run raises `LookupError`."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored
        self.rows: dict[str, dict[str, Any]] = stored.get("rows", {})

    def runs(self, row: str, figure: str, who: str = "corkserve") -> list[float]:
        values = [run[figure] for run in self.rows[row][who]["runs"] if figure in run]
        if not values:
            raise KeyError(figure)
        return values

    def median(self, row: str, figure: str, who: str = "corkserve") -> float:
        return float(medians(self.rows[row][who]["runs"])[figure])

    def ratio(self, row: str, figure: str, other: str) -> float:
        """corkserve's median over another entrant's; "best" is the row's best peer."""
        who = self.best_peer(row) if other == "best" else other
        return self.median(row, figure) / self.median(row, figure, who)

    def best_peer(self, row: str) -> str:
        entrants = self.rows[row]
        rerun = [peer for peer in PEERS if peer in entrants and not entrants[peer].get("swept")]
        if not rerun:
            raise KeyError(row)
        return max(rerun, key=lambda peer: _ROWS[row].score(medians(entrants[peer]["runs"])))
