"""Calls a method for one batch: merge the arguments, call, split and serialise the result.

All of it happens off the RPC loop, and before the slot is given up. Results are copied out at
once, because a model may write its next batch into the very array that it has just returned.
"""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from corkserve.exceptions import CorkserveException, InternalServerError
from corkserve.runners.description import MethodDescription
from corkserve.runners.files import FileContents
from corkserve.runners.rows.collator import Collator
from corkserve.runners.rpc.failures import as_our_error
from corkserve.runners.rpc.payload import Payload, pack, unpack
from corkserve.runners.worker.batch import NO_RESULT, Outcome, RunningBatch, current_batch
from corkserve.runners.worker.model_errors import is_device_broken
from corkserve.runners.worker.request import Piece, WorkerRequest
from corkserve.runners.worker.step_request import StepRequest


@dataclass(slots=True)
class Inputs:
    """What the model is called with, and what is needed to split its result."""

    arguments: dict[str, Any]
    pieces: Sequence[Piece]  # Those whose rows are in `arguments`.
    stops: list[int]  # Where each piece's rows end in `arguments`.
    rows: int  # With padding.
    lengths: list[int] | None  # To trim each piece's result to.
    # Pieces whose arguments could not be loaded, by their places in the batch.
    failures: dict[int, Exception]

    def with_failures(self, shares: list[Any]) -> list[Any]:
        """From one share for each of `pieces` to one for each piece of the batch."""
        for place, error in self.failures.items():
            shares.insert(place, error)
        return shares


