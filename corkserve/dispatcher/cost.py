"""Batch time as a line in rows."""

from __future__ import annotations


class CostModel:
    def __init__(self) -> None:
        self.fixed_s = 0.0
        self.per_row_s = 0.0

    def observe(self, rows: int, elapsed_s: float) -> None:
        self.per_row_s += (elapsed_s / rows - self.per_row_s) / 4

    def predict_s(self, rows: int) -> float:
        return self.fixed_s + self.per_row_s * rows
