"""The blocking client. One instance may be shared between threads."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from typing import Any

import httpx
from typing_extensions import Self

from corkserve.framework.clients.base import POLL_INTERVAL_S, PROBE_HEADERS, Attempts, BaseClient
from corkserve.framework.clients.replies import StreamReader, read_reply
from corkserve.framework.clients.route import RemoteRoute
from corkserve.framework.clients.tasks import Task


class SyncHTTPClient(BaseClient[httpx.Client]):
    """Waits until the server is ready, then offers its methods as attributes.

    `timeout` and `server_ready_timeout` are in seconds; 0 for the latter skips the wait. With
    `retry`, a 503 is sent again after its `Retry-After`, for as long as the deadline allows.
    """

    _http_class = httpx.Client

    def _open(self) -> None:
        try:
            if self._ready_timeout_s != 0:
                self.wait_until_server_ready(self._ready_timeout_s)
            self._learn(self._http.get("/schema.json", headers=PROBE_HEADERS))
        except BaseException:
            self.close()
            raise

    def is_ready(self, timeout: float | None = None) -> bool:
        limit_s = timeout or self.timeout
        try:
            probe = self._http.get("/readyz", headers=PROBE_HEADERS, timeout=limit_s)
        except httpx.TransportError:
            return False
        return probe.status_code == 200

    def wait_until_server_ready(self, timeout: float | None = None) -> None:
        for limit_s in self._probe_timeouts_s(timeout):
            if self.is_ready(limit_s):
                return
            time.sleep(POLL_INTERVAL_S)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Return a method's result, or an iterator over the items of one that streams."""
        route = self._route(name)
        attempts = self._attempts(route, args, kwargs)
        if route.is_stream:
            return self._stream(route, attempts)
        return read_reply(self._send(attempts), route.output, self._downloads)

    def request(self, method: str, url: str, **kwargs: Any) -> httpx.Response:
        """Reach any other route, such as a mounted app's. Takes httpx's arguments."""
        return self._http.request(method, url, **kwargs)

    def _submit(self, name: str, /, *args: Any, **kwargs: Any) -> Task:
        response = self._send(self._submit_attempts(name, args, kwargs))
        return self._task(name, response.json()["task_id"])

    def _task(self, name: str, task_id: str) -> Task:
        return Task(task_id, functools.partial(self._ask_of_task, name))

    def _ask_of_task(self, name: str, action: str, task_id: str) -> Any:
        response = self._send(self._task_attempts(name, action, task_id))
        return self._read_task_reply(name, action, response)

    def _send(self, attempts: Attempts, stream: bool = False) -> httpx.Response:
        while (response := self._http.send(attempts.request(), stream=stream)).is_error:
            response.read()
            time.sleep(attempts.pause_after(response))
        return response

    def _stream(self, route: RemoteRoute, attempts: Attempts) -> Iterator[Any]:
        response = self._send(attempts, stream=True)
        reader = StreamReader(response.headers.get("content-type", ""), route.output)
        try:
            for data in response.iter_bytes():
                yield from reader.feed(data)
            reader.finish()
        finally:
            response.close()

    def close(self) -> None:
        if not self._is_view:
            self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