class ModelExecutor:
    """One method of the instance, as batches call it."""

    def __init__(
        self,
        label: str,
        method: MethodDescription,
        instance: Any,
        max_rows: int,
        is_for_steps: bool,
    ) -> None:
        self._is_for_steps = is_for_steps  # Its rows may name live slots, whoever sends them.
        self.label = label  # "Service.method"
        self.method = method
        self.function: Callable[..., Any] = method.bind(instance)
        self.collator = Collator(label, method.layout, max_rows) if method.layout else None
        self._empty_result = method.layout.empty_result if method.layout else None

    def call(self, batch: RunningBatch) -> list[Outcome]:
        current_batch.set(batch)
        started_s = time.perf_counter()
        try:
            inputs = self.prepare(batch)
            return self.finish(batch, inputs.pieces and self.function(**inputs.arguments), inputs)
        except Exception as error:
            return self._recover(batch, error)
        finally:
            batch.mark_timed(time.perf_counter() - started_s)

    async def call_async(self, batch: RunningBatch) -> list[Outcome]:
        inputs = await self.prepare_async(batch)
        try:
            output = inputs.pieces and await self.function(**inputs.arguments)
            return self.finish(batch, output, inputs)
        except Exception as error:
            return self._recover(batch, error)

    async def prepare_async(self, batch: RunningBatch) -> Inputs:
        """On a thread if that is slow, since other calls share this event loop."""
        for request in batch.requests:
            if request.arguments is None and request.is_slow_to_load:
                return await asyncio.to_thread(self.prepare, batch)
        return self.prepare(batch)

    def prepare(self, batch: RunningBatch) -> Inputs:
        collator, pieces, stops, rows = self.collator, batch.pieces, [], 0
        parts: list[dict[str, Any]] = []
        failures: dict[int, Exception] = {}
        for request, start, stop in pieces:
            if (arguments := request.arguments) is None:
                try:
                    arguments = request.complete_arguments()
                except Exception as error:  # Such as an image that ends too soon.
                    failures[len(parts) + len(failures)] = error
                    continue
            if stop - start < request.rows and collator is not None:
                arguments = collator.cut(arguments, start, stop)
                if not parts:  # The batch has its options, and so will later ones.
                    arguments |= request.copy_options(collator)
            parts.append(arguments)
            stops.append(rows := rows + stop - start)
        if failures:
            pieces = [piece for place, piece in enumerate(pieces) if place not in failures]
            batch.call_only_with(pieces)
        if collator is None or not parts:
            return Inputs(parts[0] if parts else {}, pieces, stops, rows, None, failures)
        padding_rows = 0
        if pieces[0][0].is_empty:
            stops, rows = [0], 0
        elif batch.plan.padded_rows > batch.plan.rows:
            padding_rows = batch.plan.padded_rows - rows
        arguments = collator.merge(parts, padding_rows, self._is_for_steps or pieces[0][0].is_step)
        lengths = collator.lengths_to_trim(parts) if collator.trims else None
        return Inputs(arguments, pieces, stops, rows + padding_rows, lengths, failures)

    def split(self, output: Any, inputs: Inputs) -> list[Any]:
        """Each piece's share of a batch's result."""
        assert self.collator is not None
        shares = self.collator.split(output, inputs.stops, inputs.rows, inputs.lengths)
        return inputs.with_failures(shares) if inputs.failures else shares

    def finish(self, batch: RunningBatch, output: Any, inputs: Inputs) -> list[Outcome]:
        if not inputs.pieces:  # None could be loaded, so the model was not called.
            shares = inputs.with_failures([])
        elif self.collator is not None:
            shares = self.split(output, inputs)
        elif isinstance(output, Path) and not batch.pieces[0][0].is_step:
            shares = [FileContents.read(output)]
        elif (starlette := sys.modules.get("starlette.responses")) and (
            isinstance(output, starlette.Response) and not batch.pieces[0][0].is_from_worker
        ):
            from corkserve.runners.worker.returned_responses import adopt

            shares = [adopt(batch, output)]
        else:
            shares = [output]
        return self.serialise(shares, batch.pieces)

    def join(self, shares: list[Payload], request: WorkerRequest) -> Outcome:
        """The answer to a request that ran in several batches."""
        assert self.collator is not None
        try:
            return self.serialise_one(self.collator.join([unpack(*s) for s in shares]), request)
        except Exception as error:
            return error

    def serialise(self, shares: Sequence[Any], pieces: Sequence[Piece]) -> list[Outcome]:
        if pieces[0][0].is_step:
            return [_kept(share, piece[0]) for share, piece in zip(shares, pieces, strict=True)]
        outcomes: list[Outcome] = []
        for share, (request, start, stop) in zip(shares, pieces, strict=True):
            if not isinstance(share, BaseException):
                # A piece is still to be joined, and for that a tuple must stay a tuple.
                is_plain = request.message.wants_plain and stop - start == request.rows
                try:
                    share = pack(share, is_plain, True, request.is_from_worker)
                except Exception as error:
                    share = self._unsendable(error)
            outcomes.append(share)
        return outcomes

    def serialise_one(self, value: Any, request: WorkerRequest) -> Outcome:
        """With its exact types, as a piece's share is."""
        return self.serialise([value], [(request, 0, 0)])[0]

    def _unsendable(self, error: Exception) -> Exception:
        if is_device_broken(error):  # A GPU reports its errors as a result is copied from it.
            return error
        return InternalServerError(
            f"The result of {self.label} cannot be sent out of its worker: {error}. "
            "Return plain data, arrays, or objects that can be pickled."
        )

    def _recover(self, batch: RunningBatch, error: Exception) -> list[Outcome]:
        """Few models can take no rows at all, and the only right answer to none is none."""
        ours = as_our_error(error)
        is_deliberate = isinstance(ours, CorkserveException) and not ours._is_public
        if batch.pieces[0][0].is_empty and self._empty_result is not None and not is_deliberate:
            return self.serialise([self._empty_result()], batch.pieces)
        raise error


def _kept(share: Any, step: WorkerRequest) -> Outcome:
    """A step's result stays in this process, so its answer carries none."""
    if isinstance(share, BaseException):
        return share
    cast(StepRequest, step).keep_result(share)
    return NO_RESULT
