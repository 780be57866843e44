"""The end of a batch: who gets which answer, who is tried again, and who fails with what.

An error's text may hold any row of its batch, so it reaches a caller only once that caller has
failed alone. Everything here runs on the RPC loop.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import cast

from corkserve.dispatcher import CorkDispatcher
from corkserve.engine import Engine
from corkserve.exceptions import (
    CorkserveException,
    DeadlineExceeded,
    InternalServerError,
    Overloaded,
)
from corkserve.observability.logs import log
from corkserve.runners.rows.collator import BatchSizeMismatch
from corkserve.runners.rpc.failures import as_our_error, with_type_of
from corkserve.runners.worker.batch import STILL_OPEN, Outcome, RunningBatch
from corkserve.runners.worker.executor import ModelExecutor
from corkserve.runners.worker.model_errors import is_device_broken, is_out_of_memory, release_memory
from corkserve.runners.worker.replies import Replies
from corkserve.runners.worker.request import WorkerRequest
from corkserve.runners.worker.stats import MethodStats
from corkserve.runners.worker.tracing import WorkerTracer

_IDS_LOGGED = 8  # Of one batch.


class ResultHandler:
    """Turns one method's results and errors into answers."""

    def __init__(
        self,
        executor: ModelExecutor,
        dispatcher: CorkDispatcher | None,
        stats: MethodStats | None,
        engine: Engine,
        replies: Replies,
        tracer: WorkerTracer,
        on_device_broken: Callable[[], None],
    ) -> None:
        self._name, self._label = executor.method.name, executor.label
        self._executor = executor
        self._dispatcher = dispatcher
        self._stats = stats
        self._engine = engine
        self._replies = replies
        self._tracer = tracer
        self._on_device_broken = on_device_broken

    def answer(self, batch: RunningBatch, outcomes: Sequence[Outcome]) -> None:
        try:
            head = batch.head()
        except Exception as error:
            head, outcomes = None, [error] * len(outcomes)
        succeed = self._replies.succeed
        for (request, start, stop), outcome in zip(batch.pieces, outcomes, strict=True):
            if not isinstance(outcome, tuple):
                if outcome is not STILL_OPEN:
                    self._blame(batch, request, outcome)
                    if self._stats is not None and stop == request.rows:
                        self._stats.take_back_success()
            elif stop - start == request.rows:
                succeed(request, outcome, head)
            elif not request.is_answered and (shares := request.add_share(start, stop, outcome)):
                if isinstance(whole := self._executor.join(shares, request), BaseException):
                    self.fail_alone(request, whole)
                else:
                    succeed(request, whole)

    def fail_or_retry(self, batch: RunningBatch, error: BaseException, now_s: float) -> None:
        requests = failed = list(batch.requests)
        if batch.senders:
            self._close_senders(batch, error, now_s)
        # No one caller causes these. Smaller batches would hide a mismatch, or add to an overload.
        is_of_batch = isinstance(error, BatchSizeMismatch) or any(
            error is each for each in batch.refusals
        )
        if is_of_batch or batch.has_replied or batch.is_cancelled:
            self._engine.abandon(self._name, batch.plan, now_s)
        else:
            failed = self._retry(batch, error, now_s)
        for request in requests:
            request.forget_arguments()
        if len(requests) == 1 and not is_of_batch:
            for request in failed:
                self._blame(batch, request, error)
        elif not all(request.is_answered for request in failed):
            self._fail_together(batch, failed, error, is_of_batch, now_s)

    def fail_alone(self, request: WorkerRequest, error: BaseException) -> None:
        """Fail a request with an error that is known to be its own."""
        self.check_device(error, [request])
        if not request.is_answered:
            self.log_error(self._label, error, [request])
            self._fail(request, error)
            self._engine.cancel(self._name, request, time.monotonic())

    def check_device(self, error: BaseException, requests: Iterable[WorkerRequest]) -> None:
        """Ends the worker if `error` has left its GPU unusable. Its callers see a crash."""
        if is_device_broken(error):
            self.log_error(self._label, error, requests, always=True)
            self._on_device_broken()

    def log_error(
        self, what: str, error: BaseException, of: Iterable[WorkerRequest], always: bool = False
    ) -> None:
        """Log what the callers will not be told. They are told all of a 4xx or a refusal."""
        ours = as_our_error(error)
        is_told = isinstance(ours, CorkserveException) and ours.error_code not in (500, 501, 502)
        if always or not is_told:
            logged = list(itertools.islice(of, _IDS_LOGGED))
            sent = [request.message for request in logged]
            extra = {
                "span": self._tracer.span_of(logged[0]) if len(logged) == 1 else None,
                "request_id": ",".join(f"{m.request_id:016x}" for m in sent if m.request_id),
                "client_request_id": ",".join(filter(None, (m.client_request_id for m in sent))),
            }
            log.error("%s failed.", what, exc_info=error, extra=extra)

    def _close_senders(self, batch: RunningBatch, error: BaseException, now_s: float) -> None:
        """Of a batch that has raised. Only the requests that have been sent nothing run again."""
        for sender in batch.senders:
            sender.close()
        if begun := [sender.request for sender in batch.senders if sender.has_sent]:
            self._fail_together(batch, begun, error, False, now_s)

    def _fail_together(
        self,
        batch: RunningBatch,
        requests: list[WorkerRequest],
        error: BaseException,
        is_of_batch: bool,
        now_s: float,
    ) -> None:
        """Fail requests with an error that may be another caller's."""
        self.log_error(self._label, error, requests, always=not is_of_batch)
        shown = error if len(batch.requests) == 1 else self._for_batch_mates(error, is_of_batch)
        for request in requests:
            self._fail(request, with_type_of(error, shown))
            self._engine.cancel(self._name, request, now_s)

    def _fail(self, request: WorkerRequest, error: BaseException) -> None:
        if self._stats is not None and not request.is_answered:
            self._stats.count_error(error)
        self._replies.fail(request, error)

    def _for_batch_mates(self, error: BaseException, is_of_batch: bool) -> BaseException:
        """`error` with nothing in it that a user's code wrote."""
        label = self._label
        if isinstance(error, BatchSizeMismatch):
            return error
        if not is_of_batch:
            return InternalServerError(f"The batch of {label} with this request failed.")
        if isinstance(error, Overloaded):
            text = f"A service that {label} calls is overloaded."
            return Overloaded(text, reason="downstream", retry_after_s=error.retry_after_s)
        return DeadlineExceeded(f"A service that {label} calls did not answer in time.")

    def _blame(self, batch: RunningBatch, request: WorkerRequest, error: BaseException) -> None:
        if self._stats is not None and not request.is_answered:
            self._stats.count_isolated(batch)
        self.fail_alone(request, error)

    def _retry(
        self, batch: RunningBatch, error: BaseException, now_s: float
    ) -> list[WorkerRequest]:
        """Let the dispatcher requeue what it will. Returns the requests that it gives up on."""
        dispatcher, is_memory = self._dispatcher, is_out_of_memory(error)
        most_rows = dispatcher.batch_ceiling if dispatcher else 0
        failed = self._engine.fail(self._name, batch.plan, now_s, batch.elapsed_s, is_memory)
        if is_memory and dispatcher is not None:  # Otherwise nothing is retried.
            release_memory(error)
        if dispatcher is not None and dispatcher.batch_ceiling < most_rows:
            log.warning(
                "%s ran out of memory on %d rows. Batches are now kept to %d rows, and grow again "
                "slowly. Lower max_batch_size, or set max_batch_cost, to avoid the retries.",
                self._label,
                batch.plan.rows,
                dispatcher.batch_ceiling,
            )
        return cast(list[WorkerRequest], failed)
