"""What a starting server says about its methods."""

from __future__ import annotations

from corkserve.configuration.settings import STEP_SETTINGS, RunnerSettings
from corkserve.framework.alias import hook
from corkserve.framework.application import Application
from corkserve.runners.deployment import Deployment, is_for_steps
from corkserve.runners.description import MethodDescription


def summary(application: Application, deployment: Deployment) -> list[str]:
    paths = {(application.entry.name, route.method): route.path for route in application.routes}
    for model in application.models:
        paths[model.runner, model.method] = (
            f"/v2/models/{model.name}/versions/{model.version}/infer"
        )
    if deployment.hosted:
        paths.clear()
    lines = [hook.NOTICE] if hook.is_aliased() else []
    for runner in (each for each in application.runners if deployment.reaches(each.name)):
        addresses = deployment.remotes.get(runner.name)
        lines.append(f"{runner.name}: {_workers(runner.name, deployment)}")
        settings = deployment.settings.runners[runner.name]
        for name in settings.methods:
            label = f"POST {path}" if (path := paths.get((runner.name, name))) else name
            if not addresses:
                lines.append(f"  {label}: {_batching(runner.methods[name], settings)}")
            elif path:  # Its runner servers' settings are the ones that count.
                lines.append(f"  {label}")
    for model in () if deployment.hosted else application.models:
        if model.steps:
            names = ", ".join(step.model.name for step in model.steps)
            lines += [f"{model.runner}: an ensemble of {names}"]
            lines += [f"  POST {paths[model.runner, model.method]}"]
    if application.openai_routes and not deployment.hosted:
        posts = ", ".join(route.path for route in application.openai_routes)
        lines.append(f"OpenAI's protocol, for the model {application.openai_models[0]}: {posts}")
    return lines


def _workers(name: str, deployment: Deployment) -> str:
    if name in deployment.remotes:
        return f"at {', '.join(map(str, deployment.remotes[name]))}"
    count = "on Ray," if deployment.is_on_ray else f"workers={deployment.workers[name]}"
    return f"{count} threads={deployment.threads[name]}"


def _batching(method: MethodDescription, settings: RunnerSettings) -> str:
    batching = settings.methods[method.name]
    if batching.max_sequences:
        return f"max_sequences={batching.max_sequences} max_latency_ms={batching.max_latency_ms:g}"
    if method.layout is None:
        return "not batchable"
    if not batching.enabled:
        return "batching is off (batching.enabled)"
    dims = method.layout.input_dim, method.layout.output_dim
    at_once = batching.max_concurrent_batches
    shown = {
        "max_batch_size": batching.max_batch_size,
        "max_latency_ms": f"{batching.max_latency_ms:g}",
        "max_concurrent_batches": None if at_once == 1 else at_once,
        "batch_dim": dims[0] if dims[0] == dims[1] else dims,
        "strategy": getattr(batching.strategy, "__name__", batching.strategy),
        **batching.strategy_options,
        "buckets": list(batching.buckets) or None,
        "max_batch_cost": batching.max_batch_cost,
        "max_queue_size": batching.max_queue_size,
    }
    if is_for_steps(method, settings):
        shown = {key: value for key, value in shown.items() if key in (*STEP_SETTINGS, "batch_dim")}
    return " ".join(f"{key}={value}" for key, value in shown.items() if value is not None)
