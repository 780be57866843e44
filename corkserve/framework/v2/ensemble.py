"""Runs an ensemble in the process that calls it, as requests to the models of its steps.

It has no workers and no queue. Each of those requests is made for one caller, with that caller's
deadline, priority, tenant and trace, and waits in its model's queue like any other.
"""

from __future__ import annotations

import copy
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from corkserve.configuration.settings import BatchingSettings
from corkserve.exceptions import CorkserveException, InvalidArgument
from corkserve.framework.v2.callee import Callee, Tensors
from corkserve.framework.v2.messages import InferRequest, RequestedOutput
from corkserve.framework.v2.model import EnsembleStep, Model, StreamItem
from corkserve.framework.v2.tensor import Tensor
from corkserve.observability.logs import log
from corkserve.observability.metrics import CLIENT_LEFT, EnsembleMetrics
from corkserve.runners.client.request import ClientRequest
from corkserve.runners.rows.collator import too_large_to_run
from corkserve.runners.rpc import messages
from corkserve.runners.rpc.failures import status_of
from corkserve.runners.rpc.messages import ResponseHead
from corkserve.runners.rpc.payload import Buffer

_MOST_PLANS = 64  # Callers choose the outputs, so the sets of them must not fill the memory.
_NEWEST_WEIGHT = 0.1  # In the mean of a step's durations.


def with_batch_axis(tensor: Tensor, rank: int, has_rows: bool) -> Tensor:
    """Between a model that has a batch axis and one that has none, a lone row gains or loses it."""
    shape = tensor.shape
    if has_rows and len(shape) == rank - 1:
        return Tensor(tensor.datatype, [1, *shape], tensor.data)
    if not has_rows and len(shape) == rank + 1 and shape[0] == 1:
        return Tensor(tensor.datatype, shape[1:], tensor.data)
    return tensor


class Ensemble:
    """Takes the place of a `MethodClient`. Its arguments are `tensors` and the v2 `request`."""

    def __init__(
        self,
        model: Model,
        callee_of: Callable[[Model], Callee],
        batching: BatchingSettings,
        metrics: EnsembleMetrics,
    ) -> None:
        self.model, self.metrics = model, metrics
        self.target_s = batching.max_latency_ms / 1000
        self._most_rows = math.inf if batching.split_requests else max(1, model.max_batch_size)
        self._steps = [(step, callee_of(step.model)) for step in model.steps]
        self._outputs = frozenset(spec.name for spec in model.outputs)
        self._plan_for = functools.lru_cache(_MOST_PLANS)(functools.partial(_Plan, self._steps))

    def start(self, request: ClientRequest, arguments: Any, is_plain: bool = False) -> None:
        fields: InferRequest = arguments["request"]
        wanted = frozenset([o.name for o in fields.outputs]) if fields.outputs else self._outputs
        tensors: Tensors = arguments["tensors"]
        rows = next(iter(tensors.values())).shape[0] if self.model.max_batch_size and tensors else 1
        if rows > self._most_rows:
            raise too_large_to_run(self.model.name, self.model.max_batch_size, rows)
        _Run(self, self._plan_for(wanted), request, fields, rows).start(tensors)


class _Node:
    """One step in a plan."""

    def __init__(self, step: EnsembleStep, callee: Callee, readers: list[_Node]) -> None:
        self.step, self.callee = step, callee
        self.is_decoupled = step.model.is_decoupled
        self.readers = readers  # The steps that take one of its outputs.
        self.needs = frozenset(step.inputs.values())
        # Each input's name in the model and in the ensemble, and its rank.
        self.inputs = [(n, its, len(callee.inputs[n].shape)) for n, its in step.inputs.items()]
        self.requested = [RequestedOutput(name) for name in step.outputs]
        self.mean_s = 0.0  # How long it has lately taken to answer.
        self.behind_s = 0.0  # The same, of the slowest chain of steps behind it.

    def learn(self, took_s: float) -> None:
        self.mean_s += _NEWEST_WEIGHT * (took_s - self.mean_s)
        self.behind_s = 0.0
        for each in self.readers:
            if (chain_s := each.mean_s + each.behind_s) > self.behind_s:
                self.behind_s = chain_s


