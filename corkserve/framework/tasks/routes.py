"""The five routes of each method that is a task. Their paths and bodies are BentoML's."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from corkserve.configuration.conventions import conventions
from corkserve.exceptions import InvalidArgument, NotFound, Overloaded
from corkserve.framework.codecs import base
from corkserve.framework.codecs.errors import error_response
from corkserve.framework.server.compression import decompress
from corkserve.framework.server.http.asgi import ClientLeft, read_body, tenant_of
from corkserve.framework.server.request_path import RequestPath
from corkserve.framework.tasks.actions import TaskActions
from corkserve.framework.tasks.feeder import Feeder
from corkserve.framework.tasks.group_commit import GroupCommit
from corkserve.framework.tasks.queue import TaskQueue
from corkserve.framework.tasks.records import Message, StoredRequest, owner_of
from corkserve.framework.tasks.store import CANCELED, NewTask
from corkserve.observability.metrics import CLIENT_LEFT


def task_routes(feeder: Feeder, path: RequestPath) -> list[Route]:
    routes, application = [], path.application
    for route in application.routes:
        if route.is_task:
            queue = feeder.queues[f"{application.entry.name}.{route.method}"]
            own = TaskRoutes(queue, feeder, path)
            for action, (verb, at) in route.task_paths.items():
                answer = own.submit if action == "submit" else own.by_id(getattr(own, action))
                routes.append(Route(at, functools.partial(_with_errors, answer), methods=[verb]))
    return routes


class TaskRoutes:
    """One method's routes."""

    def __init__(self, queue: TaskQueue, feeder: Feeder, path: RequestPath) -> None:
        self._queue = queue
        self._feeder = feeder
        self._path = path
        self._refuses_invalid = not conventions().accepts_invalid_tasks
        self._actions = TaskActions(feeder.store, queue.name)
        self._commits: GroupCommit[NewTask, bool] = GroupCommit(
            functools.partial(feeder.write, self._actions.submit)
        )

    async def submit(self, request: Request) -> Response:
        endpoint, headers = self._queue.endpoint, dict(request.scope["headers"])
        tenant = tenant_of(request.scope, headers, self._path.tokens)
        body = await read_body(request.receive)
        if encoding := headers.pop(b"content-encoding", None):
            body = await decompress(body, encoding, self._path.tracker)
        stored = StoredRequest.of(
            headers, tenant, request.scope if endpoint.wants_request else None
        )
        task = NewTask.of(owner_of(tenant), Message.of_request(stored, bytes(body)))
        if self._refuses_invalid:  # While its caller waits.
            endpoint.codec.decode(body, headers)
        had_room = await self._commits.add(task, len(task.request.body))
        return self._acknowledge(self._actions.receipt(task, had_room))

    def by_id(
        self, route: Callable[[str, str], Awaitable[Response]]
    ) -> Callable[[Request], Awaitable[Response]]:
        """Gives `route` the owner and the id. Its 4xx errors are an object, and not a list."""

        async def answer(request: Request) -> Response:
            if (task_id := request.query_params.get("task_id")) is None:
                return JSONResponse({"error": "task_id is required"}, 400)
            tenant = tenant_of(request.scope, dict(request.scope["headers"]), self._path.tokens)
            try:
                return await route(owner_of(tenant), task_id)
            except (InvalidArgument, NotFound) as error:
                return JSONResponse({"error": error.message}, error.error_code)

        return answer

    async def status(self, owner: str, task_id: str) -> Response:
        return JSONResponse(await self._feeder.read(self._actions.status, owner, task_id))

    async def get(self, owner: str, task_id: str) -> Response:
        return _as_starlette(await self._feeder.read(self._actions.response, owner, task_id))

    async def retry(self, owner: str, task_id: str) -> Response:
        # No limit counts the body that it copies, so the writer reads it, and holds one at a time.
        return self._acknowledge(await self._feeder.write(self._actions.retry, owner, task_id))

    async def cancel(self, owner: str, task_id: str) -> Response:
        if await self._feeder.write(self._actions.cancel, owner, task_id):
            self._queue.ended[CANCELED][0] += 1
            self._queue.cancel(task_id)  # If another server has it, that finds out by its lease.
            self._feeder.wake()
        return await self.status(owner, task_id)

    def _acknowledge(self, receipt: dict[str, Any]) -> Response:
        self._queue.submitted[0] += 1
        self._feeder.wake()
        return JSONResponse(receipt)


async def _with_errors(
    route: Callable[[Request], Awaitable[Response]], request: Request
) -> Response:
    try:
        return await route(request)
    except ClientLeft:
        return Response(status_code=CLIENT_LEFT)
    except Exception as error:
        response = error_response(error)
        if response[0] >= 500 and not isinstance(error, Overloaded):
            raise  # The router logs it.
        return _as_starlette(response)


def _as_starlette(response: base.Response) -> Response:
    status, content_type, body, headers = response
    converted = Response(bytes(body), status)
    converted.raw_headers += [(b"content-type", content_type)] * bool(content_type) + [*headers]
    return converted
