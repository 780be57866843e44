"""The parts of Triton's configuration that corkserve refuses, and those that it can do without."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from corkserve.adapters.triton.records import Backend
from corkserve.adapters.triton.schema import Message
from corkserve.exceptions import UnsupportedFeature

# Each back end's platform, and the usual name of its model file.
BACKENDS: dict[Backend, tuple[str, str]] = {
    "onnxruntime": ("onnxruntime_onnx", "model.onnx"),
    "pytorch": ("pytorch_libtorch", "model.pt"),
    "python": ("", "model.py"),
}
_PARAMETERS = {
    "onnxruntime": (
        "intra_op_thread_count",
        "inter_op_thread_count",
        "execution_mode",
        "enable_mem_arena",
        "enable_mem_pattern",
    ),
    "pytorch": (
        "INFERENCE_MODE",
        "DISABLE_OPTIMIZED_EXECUTION",
        "INTRA_OP_THREAD_COUNT",
        "INTER_OP_THREAD_COUNT",
    ),
}
# A Python model's other parameters are its own to read.
_PYTHON_BACKEND_PARAMETERS = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
_IGNORED = ("runtime", "cc_model_filenames", "metric_tags", "response_cache", "model_metrics")
_IGNORED_IN_GROUP = ("passive", "profile", "host_policy", "rate_limiter", "secondary_devices")

TENSORRT = "TensorRT is not supported. Serve the ONNX model that the engine was built from."


def refuse_unsupported(config: Message, where: Path | None) -> None:
    if problem := next(_unsupported(config), None):
        raise UnsupportedFeature(f"{where}: {problem}" if where else problem)


def _unsupported(config: Message) -> Iterator[str]:
    if config.platform == "ensemble" or config.HasField("ensemble_scheduling"):
        yield (
            "Ensembles (ensemble_scheduling) are not supported. Chain the steps in one Python "
            "model, or with corkserve.depends."
        )
    if config.platform == "tensorrt_plan" or config.backend == "tensorrt":
        yield TENSORRT
    if config.HasField("sequence_batching"):
        yield "Sequence batching (sequence_batching) is not supported. Pass the state as tensors."
    if config.model_transaction_policy.decoupled:
        yield (
            "Decoupled models (model_transaction_policy) are not supported. To stream, write a "
            "generator method in a corkserve service."
        )
    choices = "Use ONNX Runtime, TorchScript or a Python model."
    if config.backend not in ("", *BACKENDS):
        yield f"The backend {config.backend!r} is not supported. {choices}"
    is_known = config.platform in (platform for platform, _ in BACKENDS.values())
    if not is_known and config.backend != "python":
        yield f"The platform {config.platform!r} is not supported. {choices}"
    for name in ("batch_input", "batch_output"):
        if getattr(config, name):
            yield f"{name} is not supported. A Python model gets each request's own shapes."
    if config.model_repository_agents.agents:
        yield "model_repository_agents are not supported. Prepare the files before serving."
    if config.model_operations.op_library_filename:
        yield "model_operations is not supported. Load the operators in a Python model."
    for tensor in (*config.input, *config.output):
        for name in ("is_shape_tensor", "is_non_linear_format_io"):
            if getattr(tensor, name):
                yield f"{name} on {tensor.name!r} is for TensorRT, which is not supported."


def notice_of_ignored(config: Message, backend: Backend, where: Path) -> str | None:
    """One line about all the fields that were written and change nothing here."""
    names = [name for name in _written(config) if name in _IGNORED]
    names += [
        f"optimization.{name}"
        for name in _written(config.optimization)
        if (name, backend) != ("graph", "onnxruntime")
    ]
    for group in config.instance_group:
        names += [f"instance_group.{name}" for name in _written(group) if name in _IGNORED_IN_GROUP]
    for key in sorted(config.parameters):
        is_python = backend == "python"
        if key in _PYTHON_BACKEND_PARAMETERS if is_python else key not in _PARAMETERS[backend]:
            names.append(f"parameters.{key}")
    listed = ", ".join(dict.fromkeys(names))
    return f"{where}: these fields are accepted but have no effect: {listed}." if names else None


def _written(message: Message) -> list[str]:
    return [field.name for field, _ in message.ListFields()]