class _Plan:
    """The steps that a set of outputs needs."""

    def __init__(self, steps: list[tuple[EnsembleStep, Callee]], outputs: frozenset[str]) -> None:
        self.outputs = outputs
        self.nodes: list[_Node] = []
        needed = set(outputs)
        for step, callee in reversed(steps):
            if made := needed.intersection(step.outputs.values()):
                readers = [node for node in self.nodes if node.needs & made]
                self.nodes.insert(0, _Node(step, callee, readers))
                needed.update(step.inputs.values())


class _Run:
    """One request to an ensemble. To that request, it is the connection that it was sent on.

    Each response of a decoupled step goes through the steps behind it before the next one does.
    So the responses keep their order, and a caller that reads slowly holds the model back.
    """

    def __init__(
        self, ensemble: Ensemble, plan: _Plan, whole: ClientRequest, fields: InferRequest, rows: int
    ) -> None:
        self._metrics, self._rows = ensemble.metrics, rows
        self._model, self._plan, self._whole, self._fields = ensemble.model, plan, whole, fields
        self._deadline_s = min(whole.deadline_s, whole.arrived_s + ensemble.target_s)
        self._tensors: dict[str, Tensor | None] = {}  # None: it is optional, and was left out.
        self._running: set[_StepRequest] = set()
        self._streams: list[_StepRequest] = []  # Each is behind the one before it.
        self._credit = messages.STREAM_WINDOW
        self._timings: list[tuple[bytes, bytes]] = []
        self._is_over = self._is_reading = False

    def start(self, tensors: Tensors) -> None:
        self._whole.hand_to(self)
        self._tensors = {spec.name: tensors.get(spec.name) for spec in self._model.inputs}
        self._start_ready(self._plan.nodes)

    def is_in_flight(self, message_id: int) -> bool:
        return not self._is_over

    def cancel(self, message_id: int) -> None:
        has_left = self._whole.has_left
        for request in (*self._running, *self._streams):
            request.withdraw(has_left)
        self._end()

    def send(self, message: messages.Message, buffers: Sequence[Buffer] = ()) -> None:
        if isinstance(message, messages.Credit):
            self._credit += message.chunks
            if self._credit == message.chunks:  # It had run out.
                self.read_streams()

    def take_result(self, request: _StepRequest, result: Any, head: ResponseHead | None) -> None:
        self._running.discard(request)
        if head is not None:
            self._timings += head.headers
        self._pass_on(request.node, result)
        if self._streams:
            self.read_streams()

    def read_streams(self) -> None:
        # A cache or a nested ensemble answers at once. That must not overtake what is being read.
        if not self._is_reading:
            self._is_reading = True
            try:
                self._read_streams()
            finally:
                self._is_reading = False

    def fail(self, error: BaseException) -> None:
        if self._is_over:
            return
        self.cancel(0)
        if isinstance(error, CorkserveException):
            error = copy.copy(error)  # One error may be given to many requests.
            error.message = f"in ensemble '{self._model.name}', {error.message}"
            error.args = (error.message,)
        self._whole.deliver_error(error)

    def _read_streams(self) -> None:
        while self._streams and self._credit > 0 and not self._running:
            stream = self._streams[-1]
            if stream.results:
                self._tensors = {}
                result, stream.is_at_last = stream.results.popleft()
                stream.grant(1)
                self._pass_on(stream.node, result)
            elif not stream.is_over:
                return
            elif stream.error is not None:
                self.fail(stream.error)
            elif len(self._streams) > 1:
                self._streams.pop()
            else:
                self._succeed(None, None)

    def _pass_on(self, node: _Node, result: Any) -> None:
        try:
            outputs = node.callee.outputs(result)
        except Exception as error:
            self._fail_here(error)
            return
        tensors = self._tensors
        for name, tensor_name in node.step.outputs.items():
            tensors[tensor_name] = outputs.get(name)
        if node.readers:
            self._start_ready(node.readers)
        elif self._plan.outputs <= tensors.keys():
            self._answer({n: t for n in self._plan.outputs if (t := tensors[n]) is not None})

    def _start_ready(self, nodes: list[_Node]) -> None:
        # All are counted before any starts, since an answer from a cache may come at once.
        ready = []
        for node in nodes:
            if node.needs <= self._tensors.keys():
                ready.append(request := _StepRequest(self, node, self._whole, self._deadline_s))
                (self._streams.append if node.is_decoupled else self._running.add)(request)
        for request in ready:
            if self._is_over:
                return
            node, callee, given = request.node, request.node.callee, {}
            for name, tensor_name, rank in node.inputs:
                if (tensor := self._tensors[tensor_name]) is not None:
                    if len(tensor.shape) != rank:
                        tensor = with_batch_axis(tensor, rank, callee.model.max_batch_size > 0)
                    given[name] = tensor
            fields = InferRequest([], self._fields.id, self._fields.parameters, node.requested)
            try:
                callee.start(request, given, fields)
            except Exception as error:
                cause = self._left_out_by_step(node) or error
                request.end(cause)
                self._fail_here(cause)

    def _left_out_by_step(self, node: _Node) -> InvalidArgument | None:
        """An input that `node` needs, and that an earlier step did not give. Triton says 400."""
        lacking = {
            tensor_name: name
            for name, tensor_name, _ in node.inputs
            if self._tensors.get(tensor_name) is None and not node.callee.inputs[name].is_optional
        }
        for maker in self._plan.nodes:
            for output, tensor_name in maker.step.outputs.items():
                if tensor_name in lacking:
                    return InvalidArgument(
                        f"the step {maker.step.model.name} gave no output {output!r}, which "
                        f"{node.step.model.name} needs as its input {lacking[tensor_name]!r}."
                    )
        return None

    def _answer(self, outputs: Tensors) -> None:
        head = ResponseHead(None, self._timings) if self._timings else None
        if self._streams:
            self._timings, self._deadline_s = [], math.inf  # A deadline is for a reply's start.
            self._credit -= 1
            is_final = all(stream.is_at_last for stream in self._streams)
            self._whole.on_chunk(StreamItem(outputs, is_final), head)
        else:
            self._succeed(outputs, head)

    def _succeed(self, outputs: Tensors | None, head: ResponseHead | None) -> None:
        runs, rows, total_s = self._metrics
        runs[0] += 1
        rows[0] += self._rows
        total_s[0] += time.monotonic() - self._whole.arrived_s
        self._end()
        self._whole.deliver_result(outputs, head)

    def _fail_here(self, error: Exception) -> None:
        """With an error of this process, which no worker has logged."""
        if status_of(error) >= 500:
            log.error("The ensemble %s failed.", self._model.name, exc_info=error)
        self.fail(error)

    def _end(self) -> None:
        self._is_over = True
        self._running.clear()
        self._streams.clear()
        self._tensors = {}
        self._whole.hand_to(None)


