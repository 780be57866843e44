"""A service's code submits tasks of its own or of a dependency straight to the store.

They are stored as a client would have sent them, so an API server runs them like any other.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import httpx

from corkserve.exceptions import StateException
from corkserve.framework.apidocs import RouteDoc, service_schema
from corkserve.framework.clients.arguments import build_payload
from corkserve.framework.clients.replies import Downloads, error_of, read_reply
from corkserve.framework.clients.route import RemoteRoute
from corkserve.framework.clients.tasks import AsyncTask, Task, TaskCalls
from corkserve.framework.server.tokens import NO_TENANT, Tenant
from corkserve.framework.services.coercion import coercer
from corkserve.framework.tasks.actions import TaskActions
from corkserve.framework.tasks.database import Database
from corkserve.framework.tasks.records import Message, StoredRequest, owner_of
from corkserve.framework.tasks.store import NewTask, TaskStore
from corkserve.runners.deployment import Deployment
from corkserve.runners.worker.batch import current_batch
from corkserve.runners.worker.current import CurrentWorker


class WorkerTasks:
    """One method's tasks. They belong to the tenant of the request that is being served."""

    def __init__(self, deployment: Deployment, runner_name: str, method: Any) -> None:
        name = f"{runner_name}.{method.name}"
        settings = deployment.settings.server.tasks
        is_apart = deployment.hosted or deployment.is_on_ray
        if settings.url is None or (is_apart and not settings.url.startswith("postgres")):
            raise StateException(
                f"To submit {name} from a worker on another host, set api_server.tasks.url to a "
                "PostgreSQL database on every host.",
                error_code=500,
            )
        self._actions = TaskActions(TaskStore(Database(settings.url), settings, [name]), name)
        self._codec = codec = method.make_codec()
        self._restore = coercer(method.signature.output, f"The result of {method.label}")
        described = service_schema("", None, [RouteDoc(method.name, "/", None, False, codec)])
        self._route = RemoteRoute(described["routes"][0])

    def calls(self, is_async: bool) -> TaskCalls:
        if is_async:
            return TaskCalls(self._submit_async, lambda id: AsyncTask(id, self._ask_async))
        return TaskCalls(self._submit, lambda id: Task(id, self._ask))

    def _submit(self, /, *args: Any, **kwargs: Any) -> Task:
        return Task(self._add(self._new_task(args, kwargs)), self._ask)

    def _submit_async(self, /, *args: Any, **kwargs: Any) -> Any:
        task = self._new_task(args, kwargs)  # Now, since the caller may reuse its buffers.

        async def add() -> AsyncTask:
            return AsyncTask(await asyncio.to_thread(self._add, task), self._ask_async)

        return add()

    def _new_task(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NewTask:
        request = httpx.Request("POST", "/", **build_payload(self._route, args, kwargs))
        headers = {name.lower(): value for name, value in request.headers.raw}
        headers[b"accept"], body, tenant = self._route.accept, request.read(), _tenant()
        self._codec.decode(body, headers)
        stored = StoredRequest.of(headers, tenant, None)
        return NewTask.of(owner_of(tenant), Message.of_request(stored, body))

    def _add(self, task: NewTask) -> str:
        self._actions.submit_one(task)
        return task.id

    def _ask(self, action: str, task_id: str) -> Any:
        actions, owner = self._actions, owner_of(_tenant())
        if action != "get":
            ask: Callable[[str, str], Any] = getattr(actions, action)
            return ask(owner, task_id)
        status, content_type, body, headers = actions.response(owner, task_id)
        headers = [(b"content-type", content_type), *headers]
        response = httpx.Response(status, headers=headers, content=bytes(body))
        if response.is_error:
            raise error_of(response)
        result = read_reply(response, self._route.output, _downloads())
        return result if self._restore is None else self._restore(result)

    async def _ask_async(self, action: str, task_id: str) -> Any:
        return await asyncio.to_thread(self._ask, action, task_id)


_made: WeakKeyDictionary[CurrentWorker, dict[tuple[str, str], WorkerTasks]] = WeakKeyDictionary()
_downloads_of_process = Downloads()


def tasks_of(worker: CurrentWorker, runner_name: str, method: Any) -> WorkerTasks:
    made, key = _made.setdefault(worker, {}), (runner_name, method.name)
    if key not in made:
        made[key] = WorkerTasks(worker.deployment, runner_name, method)
    return made[key]


def _downloads() -> Downloads:
    """A file that is read during a request is removed with that request's."""
    batch = current_batch.get()
    return _downloads_of_process if batch is None else Downloads(batch.temp_folder.folder)


def _tenant() -> Tenant:
    """A batchable method serves many tenants at once, and so acts for none."""
    batch = current_batch.get()
    return NO_TENANT if batch is None or batch.method.layout else Tenant(*batch.tenant)
