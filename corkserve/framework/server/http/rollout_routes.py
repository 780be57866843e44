"""The routes under /corkserve/rollout. Each answers with the rollout's status."""

from __future__ import annotations

import asyncio
import importlib
from typing import Annotated, Any

import msgspec
from starlette.requests import Request

from corkserve.exceptions import CorkserveException, InvalidArgument
from corkserve.framework.rollouts import why_no_rollouts
from corkserve.framework.server.http.asgi import read_body
from corkserve.framework.server.request_path import RequestPath
from corkserve.framework.server.rollouts import CATALOG, Rollouts
from corkserve.observability.registry import read_registries
from corkserve.runners.pin_files import as_tags
from corkserve.runners.rollouts.messages import Promote, RollBack, Rollout, SetShare, Start

_Ratio = Annotated[float, msgspec.Meta(ge=0, le=1)]


class _Start(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a POST to /corkserve/rollout/start."""

    models: Annotated[list[str], msgspec.Meta(min_length=1)]
    share: _Ratio = 0.1
    max_error_rate: _Ratio = 0.05
    retry: bool = True
    load_timeout_s: Annotated[float, msgspec.Meta(gt=0)] = 600
    drain_timeout_s: Annotated[float, msgspec.Meta(gt=0)] = 3600


class _Share(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a POST to /corkserve/rollout/share."""

    share: _Ratio


async def answer(path: RequestPath, action: str, request: Request) -> dict[str, Any]:
    """`action` is the last part of the route."""
    if (rollouts := path.rollouts) is None:
        why = why_no_rollouts(path.application, path.deployment)
        raise CorkserveException(why or "A rollout needs `corkserve serve`.", error_code=409)
    body = await read_body(request.receive) or b"{}"
    if action == "start":
        asked = msgspec.json.decode(body, type=_Start, strict=False)
        versions = await asyncio.to_thread(_find_versions, asked.models)
        timeouts_s = asked.load_timeout_s, asked.drain_timeout_s
        rollout = await rollouts.send(
            Start(versions, asked.share, asked.max_error_rate, asked.retry, *timeouts_s)
        )
    elif action == "share":
        share = msgspec.json.decode(body, type=_Share, strict=False).share
        rollout = await rollouts.send(SetShare(_under_way(rollouts), share))
    elif action == "promote":
        number = _under_way(rollouts)
        if why := await rollouts.why_canary_is_not_ready():
            raise CorkserveException(f"The canary cannot be promoted yet. {why}", error_code=409)
        rollout = await rollouts.send(Promote(number))
    elif action == "rollback":
        rollout = await rollouts.send(RollBack(_under_way(rollouts), "That was asked for."))
    elif (last := rollouts.last) is None:
        return {"rollout": None}
    else:
        rollout = last
    folder = path.deployment.metrics_folder
    totals = await asyncio.to_thread(read_registries, folder, with_unnamed=True)
    status, detail = await rollouts.status(rollout, totals), rollout.detail
    if rollout.state == "serving" and (why := await rollouts.why_canary_is_not_ready()):
        detail = f"The canary gets no requests while it is not ready. {why}"
    elif rollout.state == "serving" and path.application.mounts:
        detail = "Mounted apps and commands stay on the stable side until a promotion."
    elif action == "promote" and not status.canary.latency_ms:  # Only successes are timed.
        detail = (
            "Warning: the canary had answered no request with success, so it may not work. "
            + _way_back(rollout)
        )
    changes = (f"{each.what()} {each.fix()}" for each in status.restart_changes)
    return {"rollout": status, "detail": "\n".join([detail, *changes]).strip()}


def _find_versions(tags: list[str]) -> dict[str, str]:
    catalog, versions = importlib.import_module(CATALOG), dict[str, str]()
    for tag in tags:
        folder = catalog.locate(tag)
        if versions.setdefault(folder.parent.name, folder.name) != folder.name:
            raise InvalidArgument(f"Name one version of {folder.parent.name}.")
    return versions


def _way_back(promoted: Rollout) -> str:
    return (
        f"To go back, run `corkserve rollout start {' '.join(as_tags(promoted.old_versions))} "
        "--share 100`, and then `corkserve rollout promote`."
    )


def _under_way(rollouts: Rollouts) -> int:
    if (last := rollouts.last) is not None and last.is_under_way:
        return last.number
    text = "No rollout is under way."
    if last is not None:
        text += f" Rollout {last.number} was {last.state}."
    if last is not None and last.state == "promoted":
        text += f" {_way_back(last)}"
    raise CorkserveException(text, error_code=409)
