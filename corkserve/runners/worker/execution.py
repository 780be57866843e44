"""Calls a method for one run: merge the arguments, call, split and serialise the result.

All of it happens off the link's loop, and before the slot is given up. Results are copied out at
once, because a model may write its next batch into the very array that it has just returned.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from corkserve.exceptions import CorkserveException, InternalServerError
from corkserve.runners.description import MethodDescription
from corkserve.runners.files import FileContents
from corkserve.runners.link.payload import Payload, pack
from corkserve.runners.rows.batcher import Batcher
from corkserve.runners.worker.job import Job
from corkserve.runners.worker.run import Run, current_run

Outcome = Payload | BaseException  # For one piece of a run.


class Execution:
    def __init__(self, name: str, method: MethodDescription, instance: Any, max_rows: int) -> None:
        self.name = name
        self.function: Callable[..., Any] = method.bind(instance)
        self.batcher = Batcher(name, method.layout, max_rows) if method.layout else None
        self._empty_result = method.layout.empty_result if method.layout else None

    def call(self, run: Run) -> list[Outcome]:
        current_run.set(run)
        started_s = time.perf_counter()
        try:
            arguments, lengths = self.prepare(run)
            return self.finish(run, self.function(**arguments), lengths)
        except Exception as error:
            return self._recover(run, error)
        finally:
            run.elapsed_s = time.perf_counter() - started_s

    async def call_async(self, run: Run) -> list[Outcome]:
        arguments, lengths = self.prepare(run)
        try:
            return self.finish(run, await self.function(**arguments), lengths)
        except Exception as error:
            return self._recover(run, error)

    def prepare(self, run: Run) -> tuple[dict[str, Any], list[int] | None]:
        """The model's arguments, and the lengths to trim its result to."""
        batcher = self.batcher
        if batcher is None:
            return run.pieces[0][0].load(), None
        pieces = [
            job.load() if stop - start == job.rows else batcher.cut(job.load(), start, stop)
            for job, start, stop in run.pieces
        ]
        return batcher.merge(pieces, _padding_rows(run)), batcher.lengths_to_trim(pieces)

    def split(self, run: Run, output: Any, lengths: list[int] | None) -> list[Any]:
        if self.batcher is None:
            return [output]
        counts = [0] if run.pieces[0][0].is_empty else [stop - at for _, at, stop in run.pieces]
        return self.batcher.split(output, counts, sum(counts) + _padding_rows(run), lengths)

    def finish(self, run: Run, output: Any, lengths: list[int] | None) -> list[Outcome]:
        if isinstance(output, Path):
            output = FileContents.read(output)
        shares = zip(self.split(run, output, lengths), run.pieces, strict=True)
        # A piece is still to be joined, and for that a tuple must stay a tuple.
        return [
            self.serialise(share, job, job.call.wants_plain and stop - start == job.rows)
            for share, (job, start, stop) in shares
        ]

    def serialise(self, value: Any, job: Job, is_plain: bool = False) -> Outcome:
        if isinstance(value, BaseException):
            return value
        try:
            return pack(value, is_plain, True, job.session.wants_files)
        except Exception as error:
            return InternalServerError(
                f"The result of {self.name} cannot be sent out of its worker: {error}. "
                "Return plain data, arrays, or objects that can be pickled."
            )

    def _recover(self, run: Run, error: Exception) -> list[Outcome]:
        """Few models can take no rows at all, and the only right answer to none is none."""
        is_deliberate = isinstance(error, CorkserveException) and not error._is_public
        if run.pieces[0][0].is_empty and self._empty_result is not None and not is_deliberate:
            return [self.serialise(self._empty_result(), run.pieces[0][0])]
        raise error


def _padding_rows(run: Run) -> int:
    batch = run.batch
    return 0 if batch is None or run.pieces[0][0].is_empty else batch.padded_rows - batch.rows