class _StepRequest(ClientRequest):
    """One step's request to its model."""

    error: BaseException | None = None  # What a stream ended with, after its `results`.
    is_over = False
    is_at_last = False  # The response that is being passed on had the final flag.

    def __init__(self, run: _Run, node: _Node, whole: ClientRequest, deadline_s: float) -> None:
        now_s = time.monotonic()
        if (half_s := (deadline_s - now_s) / 2) > 0:
            # Work that leaves the later steps no time is wasted. They get at most half of what
            # is left, since a long queue of theirs must not stop all requests here.
            deadline_s -= node.behind_s if node.behind_s < half_s else half_s
        # The base class's three fields, without the cost of a call.
        self.arrived_s, self.deadline_s, self.priority = now_s, deadline_s, whole.priority
        self.inherit(whole)
        self.node = node
        self._run = run
        if node.is_decoupled:
            self.results: deque[Any] = deque()

    def on_result(self, value: Any, head: ResponseHead | None) -> None:
        self.is_over = True
        took_s = self.node.callee.count(self, 200)
        if self.node.is_decoupled:
            self._run.read_streams()
        else:
            self.node.learn(took_s)
            self._run.take_result(self, value, head)

    def on_chunk(self, item: Any, head: ResponseHead | None) -> None:
        self.results.append(item)
        self._run.read_streams()

    def on_error(self, error: BaseException) -> None:
        self.end(error)
        if self.node.is_decoupled:  # Its earlier responses go first.
            self._run.read_streams()
        else:
            self._run.fail(error)

    def withdraw(self, has_left: bool) -> None:
        if not self.is_over:
            self.is_over = True
            self.node.callee.count(self, CLIENT_LEFT)
            (self.hang_up if has_left else self.cancel)()

    def end(self, error: BaseException) -> None:
        self.is_over, self.error = True, error
        self.node.callee.count_error(self, error)
