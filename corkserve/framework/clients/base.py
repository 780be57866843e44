"""What the sync and the async client share: everything that does not wait for I/O."""

from __future__ import annotations

import copy
import functools
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import httpx
from typing_extensions import Self

from corkserve._version import __version__
from corkserve.exceptions import NotFound, Overloaded, ServiceUnavailable
from corkserve.framework.clients.arguments import build_payload
from corkserve.framework.clients.replies import Downloads, error_of, read_reply, read_routes
from corkserve.framework.clients.route import RemoteRoute
from corkserve.framework.clients.tasks import TaskCalls
from corkserve.framework.task_paths import TASK_CALLS, task_paths, with_task_calls

# A probe's connection is not kept, so behind a load balancer the next may reach another replica.
PROBE_HEADERS = {"connection": "close"}
POLL_INTERVAL_S = 0.05


class _Method(functools.partial[Any]):
    """`call` with a method's name. It explains why a method that is no task lacks `submit`."""

    def __getattr__(self, name: str) -> Any:
        advice = " It is not a task. Mark it @task, or call it."
        raise AttributeError(f"{self.args[0]} has no `{name}`.{advice * (name in TASK_CALLS)}")


Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)


@dataclass(frozen=True)
class Options:
    """What `with_options` sets for each request."""

    priority: int | None = None
    deadline_ms: float | None = None
    retry: bool = False
    tenant: str | None = None

    @property
    def tenant_header(self) -> dict[str, bytes]:
        """As bytes, since httpx takes only ASCII in a header's text."""
        return {"x-tenant": self.tenant.strip().encode()} if self.tenant else {}


class Attempts:
    """The first try and the retries of one request, which share its deadline."""

    def __init__(
        self, build: Callable[[], httpx.Request], options: Options, timeout_s: float | None
    ) -> None:
        self._build = build
        self._options = options
        allowed_s = timeout_s if options.deadline_ms is None else options.deadline_ms / 1000
        self._end_s = time.monotonic() + (float("inf") if allowed_s is None else allowed_s)

    def request(self) -> httpx.Request:
        request = self._build()
        if self._options.priority is not None:
            request.headers["x-priority"] = str(self._options.priority)
        if self._options.deadline_ms is not None:
            left_ms = round((self._end_s - time.monotonic()) * 1000)
            request.headers["x-deadline-ms"] = str(max(1, left_ms))
        return request

    def pause_after(self, failure: httpx.Response) -> float:
        """Return the seconds to wait before the next attempt, or raise the failure."""
        error = error_of(failure)
        if self._options.retry and isinstance(error, ServiceUnavailable):
            asked_s = error.retry_after_s if isinstance(error, Overloaded) else 1.0
            # Callers that were refused together should not all come back together.
            pause_s = max(asked_s, POLL_INTERVAL_S) * random.uniform(1, 1.2)
            if time.monotonic() + pause_s < self._end_s:
                return pause_s
        raise error


