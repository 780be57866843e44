"""Counts and logs the requests that are not for inference, as an `Exchange` does for itself."""

from __future__ import annotations

import time

from starlette.types import Message, Scope, Send

from corkserve.framework.application import Application
from corkserve.framework.server.asgi import address_of
from corkserve.framework.server.exchange import Traffic
from corkserve.observability.ledger import Ledger
from corkserve.observability.meters import RequestMeter, identity_labels
from corkserve.runners.deployment import Deployment


class Accounting:
    def __init__(self, application: Application, deployment: Deployment, traffic: Traffic) -> None:
        name = deployment.service_name
        self._settings = deployment.settings.server.metrics
        self._namespace = self._settings.namespace or application.metrics_namespace
        self._identity = identity_labels(name, name if application.names_runner else None)
        self._scrape_paths = {"/metrics", f"{application.path_prefix}/metrics"}
        self._traffic = traffic
        self.ledger = Ledger(deployment.metrics_folder)
        self._meters: dict[str, RequestMeter] = {}

    def meter(self, label: str, expected_statuses: tuple[int, ...] = ()) -> RequestMeter | None:
        if self._settings.enabled and label not in self._meters and label not in self._scrape_paths:
            self._meters[label] = RequestMeter(
                self.ledger,
                self._namespace,
                self._identity,
                label,
                self._settings.duration_buckets_s,
                expected_statuses=expected_statuses,
            )
        return self._meters.get(label)

    def begin(self, label: str) -> int:
        """Returns the request's id."""
        if (meter := self.meter(label)) is not None:
            meter.in_progress[0] += 1
        self._traffic.last_id += 1
        return self._traffic.last_id

    def finish(self, label: str, request_id: int, scope: Scope, reply: WatchedReply) -> None:
        status, duration_s = reply.status or 500, time.monotonic() - reply.started_s
        if (meter := self.meter(label)) is not None:
            meter.finish(status, duration_s)
        access_log, path = self._traffic.access_log, path_of(scope)
        if access_log is not None and access_log.covers(path):
            access_log.add(
                (address_of(scope), scope["method"], path, dict(scope["headers"])),
                (status, reply.content_type, reply.body_bytes),
                duration_s,
                request_id,
            )

    def close(self) -> None:
        self.ledger.close()


class WatchedReply:
    """Watches a response go by, and adds `headers` to it."""

    def __init__(self, send: Send, *headers: tuple[bytes, bytes]) -> None:
        self.started_s = time.monotonic()
        self.status, self.content_type, self.body_bytes = 0, b"", 0
        self._send = send
        self._headers = headers

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), *self._headers]
            self.status = message["status"]
            self.content_type = dict(message["headers"]).get(b"content-type", b"")
        self.body_bytes += len(message.get("body", b""))
        await self._send(message)


def path_of(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))
