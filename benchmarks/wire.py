"""How each server is asked about one row, in its fastest encoding, and how its answer is read."""

import base64
import io
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corkserve.tuning.load import Payload

Input = str | NDArray[np.float32]


def encode(server: str, row: Input) -> Payload:
    if server == "mosec":
        body = row.encode() if isinstance(row, str) else row.tobytes()
        return Payload("/inference", body, {"Content-Type": "application/octet-stream"})
    if server == "triton":
        return _encode_for_triton(row)
    if server == "litserve":
        text = row if isinstance(row, str) else base64.b64encode(row.tobytes()).decode()
        return Payload("/predict", _json({"row": text}))
    if isinstance(row, str):
        return Payload("/predict", _json({"rows": [row]}))
    if server == "bentoml":  # It takes an array from a client only as JSON.
        return Payload("/predict", _json({"rows": [row.tolist()]}))
    file = io.BytesIO()
    np.save(file, row[np.newaxis])
    headers = {"Content-Type": "application/x-npy", "Accept": "application/json"}
    return Payload("/predict", file.getvalue(), headers)


def decode(server: str, model: str, body: bytes) -> Any:
    """The one answer in a reply: a string, or a list of numbers."""
    is_text = model not in ("tensor", "text", "resnet")
    if server == "mosec":
        return body.decode() if is_text else np.frombuffer(body, np.float32).tolist()
    reply = json.loads(body)
    if server == "triton":
        data = reply["outputs"][0]["data"]
        reply = data if is_text else [data]
    (answer,) = reply
    return answer


def _encode_for_triton(row: Input) -> Payload:
    path = "/v2/models/model/infer"
    if isinstance(row, str):
        tensor = {"name": "rows", "shape": [1, 1], "datatype": "BYTES", "data": [row]}
        return Payload(path, _json({"inputs": [tensor]}))
    binary = {"parameters": {"binary_data_size": row.nbytes}}
    head = _json(
        {"inputs": [{"name": "rows", "shape": [1, *row.shape], "datatype": "FP32", **binary}]}
    )
    return Payload(path, head + row.tobytes(), {"Inference-Header-Content-Length": str(len(head))})


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
