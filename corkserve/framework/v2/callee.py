"""A model as an ensemble or another model calls it: with tensors, and not with a body."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from corkserve.exceptions import InternalServerError, InvalidArgument, Overloaded
from corkserve.framework.v2.messages import InferRequest
from corkserve.framework.v2.model import Model, TensorSpec
from corkserve.framework.v2.tensor import Tensor
from corkserve.observability.metrics import RequestMetrics
from corkserve.runners.client.request import ClientRequest, Starter
from corkserve.runners.rpc.failures import error_type, status_of

Tensors = dict[str, Tensor]


class Callee:
    """Checks a call as the model's route would, since it will share a batch with other callers."""

    def __init__(self, model: Model, client: Starter, metrics: RequestMetrics | None) -> None:
        self.model = model
        self.inputs = {spec.name: spec for spec in model.inputs}
        self.client = client
        self._metrics = metrics
        self._required = {spec.name for spec in model.inputs if not spec.is_optional}
        self._datatypes = {spec.name: spec.datatype for spec in model.outputs}
        self._checked: dict[str, tuple[str, list[int]]] = {}  # The last valid types and shapes.

    def start(self, request: ClientRequest, tensors: Tensors, fields: InferRequest) -> None:
        """Of `fields`, the id, the parameters and the outputs count. Raises if it is not sent."""
        model, checked = self.model, self._checked
        is_like_last = len(tensors) == len(checked)
        for name, tensor in tensors.items():
            is_like_last = is_like_last and checked.get(name) == (tensor.datatype, tensor.shape)
        if not (is_like_last and tensors):
            self._check(tensors)
        is_plain, request.wants_plain = model.plainness
        self.client.start(request, model.to_arguments(tensors, fields), is_plain)

    def outputs(self, result: Any) -> Tensors:
        """The tensors in one of its results, each with its declared datatype."""
        model, tensors = self.model, {}
        values: Mapping[str, Any] = result if model.to_outputs is None else model.to_outputs(result)
        for name, datatype in self._datatypes.items():
            if (value := values.get(name)) is not None:
                try:
                    tensors[name] = Tensor.of_output(value, datatype)
                except ValueError as error:
                    text = f"Output {name!r} of {model.name} is wrong: {error}."
                    raise InternalServerError(text) from None
        return tensors

    def count(self, request: ClientRequest, status: int) -> float:
        """Record a call that has ended, as a request to the model's route. Returns its duration."""
        took_s = time.monotonic() - request.arrived_s
        if self._metrics is not None:
            self._metrics.in_progress[0] += 1
            self._metrics.finish(status, took_s)
        return took_s

    def count_error(self, request: ClientRequest, error: BaseException) -> None:
        if self._metrics is not None and not isinstance(error, Overloaded):
            self._metrics.count_error(status_of(error), error_type(error))
        self.count(request, status_of(error))

    def _check(self, tensors: Tensors) -> None:
        model = self.model
        for name, tensor in tensors.items():
            self._check_input(name, tensor, self.inputs.get(name))
        if not self._required <= tensors.keys():
            raise model.missing_inputs(tensors)
        if model.max_batch_size:
            rows = {tensor.shape[0] for tensor in tensors.values()}
            if len(rows) != 1 or 0 in rows:
                raise model.unequal_rows(tensors)
        self._checked = {name: (each.datatype, each.shape) for name, each in tensors.items()}

    def _check_input(self, name: str, tensor: Tensor, spec: TensorSpec | None) -> None:
        try:
            if spec is None:
                raise ValueError(f"the model's inputs are {', '.join(self.inputs)}")
            spec.check(tensor.datatype, tensor.shape)
        except ValueError as error:
            raise InvalidArgument(
                f"Input {name!r} of {self.model.name} cannot be used: {error}."
            ) from None
