"""The parts of an API server that all of its transports share."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from corkserve.framework.application import Application, Route
from corkserve.framework.codecs.limits import adopt_limits
from corkserve.framework.server.access_log import AccessLog
from corkserve.framework.server.decode_queue import DecodeQueue
from corkserve.framework.server.health import HealthChecker
from corkserve.framework.server.inference import Endpoint
from corkserve.framework.server.telemetry import Sampler, Telemetry
from corkserve.framework.server.tokens import Tokens
from corkserve.framework.server.tracker import RequestTracker
from corkserve.observability.metrics import RequestMetrics, identity_labels
from corkserve.observability.outcomes import RouteRings, this_second
from corkserve.observability.registry import MmapRegistry
from corkserve.observability.tenants import TenantRequests
from corkserve.runners.client.pool import WorkerPool
from corkserve.runners.client.request import Starter
from corkserve.runners.deployment import Deployment, is_merged

if TYPE_CHECKING:
    from corkserve.framework.server.rollouts import Rollouts
    from corkserve.framework.v2.callee import Callee
    from corkserve.framework.v2.callees import Callees
    from corkserve.framework.v2.model import Model


class RequestPath:
    """Owns an API server's tokens, limits, metrics, tracing, access log and worker pools.

    A transport checks `tokens`, reads a body within the limits of `tracker`, and starts an
    `InferenceRequest` on an endpoint from `make_endpoint`.
    """

    def __init__(self, application: Application, index: int, deployment: Deployment) -> None:
        self.application, self.deployment = application, deployment
        self.index = index
        self._settings = settings = deployment.settings.server
        adopt_limits(settings.limits)
        self.tokens = Tokens.of(settings)
        self.tracker = RequestTracker(settings)
        reached = (runner for runner in application.runners if deployment.reaches(runner.name))
        self.pools = {runner.name: WorkerPool(runner, deployment) for runner in reached}
        self.health = HealthChecker(deployment, self.pools)
        self._access_log = AccessLog(settings.access_log, f"api:{index}", settings.log_format)
        self._telemetry = Telemetry(deployment, index)
        self.registry = MmapRegistry(deployment.metrics_folder)
        name = deployment.service_name
        self._identity = identity_labels(name, name if application.names_runner else None)
        self.tenant_requests = TenantRequests(self.registry, self._identity)
        self._key_watcher = None
        if settings.api_keys_file is not None:
            from corkserve.framework.server.key_watcher import KeyWatcher

            self._key_watcher = KeyWatcher(
                settings.api_keys_file, self.tokens, self.registry, self._identity
            )
        self.rollouts: Rollouts | None = None
        if deployment.has_rollouts:
            from corkserve.framework.server import rollouts

            self.rollouts = rollouts.Rollouts(
                application, deployment, self.pools, self.registry, self.revise
            )
        self._callees: Callees | None = None
        self._metrics: dict[str, RequestMetrics] = {}
        self._rings: list[RouteRings] = []
        self.system_labels: set[str] = set()  # Of routes, such as probes, that are not the service.
        self.started_at = this_second()
        # In the loop's own threads, /metrics would wait behind a queue of images.
        self._image_threads = ThreadPoolExecutor(thread_name_prefix="image-encoder")

    @property
    def key_file_error(self) -> str | None:
        return None if self._key_watcher is None else self._key_watcher.error

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Connect to the workers, and close everything afterwards."""
        for pool in self.pools.values():
            pool.open()
        chores = [asyncio.create_task(self._update_rings_forever())]
        if self._key_watcher is not None:
            chores.append(asyncio.create_task(self._key_watcher.watch_forever()))
        try:
            yield
        finally:
            for chore in chores:
                chore.cancel()
            for pool in self.all_pools():
                await pool.close()
            self._telemetry.close()
            self.registry.close()

    def revise(
        self, application: Application, deployment: Deployment, pools: Mapping[str, WorkerPool]
    ) -> None:
        """Endpoints that exist keep their pools, which the caller closes."""
        self.application, self.deployment = application, deployment
        if self._callees is not None:
            self._callees.use(deployment)
        self.pools.clear()
        self.pools.update(pools)

    def all_pools(self) -> list[WorkerPool]:
        """Also those of a canary, and those that a rollout has dropped and that still drain."""
        return [*self.pools.values(), *(self.rollouts.other_pools() if self.rollouts else ())]

    def starter(self, runner_name: str, method: str) -> Starter:
        """What takes a method's requests. Unlike a pool, it stays the same through rollouts."""
        if self.rollouts is not None:
            return self.rollouts.starter(runner_name, method)
        return self.pools[runner_name].methods[method]

    def make_endpoint(self, route: Route, runner_name: str, label: str | None) -> Endpoint:
        """`label` is the `endpoint` label of the route's metrics. None records no request."""
        name, timeout_s = f"{runner_name}.{route.method}", self.tracker.timeout_s
        if (pool := self.pools.get(runner_name)) is not None:
            method = self.application.runner(runner_name).methods[route.method]
            client = self.starter(runner_name, route.method)
            is_stream = method.is_stream or method.is_decoupled
        for model in self.application.models:
            if model.runner == runner_name and (model.steps or model.contents_of):
                client, is_stream = self._callee(model).client, model.is_decoupled

        def latency_target_s() -> float:
            current = self.pools.get(runner_name, pool)  # A promotion replaces it.
            settings = (
                current.settings if current else self.deployment.settings.runners[runner_name]
            )
            if pool and not is_merged(method, settings):
                return timeout_s
            return min(settings.methods[route.method].max_latency_ms / 1000, timeout_s)

        return Endpoint(
            name=name,
            path=route.path,
            codec=route.make_codec(),
            is_stream=is_stream,
            wants_request=route.wants_request,
            method=client,
            tracker=self.tracker,
            decode_queue=DecodeQueue(name, latency_target_s),
            metrics=self.metrics_for(label, expected_statuses=(200, 500)) if label else None,
            label=label or "",
            tenant_requests=self.tenant_requests,
            sampler=Sampler(self._telemetry, route.path),
            access_log=self.access_log_for(route.path) if label else None,
            image_threads=self._image_threads,
        )

    def metrics_for(
        self, label: str, expected_statuses: tuple[int, ...] = ()
    ) -> RequestMetrics | None:
        """None if metrics are off. Scrapes of the metrics are not counted either."""
        settings, application = self._settings.metrics, self.application
        is_scrape = label in ("/metrics", f"{application.path_prefix}/metrics")
        if settings.enabled and label not in self._metrics and not is_scrape:
            rings = None
            if label not in self.system_labels:
                self._rings.append(rings := RouteRings(self.registry, label))
            self._metrics[label] = RequestMetrics(
                self.registry,
                settings.namespace or application.metrics_namespace,
                self._identity,
                label,
                settings.duration_buckets_s,
                expected_statuses=expected_statuses,
                rings=rings,
            )
        return self._metrics.get(label)

    def update_rings(self, at: int) -> None:
        """Let every API server see this one's requests up to now, under the second `at`."""
        for rings in self._rings:
            rings.update(at)

    def access_log_for(self, path: str) -> AccessLog | None:
        return self._access_log if self._access_log.covers(path) else None

    async def _update_rings_forever(self) -> None:
        while True:
            now_s = time.time()
            self.update_rings(second := round(now_s))
            await asyncio.sleep(second + 1 - now_s)

    def _callee(self, model: Model) -> Callee:
        from corkserve.framework.v2.callees import Callees

        if self._callees is None:
            self._callees = Callees(
                lambda model: self.pools[model.runner].methods[model.method],
                self.metrics_for,
                self.registry,
            )
            self._callees.use(self.deployment)
        return self._callees.of(model)
