"""What the server says about itself and its models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from corkserve._version import __version__
from corkserve.configuration.settings import BatchingSettings
from corkserve.framework.v2.model import Model, TensorSpec

SERVER = {
    "name": "corkserve",
    "version": __version__,
    "extensions": [
        *("binary_tensor_data", "classification", "model_configuration", "model_repository"),
        *("parameters", "schedule_policy", "statistics"),
    ],
}


def model_metadata(model: Model, versions: Sequence[Model]) -> dict[str, Any]:
    def describe(spec: TensorSpec) -> dict[str, Any]:
        tensor = {"name": spec.name, "datatype": spec.datatype, "shape": spec.shape}
        return {**tensor, "optional": True} if spec.is_optional else tensor

    return {
        "name": model.name,
        "versions": [each.version for each in versions],
        "platform": model.platform,
        "inputs": [*map(describe, model.inputs)],
        "outputs": [*map(describe, model.outputs)],
    }


def model_config(model: Model, batching: BatchingSettings) -> Mapping[str, Any]:
    """The model's own, or the parts of Triton's ModelConfig that its clients read."""
    if model.config is not None:
        return model.config

    def describe(spec: TensorSpec) -> dict[str, Any]:
        datatype = "STRING" if spec.datatype == "BYTES" else spec.datatype
        dims = spec.shape[1:] if model.max_batch_size else spec.shape
        return {"name": spec.name, "data_type": f"TYPE_{datatype}", "dims": dims}

    config = {
        "name": model.name,
        "platform": model.platform,
        "backend": model.platform,
        "max_batch_size": model.max_batch_size and batching.max_batch_size,
        "input": [{**describe(spec), "optional": spec.is_optional} for spec in model.inputs],
        "output": [*map(describe, model.outputs)],
    }
    if model.max_batch_size and batching.enabled:
        options = batching.strategy_options
        config["dynamic_batching"] = {
            "preferred_batch_size": list(options.get("preferred_batch_sizes", ())),
            "max_queue_delay_microseconds": round(options.get("max_wait_ms", 0) * 1000),
        }
    return config
