"""Makes a runner and a v2 model of each version in a repository."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any

import msgspec

from corkserve.adapters.triton import instance_groups, requests, scripting, sequence_batching
from corkserve.adapters.triton.records import Config, ModelVersion, is_decoupled, wire_datatype
from corkserve.adapters.triton.repository import read_once
from corkserve.adapters.triton.scripting import CALL_BACK
from corkserve.adapters.triton.strategies import batching_of
from corkserve.framework import probes
from corkserve.framework.application import Application
from corkserve.framework.v2.model import Model, TensorSpec
from corkserve.runners import loaded_models
from corkserve.runners.description import MethodDescription, RowLayout, RunnerDescription
from corkserve.runners.worker.current import current_worker

_METHOD = "infer"


def load_application(folder: Path) -> Application:
    repository = read_once(folder)
    taken = {version.name for version in repository.versions}
    named = [(version, runner_name_of(version, taken)) for version in repository.versions]
    return application_of(named, name=folder.name, notices=repository.notices)


def application_of(
    named: Sequence[tuple[ModelVersion, str]], entry: RunnerDescription | None = None, **fields: Any
) -> Application:
    """Each version comes with its runner's name. Raises for an ensemble that cannot run."""
    models = [_model(version, name) for version, name in named]
    if any(version.backend == "ensemble" for version, _ in named):
        from corkserve.adapters.triton import ensembles

        models = ensembles.link(models)

    peers = [_runner(each, name, lambda: application) for each, name in named if each.devices]
    entry = entry or peers.pop(0)
    application: Application = Application(entry, (), peers=peers, models=models, **fields)
    return application


def runner_name_of(version: ModelVersion, model_names: set[str]) -> str:
    if version.is_highest:
        return version.name
    name = f"{version.name}_v{version.version}"
    while name in model_names:  # `resnet_v1` is a usual name for a model, too.
        name += "_"
    return name


def _runner(
    version: ModelVersion, name: str, whole: Callable[[], Application]
) -> RunnerDescription:
    method = MethodDescription(
        _METHOD,
        attrgetter("infer"),
        is_decoupled=is_decoupled(version.config),
        stateful=sequence_batching.rules_of(version.config),
        layout=RowLayout(("rows",), splits_only_oversize=True),
        batching=batching_of(version),
        route=f"/v2/models/{version.name}/infer",
        labels=_labels(version),
    )
    methods = {_METHOD: method}
    if version.backend == "python" and method.stateful is None:
        methods[CALL_BACK] = MethodDescription(
            CALL_BACK, attrgetter("call_back"), is_internal=True, is_decoupled=method.is_decoupled
        )
    workers = {"workers": len(version.devices)}
    # All up to the highest, so that a worker's devices have the numbers that its config gives them.
    gpus = max((each.index + 1 for each in version.devices if each.kind == "GPU"), default=0)
    defaults = {"resources": {"gpu": list(range(gpus))}} if gpus else {}
    runner = RunnerDescription(
        name,
        functools.partial(_load, version, whole),
        methods,
        config=workers if version.is_count_written else {},
        defaults=defaults if version.is_count_written else defaults | workers,
        kind="runner",
        on_startup=[methodcaller("warm_up")],
        on_shutdown=[methodcaller("close"), lambda _: scripting.disconnect()],
        calls_peers=version.calls_models,
    )
    hooks = {probes.IS_READY: methodcaller("is_ready")} if version.has_ready_hook else {}
    return probes.with_probes(runner, hooks)


def _load(version: ModelVersion, whole: Callable[[], Application]) -> Any:
    from corkserve.adapters.triton.instance import Instance

    worker = current_worker()
    index = worker.index - 1 if worker else 0
    device = version.devices[index % len(version.devices)]
    if worker and worker.deployment.is_on_ray:  # Ray shows a worker only the GPU that it was given.
        device = msgspec.structs.replace(device, index=0)
    instance_groups.check_present(device)
    scripting.allow_calls(whole())
    loaded_models.add(f"{version.name}:{version.version}")
    return Instance(version, device)


def _model(version: ModelVersion, runner: str) -> Model:
    config = version.config
    batch_axis = (-1,) if config["max_batch_size"] else ()
    is_cached = config.get("response_cache", {}).get("enable")

    def spec(tensor: Config, **fields: Any) -> TensorSpec:
        shape = (*batch_axis, *tensor["dims"])
        return TensorSpec(tensor["name"], wire_datatype(tensor["data_type"]), shape, **fields)

    return Model(
        name=version.name,
        version=version.version,
        runner=runner,
        method=_METHOD,
        inputs=[spec(each, is_optional=each["optional"]) for each in config["input"]],
        outputs=[spec(o, labels=version.labels.get(o["name"], ())) for o in config["output"]],
        platform=config["platform"] or config["backend"],
        max_batch_size=config["max_batch_size"],
        config=config,
        is_decoupled=is_decoupled(config),
        to_arguments=requests.Packer(config),
        to_outputs=requests.to_outputs,
        is_timeout_queue_only=True,
        plainness=(True, True),
        contents_of=requests.contents_of if is_cached else None,
        labels=_labels(version),
    )


def _labels(version: ModelVersion) -> dict[str, str]:
    return {"model": version.name, "version": version.version}
