"""How long a simulated model takes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from random import Random


@dataclass(frozen=True)
class SimulatedModel:
    """`fixed_s + rows * (per_row_s + per_padded_s * longest)`, and the ways real models differ."""

    fixed_s: float = 0.0
    per_row_s: float = 0.0
    per_padded_s: float = 0.0
    attention_length: float = math.inf
    """The length at which a quadratic term has doubled the cost of padded length."""
    step_rows: int = 1
    """Rows are paid for in whole steps of this many."""
    noise: float = 0.0
    """The sigma of a log-normal factor on each call."""
    change_at_s: float = math.inf
    change_by: float = 1.0
    """From `change_at_s` on, every call takes this many times as long."""

    def mean_s(self, rows: int, longest: int = 0) -> float:
        rows = -(-rows // self.step_rows) * self.step_rows
        padded_s = self.per_padded_s * longest * (1 + longest / self.attention_length)
        return self.fixed_s + rows * (self.per_row_s + padded_s)

    def draw_s(self, rows: int, longest: int, now_s: float, random: Random) -> float:
        time_s = self.mean_s(rows, longest)
        if self.noise:
            time_s *= random.lognormvariate(-(self.noise**2) / 2, self.noise)
        return time_s * self.change_by if now_s >= self.change_at_s else time_s
