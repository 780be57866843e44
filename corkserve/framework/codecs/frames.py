"""pandas frames to and from their JSON forms."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import pandas as pd

# Records that each bring keys of their own make a table that is quadratic in the body's size.
_MOST_MISSING_CELLS = 1_000_000


def to_frame(value: Any, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """Read records, an object of columns or a list of rows, or raise `ValueError`."""
    if isinstance(value, dict):
        _check_columns(value, columns)
    elif not isinstance(value, list):
        raise ValueError("a table is a list of row objects, or an object of column lists")
    elif all(isinstance(row, dict) for row in value):
        check_records(value, columns)
    elif any(isinstance(row, dict | list) for row in value):
        widths = {len(row) if isinstance(row, list) else -1 for row in value}
        if len(widths) > 1 or -1 in widths:
            raise ValueError("a table's rows must be all objects, or all lists of one length")
    try:
        return pd.DataFrame(value, columns=None if columns is None else list(columns))
    except (TypeError, OverflowError) as error:
        raise ValueError(f"not a table: {error}") from None


def check_records(rows: list[dict[Any, Any]], columns: Sequence[str] | None) -> None:
    names = set(chain.from_iterable(rows))
    if rows:
        _require(columns, names)
    _check_density(len(rows) * len(columns or names), sum(map(len, rows)))


def _check_columns(table: dict[Any, Any], columns: Sequence[str] | None) -> None:
    _require(columns, set(table))
    cells = list(table.values())
    if all(isinstance(column, dict) for column in cells):  # As `DataFrame.to_json` writes them.
        _check_density(len(set(chain.from_iterable(cells))) * len(cells), sum(map(len, cells)))
    elif not all(isinstance(column, list) for column in cells) or len(set(map(len, cells))) > 1:
        raise ValueError("a table's columns must be lists of one length")


def _require(columns: Sequence[str] | None, present: set[Any]) -> None:
    if missing := [name for name in columns or () if name not in present]:
        raise ValueError(f"the table lacks the columns {missing}")


def _check_density(cells: int, given: int) -> None:
    if cells > max(_MOST_MISSING_CELLS, 100 * given):
        raise ValueError("the table is almost all missing cells; give every row the same keys")


def from_frame(frame: pd.DataFrame, orient: str = "records") -> Any:
    """Lists and dicts, with None for missing cells."""
    if frame.isna().any(axis=None):
        frame = frame.astype(object).where(frame.notna(), None)
    return frame.to_dict("records") if orient == "records" else frame.to_dict("list")
