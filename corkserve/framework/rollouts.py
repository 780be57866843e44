"""Which servers can have rollouts."""

from __future__ import annotations

from corkserve.configuration.bundled import served_bundle
from corkserve.framework.application import Application
from corkserve.runners.deployment import Deployment


def why_no_rollouts(application: Application, deployment: Deployment) -> str | None:
    """The reason, and what to do instead."""
    if served_bundle().name:
        return (
            "This server runs a bundle, whose model versions are fixed. Build another bundle, and "
            "move requests to a server that runs it."
        )
    if application.has_model_control or (application.models and not application.routes):
        return (
            "A Triton repository has no rollouts. Add a version folder, and load it with "
            "--model-control-mode explicit or poll."
        )
    if deployment.is_on_ray:
        return (
            "There are no rollouts on Ray. Start a second server on the new version, and move "
            "requests to it in your load balancer."
        )
    if deployment.hosted or deployment.remotes:
        return (
            "A rollout needs all workers on one host, and this service has runner servers. Replace "
            "those one at a time, or let Kubernetes do so."
        )
    if deployment.settings.server.admin_token is None:
        return "A rollout needs a server that has api_server.admin_token."
    return None
