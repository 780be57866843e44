"""The requests that `model_warmup` describes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from corkserve.adapters.triton.records import Config, ModelVersion, wire_datatype
from corkserve.adapters.triton.requests import Request
from corkserve.exceptions import ConfigurationError
from corkserve.framework.v2.reading import read_binary_tensor
from corkserve.framework.v2.tensor import ITEM_BYTES, Tensor


def samples(version: ModelVersion) -> Iterator[tuple[str, list[Request]]]:
    """Each batch to run, with the name of its sample."""
    rows = [1] if version.config["max_batch_size"] else []
    for sample in version.config["model_warmup"]:
        if not sample["batch_size"]:
            continue
        row = {
            name: _array(given, rows + given["dims"], Path(version.folder, "warmup"))
            for name, given in sample["inputs"].items()
        }
        for _ in range(max(1, sample["count"])):
            copies = (
                {name: a.copy() for name, a in row.items()} for _ in range(sample["batch_size"])
            )
            yield sample["name"], [Request(1, inputs) for inputs in copies]


def _array(given: Config, shape: list[int], folder: Path) -> Any:
    datatype, count = wire_datatype(given["data_type"]), math.prod(shape)
    if "input_data_file" in given:
        path = folder / given["input_data_file"]
        try:
            data = path.read_bytes()
            if datatype != "BYTES":  # Triton takes a longer file, too.
                data = data[: count * ITEM_BYTES[datatype]]
            return read_binary_tensor(datatype, shape, memoryview(data)).to_array()
        except (OSError, ValueError) as error:
            raise ConfigurationError(
                f"The warm-up data in {path} cannot be used: {error}."
            ) from None
    zeros = Tensor(datatype, shape, [b"" if datatype == "BYTES" else 0] * count).to_array()
    if "random_data" not in given or datatype == "BYTES":
        return zeros
    # From 0 to 1, and not random bits, which would hold NaNs and indices beyond any table.
    values = np.random.default_rng(0).random(shape)
    return (values if zeros.dtype.kind == "f" else values.round()).astype(zeros.dtype)
