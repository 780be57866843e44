"""Requests and answers on their way between the API server and a model's worker.

A batch stays a list of its requests, since that is what a Python model is given. The dispatcher
still counts rows, and may cut a request between any two. A result is a list with an entry for each
row: a request's first holds its outputs or its error, and the others are None.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from corkserve.adapters.triton.records import Config
from corkserve.exceptions import RowCountError
from corkserve.framework.v2.tensor import Tensor
from corkserve.runners.rows.containers import BatchContainer, register_container

if TYPE_CHECKING:
    from corkserve.framework.v2.messages import InferRequest

ARGUMENT = "requests"
# Smaller tensors cross as plain bytes, which is quicker. Larger ones as arrays, without a copy.
_SMALL_BYTES = 1024
_SERVERS_PARAMETERS = frozenset(("binary_data_output", "priority", "timeout"))


class Request(NamedTuple):
    rows: int  # 1 for a model that has no batch axis.
    inputs: dict[str, Any]  # Arrays, or the fields of `Tensor`s.
    shapes: Hashable = None  # Only requests that are alike in this share a batch.
    id: str = ""
    parameters: dict[str, Any] | None = None
    outputs: list[str] | None = None

    def arrays(self) -> dict[str, Any]:
        return {name: _to_array(value) for name, value in self.inputs.items()}


class Requests(list[Request]):
    __slots__ = ()


class _RowsOfRequests(BatchContainer[Requests]):
    def rows(self, value: Requests, dim: int) -> int:
        return value[0].rows if len(value) == 1 else sum(request.rows for request in value)

    def signature(self, value: Requests, dim: int) -> Hashable:
        return value[0].shapes

    def merge(self, values: Sequence[Requests], dim: int) -> Requests:
        return Requests([request for value in values for request in value])

    def slice(self, value: Requests, start: int, stop: int, dim: int) -> Requests:
        (request,) = value  # Only a caller's own rows are ever cut.
        if stop - start >= request.rows:
            return Requests(value)
        # Copies, because a model may change its inputs, and a failed part may run again.
        inputs = {name: array[start:stop].copy() for name, array in request.arrays().items()}
        return Requests([request._replace(rows=stop - start, inputs=inputs)])


register_container(Requests, _RowsOfRequests())


class Packer:
    """Makes the method's arguments of a request that the protocol has checked."""

    def __init__(self, config: Config) -> None:
        self._has_rows = config["max_batch_size"] > 0
        self._ragged = {each["name"] for each in config["input"] if each["allow_ragged_batch"]}
        self._is_uniform = not any(
            each["optional"] or -1 in each["dims"] for each in config["input"]
        )

    def __call__(self, tensors: dict[str, Tensor], request: InferRequest) -> dict[str, Any]:
        inputs, rows, shapes = {}, 1, None
        for name, tensor in tensors.items():
            data = tensor.data
            if tensor.datatype == "BYTES":
                inputs[name] = ("BYTES", tensor.shape, data)
            elif type(data) is list or len(data) < _SMALL_BYTES:
                inputs[name] = (tensor.datatype, tensor.shape, bytes(tensor.to_buffer()))
            else:
                inputs[name] = tensor.to_array()
            if self._has_rows:
                rows = tensor.shape[0]
        if not self._is_uniform:
            shapes = frozenset(
                (name,) if name in self._ragged else (name, *tensor.shape[1:])
                for name, tensor in tensors.items()
            )
        if parameters := request.parameters:
            parameters = {k: v for k, v in parameters.items() if k not in _SERVERS_PARAMETERS}
        outputs = [each.name for each in request.outputs] if request.outputs else None
        one = Request(rows, inputs, shapes, request.id or "", parameters, outputs)
        return {ARGUMENT: Requests((one,))}


def to_rows(requests: Sequence[Request], answers: Sequence[Any]) -> list[Any]:
    """The method's result. Each answer is a request's arrays by name, or an exception."""
    rows: list[Any] = []
    for request, answer in zip(requests, answers, strict=True):
        if type(answer) is dict:
            answer = {
                name: Tensor.of(array) if array.nbytes < _SMALL_BYTES else array
                for name, array in answer.items()
            }
        rows.append(answer)
        if request.rows > 1:
            rows += [None] * (request.rows - 1)
    return rows


def to_outputs(rows: list[Any]) -> Mapping[str, Any]:
    """One request's outputs, joined if it ran in parts."""
    starts = [0] if len(rows) == 1 else [i for i, part in enumerate(rows) if part is not None]
    if len(starts) == 1:
        return rows[0]  # type: ignore[no-any-return]
    import numpy as np

    sizes = np.diff([*starts, len(rows)]).tolist()
    parts = [{name: _to_array(value) for name, value in rows[i].items()} for i in starts]
    for name in {name for part in parts for name in part}:
        shapes = [part[name].shape if name in part else () for part in parts]
        if shapes != [(size, *shapes[0][1:]) for size in sizes]:
            raise RowCountError(
                f"This request ran in parts of {sizes} rows, and their {name!r} cannot be joined: "
                f"the shapes are {shapes}. Send fewer rows at a time."
            )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _to_array(value: Any) -> Any:
    if type(value) in (tuple, list):
        return Tensor(*value).to_array()
    return value.to_array() if type(value) is Tensor else value
