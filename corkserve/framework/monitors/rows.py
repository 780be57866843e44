"""What corkserve's own monitors share: rows of plain values, each with its request's ids."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any

from pydantic_core import to_jsonable_python

from corkserve.framework.context import server_context
from corkserve.framework.monitors.base import MonitorBase
from corkserve.runners.worker.batch import RunningBatch, current_batch
from corkserve.runners.worker.request import WorkerRequest

Row = dict[str, Any]


class RowMonitor(MonitorBase[Any]):
    """Turns columns into rows, and writes each once."""

    PRESERVED_COLUMNS: tuple[str, ...] = ("timestamp", "request_id", "trace_id")

    def log(self, data: Any, name: str, role: str, data_type: str) -> None:
        super().log(_plain(data), name, role, data_type)  # A copy, since models reuse buffers.

    def export_data(self, datas: dict[str, deque[Any]]) -> None:
        batch, shared = current_batch.get(), self._shared_fields()
        values = list(zip(*datas.values(), strict=True))
        rows = [
            dict(zip(datas, each, strict=True)) | shared | _ids_of(request)
            for each, request in zip(values, _requests_of(batch, len(values)), strict=True)
        ]
        if batch is None or batch.is_over or batch.method.is_stream or len(batch.requests) == 1:
            self._write(rows)
        else:  # Only if it succeeds, since the requests of a batch that fails are run again.
            batch.add_background(lambda: self._write_later(rows))

    def _shared_fields(self) -> Row:
        raise NotImplementedError

    def _write(self, rows: list[Row]) -> None:
        raise NotImplementedError

    async def _write_later(self, rows: list[Row]) -> None:
        try:
            await asyncio.to_thread(self._write, rows)
        except Exception as error:
            self._report(error)


def server_fields() -> Row:
    return {"bento_name": server_context.bento_name, "bento_version": server_context.bento_version}


def _requests_of(batch: RunningBatch | None, count: int) -> list[WorkerRequest | None]:
    """Each row's request. In a batch, that is known only if a row is logged for each of its own."""
    if batch is None:
        return [None] * count
    if len(batch.requests) == 1:
        return [*batch.requests] * count
    if count != batch.plan.rows:
        return [None] * count
    return [request for request, start, stop in batch.pieces for _ in range(start, stop)]


def _ids_of(request: WorkerRequest | None) -> Row:
    """As the reply's headers have them."""
    if request is None:
        return {"request_id": None, "trace_id": None}
    number, trace = request.message.request_id, request.message.follow
    return {
        "request_id": f"{number:016x}" if number else None,
        "trace_id": trace.parent[0].hex() if trace and trace.parent else None,
    }


def _plain(value: Any) -> Any:
    def convert(unknown: Any) -> Any:
        return unknown.tolist() if hasattr(unknown, "tolist") else str(unknown)

    try:
        return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=convert)
    except (ValueError, TypeError):  # It holds itself, or is pandas' NaT.
        return ascii(value)