class BaseClient(ABC, Generic[Http]):
    """Offers a server's methods as attributes, and builds their requests."""

    _http_class: type[Http]

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        tenant: str | None = None,
        timeout: float | None = 30,
        server_ready_timeout: float | None = None,
        retry: bool = False,
    ) -> None:
        self.url = url
        self.timeout = timeout
        self._ready_timeout_s = server_ready_timeout
        self._options = Options(retry=retry, tenant=tenant)
        self._is_view = False
        self._downloads = Downloads()
        self._routes: dict[str, RemoteRoute] = {}  # Filled in place, as views share it.
        self._http: Http = open_http(self._http_class, url, token, timeout)
        self._open()

    def _open(self) -> None:
        """Connect, if the client can do that as it is made."""

    def with_options(
        self,
        *,
        priority: int | None = None,
        deadline_ms: float | None = None,
        retry: bool | None = None,
        tenant: str | None = None,
    ) -> Self:
        """A client that shares these connections, and sends these options with each request."""
        given: dict[str, Any] = {"priority": priority, "deadline_ms": deadline_ms, "retry": retry}
        given["tenant"] = tenant
        view = copy.copy(self)
        view._options = replace(self._options, **{k: v for k, v in given.items() if v is not None})
        view._is_view = True
        return view

    @abstractmethod
    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method by its name."""

    @abstractmethod
    def _submit(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A method's `submit`."""

    @abstractmethod
    def _task(self, name: str, task_id: str) -> Any:
        """A method's `task`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        routes = vars(self).get("_routes", {})
        route = _find(routes, name)
        if route is None and (routes or name.startswith("_")):
            raise AttributeError(self._describe_missing(name) if routes else name)
        method: Any = _Method(self.call, name)
        if route is None or route.is_task:
            submit, task = (
                functools.partial(self._submit, name),
                functools.partial(self._task, name),
            )
            with_task_calls(method, lambda: TaskCalls(submit, task))
        method.__doc__ = route.doc if route else None
        return method

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._routes]

    def _describe_missing(self, name: str) -> str:
        return f"{self.url} has no method {name!r}; it has {list(self._routes)}"

    def _learn(self, schema: httpx.Response) -> None:
        self._routes.update({entry["name"]: RemoteRoute(entry) for entry in read_routes(schema)})

    def _route(self, name: str) -> RemoteRoute:
        if (route := _find(self._routes, name)) is None:
            raise NotFound(self._describe_missing(name))
        return route

    def _attempts(
        self, route: RemoteRoute, args: tuple[Any, ...], kwargs: dict[str, Any], path: str = ""
    ) -> Attempts:
        payload = build_payload(route, args, kwargs)
        payload["headers"] |= {"accept": route.accept, **self._options.tenant_header}
        build = functools.partial(self._http.build_request, "POST", path or route.path, **payload)
        return Attempts(build, self._options, self.timeout)

    def _task_route(self, name: str, action: str) -> tuple[RemoteRoute, str, str]:
        """The method's route, and the action's HTTP method and path."""
        route = self._route(name)
        if not route.is_task:
            raise NotFound(f"{route.name} of {self.url} is not a task. Mark it @task, or call it.")
        verb, path = task_paths(route.path)[action]
        return route, verb, path

    def _submit_attempts(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Attempts:
        route, _, path = self._task_route(name, "submit")
        return self._attempts(route, args, kwargs, path)

    def _task_attempts(self, name: str, action: str, task_id: str) -> Attempts:
        _, verb, path = self._task_route(name, action)
        parts: Any = {"params": {"task_id": task_id}, "headers": self._options.tenant_header}
        build = functools.partial(self._http.build_request, verb, path, **parts)
        return Attempts(build, self._options, self.timeout)

    def _read_task_reply(self, name: str, action: str, response: httpx.Response) -> Any:
        if action == "get":
            return read_reply(response, self._route(name).output, self._downloads)
        return response.json()

    def _probe_timeouts_s(self, timeout: float | None) -> Iterator[float]:
        """A timeout for each probe of readiness, and then an error once the whole time is up."""
        chosen = self.timeout if timeout is None else timeout
        allowed_s = float("inf") if chosen is None else chosen
        end_s = time.monotonic() + allowed_s
        while True:
            yield min(allowed_s, 5)
            if time.monotonic() >= end_s:
                raise ServiceUnavailable(
                    f"{self.url} was not ready after {allowed_s:g} s. "
                    "Check the address, or raise server_ready_timeout."
                )


def open_http(kind: type[Http], url: str, token: str | None, timeout_s: float | None) -> Http:
    headers = {"user-agent": f"corkserve/{__version__}"}
    if token:
        headers["authorization"] = f"Bearer {token}"
    address = url.removeprefix("tcp://")
    return kind(
        base_url=address if "://" in address else f"http://{address}",
        headers=headers,
        timeout=timeout_s,
        follow_redirects=True,
        # A cap on connections would also cap the batches that the server can form.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
    )


def _find(routes: dict[str, RemoteRoute], name: str) -> RemoteRoute | None:
    """The prefix "api_" reaches a method whose name the client uses itself, such as "close"."""
    return routes.get(name) or routes.get(name.removeprefix("api_"))
