"""What every monitor does: gathers the columns of a `with` block, and exports them at its end."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from corkserve.exceptions import StateException
from corkserve.observability.logs import log
from corkserve.runners.worker.batch import current_batch

T = TypeVar("T")
Columns = dict[str, dict[str, str]]  # By name: its `name`, `role` and `type`.


@dataclass
class _Record:
    """What one `with` block has logged."""

    outer: _Record | None
    columns: Columns = field(default_factory=dict)
    values: dict[str, deque[Any]] = field(default_factory=dict)


class MonitorBase(Generic[T]):
    """The base of a monitor of your own, which has `export_schema` and `export_data`.

    A worker has one for each name. Threads and tasks that use it at once have their own records.
    """

    PRESERVED_COLUMNS: tuple[str, ...] = ()  # A column of such a name gets "_" at its end.

    columns_schema: Columns | None = None
    _record: ContextVar[_Record | None]
    _schema_lock: threading.Lock
    _complaints: set[str]

    def __new__(cls, *_args: Any, **_options: Any) -> Self:
        self = super().__new__(cls)  # Not in `__init__`, which BentoML lets a subclass leave out.
        self._record = ContextVar("record", default=None)
        self._schema_lock, self._complaints = threading.Lock(), set()
        return self

    def __init__(self, name: str, **_options: Any) -> None:
        self.name = name

    def export_schema(self, columns_schema: Columns) -> None:
        """Called before the first data, and again when there is a new column."""
        raise NotImplementedError

    def export_data(self, datas: dict[str, deque[T]]) -> None:
        """Called at the end of each block, with the same number of values in each column."""
        raise NotImplementedError

    def log(self, data: T, name: str, role: str, data_type: str) -> None:
        """Add one value to a column."""
        if (record := self._record.get()) is None:
            raise StateException(f"Log inside `with monitor({self.name!r})`, on its own thread.")
        name = f"{name}_" if name in self.PRESERVED_COLUMNS else name
        if name not in record.columns:
            record.columns[name] = {"name": name, "role": role, "type": data_type}
            record.values[name] = deque()
        record.values[name].append(data)

    def log_batch(self, data_batch: Iterable[T], name: str, role: str, data_type: str) -> None:
        """Add a value for each row to a column."""
        try:
            values: Iterable[Any] = iter(data_batch)
        except TypeError:  # One value, such as what `squeeze()` leaves of a batch of one row.
            values = [data_batch]
        for data in values:
            self.log(data, name, role, data_type)

    def log_table(self, data: Any, schema: Any) -> None:
        """As in BentoML, this records nothing."""
        self._complain("does not record log_table(). Use log_batch() for each column.")

    def start_record(self) -> None:
        self._record.set(_Record(self._record.get()))

    def stop_record(self) -> None:
        """Export the record. If that fails, the request does not."""
        record = self._end_record()
        if not record.values:
            return
        self._even_out(record.values.values())
        try:
            with self._schema_lock:
                known = self.columns_schema or {}
                if record.columns.keys() - known.keys():
                    added = {k: v for k, v in record.columns.items() if k not in known}
                    self.export_schema(known | added)
                    self.columns_schema = known | added
            self.export_data(record.values)
        except Exception as error:
            self._report(error)

    def _end_record(self) -> _Record:
        record = self._record.get() or _Record(None)
        self._record.set(record.outer)
        return record

    def _even_out(self, columns: Iterable[deque[Any]]) -> None:
        """Fill short columns with None, and leave out a batch's padding."""
        columns = list(columns)
        count = max(map(len, columns))
        if any(len(column) < count for column in columns):
            self._complain("has columns of unequal length, so the shorter are filled with None.")
        batch = current_batch.get()
        kept = (
            batch.plan.rows if batch and batch.merges and count == batch.plan.padded_rows else count
        )
        for column in columns:
            column.extend([None] * (kept - len(column)))
            while len(column) > kept:
                column.pop()

    def _report(self, error: Exception) -> None:
        self._complain(f"loses records to {type(error).__name__}.", error)

    def _complain(self, text: str, error: Exception | None = None) -> None:
        if text not in self._complaints:  # It may be true of every request.
            self._complaints.add(text)
            log.warning("The monitor %s %s", self.name, text, exc_info=error)


class NoMonitor(MonitorBase[Any]):
    """Stands in while monitoring is off."""

    def log(self, data: Any, name: str, role: str, data_type: str) -> None:
        pass

    def log_batch(self, data_batch: Any, name: str, role: str, data_type: str) -> None:
        pass
