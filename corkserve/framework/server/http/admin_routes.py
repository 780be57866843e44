"""The routes for operators: the status page, live changes, profiles and rollouts."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from corkserve.configuration.settings import SEQUENCE_SETTINGS, STEP_SETTINGS
from corkserve.dispatcher import CorkDispatcher
from corkserve.exceptions import ConfigurationError, CorkserveException, InvalidArgument, NotFound
from corkserve.framework import snapshots
from corkserve.framework.server.http.asgi import ClientLeft, read_body
from corkserve.framework.server.request_path import RequestPath
from corkserve.framework.server.status import WORKER_TIMEOUT_S, take_snapshot, worker_count
from corkserve.framework.server.tokens import Unauthorized, check_admin
from corkserve.observability.logs import log
from corkserve.observability.snapshot import MethodStatus
from corkserve.runners import discovery, runtime_overrides
from corkserve.runners.client.control import ask, ask_all
from corkserve.runners.deployment import batch_policy

T = TypeVar("T")
_Handler = Callable[[Request], Awaitable[Response]]

# A mounted app that has one of these paths keeps it. Both are also served under /corkserve.
SHORT_PATHS = ("/status", "/status.json")
_ROLLOUT_ACTIONS = dict.fromkeys(("start", "share", "promote", "rollback"), "POST") | {
    "status": "GET"
}
_NO_STORE = {"cache-control": "no-store"}


class _BatchingChange(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a POST to /corkserve/batching."""

    batching: dict[str, Any]
    method: str | None = None


class _ProfileRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a POST to /corkserve/profile."""

    method: str | None = None
    batches: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 10
    timeout_s: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 60


class AdminRoutes:
    """Serves the status page, and changes or profiles a method for whoever has the admin token."""

    def __init__(self, path: RequestPath) -> None:
        self._path = path
        self._pools = path.pools

    def routes(self) -> list[Route]:
        routes = []
        for prefix in dict.fromkeys(("", self._path.application.path_prefix)):
            for folder in (prefix, f"{prefix}/corkserve"):
                root = "./" if folder == prefix else "../"
                routes.append(Route(f"{folder}/status", functools.partial(self._page, root)))
                routes.append(Route(f"{folder}/status.json", self._status))
            for name, handler in (("batching", self._change), ("profile", self._profile)):
                guarded = functools.partial(self._as_admin, handler)
                routes.append(Route(f"{prefix}/corkserve/{name}", guarded, methods=["POST"]))
            for action, method in _ROLLOUT_ACTIONS.items():
                guarded = functools.partial(self._as_admin, functools.partial(self._roll, action))
                routes.append(
                    Route(f"{prefix}/corkserve/rollout/{action}", guarded, methods=[method])
                )
        return routes

    async def _page(self, root: str, _request: Request) -> Response:
        from corkserve.observability.status import status_page

        html, policy = status_page(root)
        return HTMLResponse(html, headers={"content-security-policy": policy})

    async def _status(self, _request: Request) -> Response:
        return _json(await take_snapshot(self._path))

    async def _as_admin(self, handler: _Handler, request: Request) -> Response:
        token = self._path.deployment.settings.server.admin_token
        if token is None:
            text = (
                "This server cannot be changed or profiled: it has no api_server.admin_token. "
                "Start it with CORKSERVE_CONFIG_OPTIONS=api_server.admin_token=SECRET in its "
                "environment. Only the commands that call it read CORKSERVE_ADMIN_TOKEN."
            )
            return _json({"error": text}, 403)
        try:
            check_admin(token, dict(request.headers.raw))
        except Unauthorized as error:
            response = _json({"error": error.message}, 401)
            response.headers["www-authenticate"] = "Bearer"
            return response
        try:
            return await handler(request)
        except ClientLeft:
            return Response(status_code=400)
        except (ConfigurationError, msgspec.DecodeError) as error:
            return _json({"error": str(error)}, 400)
        except CorkserveException as error:
            return _json({"error": str(error)}, error.error_code)

    async def _roll(self, action: str, request: Request) -> Response:
        from corkserve.framework.server.http import rollout_routes

        return _json(await rollout_routes.answer(self._path, action, request))

    async def _change(self, request: Request) -> Response:
        from corkserve.configuration.changes import change_batching

        change = await _read(request, _BatchingChange)
        keys = [key.removeprefix("batching.") for key in change.batching]
        found = self._find(change.method, lambda each: all(_heeds(each, key) for key in keys))
        deployment = self._path.deployment
        runner = self._path.application.runner(found.runner)
        if runner.name in deployment.remotes:
            raise CorkserveException(
                f"{runner.name} runs in runner servers, which have settings of their own. Send "
                "the change to each of them.",
                error_code=409,
            )
        with runtime_overrides.changing(deployment):
            settings = runtime_overrides.live_settings(deployment, runner.name)
            old = settings.methods[found.method]
            new = change_batching(runner.name, found.method, old, change.batching)
            settings = dataclasses.replace(settings, methods={found.method: new})
            threads = deployment.threads[runner.name]
            CorkDispatcher(batch_policy(runner.methods[found.method], settings, threads))  # Checks.
            runtime_overrides.save(deployment, runner.name, found.method, new)
        pool = self._pools[runner.name]
        pool.apply_overrides()
        if deployment.is_on_ray:
            await asyncio.sleep(discovery.SPREAD_S)
        confirmed = await ask_all(pool.connections, "changes", WORKER_TIMEOUT_S)
        now = self._find(found.name).batching
        changed = {k: [found.batching[k], now[k]] for k in now if vars(old)[k] != vars(new)[k]}
        for key, (before, after) in changed.items():
            log.info("%s: %s was changed from %s to %s.", found.name, key, before, after)
        answer = {"method": found.name, "changed": changed, "batching": now}
        if ignored := [key for key in changed if found.is_step and not _heeds(found, key)]:
            answer["notes"] = [
                f"{key} has no effect on steps, which are never refused, held back or run again."
                for key in ignored
            ]
        workers = worker_count(self._path, runner.name)
        return _json({**answer, "workers": workers, "workers_confirmed": len(confirmed)})

    async def _profile(self, request: Request) -> Response:
        asked = await _read(request, _ProfileRequest)
        found = self._find(asked.method, lambda each: each.is_batched)
        if found.is_stream:
            advice = " Name a method that it calls for its steps." if found.max_sequences else ""
            raise InvalidArgument(f"{found.name} streams, and streams cannot be profiled.{advice}")
        arguments = {"method": found.method, "batches": asked.batches, "timeout_s": asked.timeout_s}
        # Traffic may go to any of the workers, so all record, and the first profile is used.
        tasks = [
            asyncio.ensure_future(ask(each, "profile", asked.timeout_s + 10, **arguments))
            for each in self._pools[found.runner].connections
        ]
        try:
            for answer in asyncio.as_completed(tasks):
                try:
                    count, trace = await answer
                except asyncio.TimeoutError:
                    continue
                if count:
                    headers = {"x-batches": str(count), **_NO_STORE}
                    return Response(trace, headers=headers, media_type="application/json")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        text = f"{found.name} ran no batch in {asked.timeout_s:g} s. Send it requests meanwhile."
        raise CorkserveException(text, error_code=409)

    def _find(
        self, name: str | None, fits: Callable[[MethodStatus], bool] = lambda _: True
    ) -> MethodStatus:
        """Find by "Runner.method" or either half. With no name, find the only one that fits."""
        methods = snapshots.describe(self._path.application, self._path.deployment).methods
        if name is None:
            tunable = [each for each in methods if each.is_batched or each.max_sequences]
            found = list(filter(fits, tunable)) or tunable or methods
        else:
            found = [each for each in methods if name in (each.name, each.runner, each.method)]
        if len(found) == 1:
            return found[0]
        names = ", ".join(each.name for each in found or methods)
        if found:
            raise InvalidArgument(f"Name one method of: {names}.")
        raise NotFound(f"There is no such method. The methods are: {names}.")


def _heeds(method: MethodStatus, key: str) -> bool:
    """Whether that batching setting has any effect on the method's usual requests."""
    name = key.partition(".")[0]
    if method.max_sequences:
        return name in SEQUENCE_SETTINGS
    return name in STEP_SETTINGS if method.is_step else name != "max_sequences"


async def _read(request: Request, kind: type[T]) -> T:
    body = await read_body(request.receive)
    return msgspec.json.decode(body or b"{}", type=kind)


def _json(value: Any, status: int = 200) -> Response:
    # A strategy's options may be any objects.
    body = msgspec.json.encode(value, enc_hook=repr)
    return Response(body, status, _NO_STORE, "application/json")
