"""A worker: builds the instance, then serves requests to it until it is told to stop.

The RPC loop has a thread to itself, so requests are read, refused and cancelled while the model
runs. The thread that calls `run` builds the instance and runs its sync methods.
"""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import functools
import math
import os
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import uvloop

from corkserve.dispatcher import BatchPolicy, CorkDispatcher
from corkserve.dispatcher.sequences import SequenceDispatcher
from corkserve.engine import Engine
from corkserve.observability.gpu import show_gpu_memory
from corkserve.observability.logs import adopt_logger, flush_logs, log
from corkserve.observability.metrics import (
    RUNNER_NAMESPACE,
    SERVICE_NAMESPACE,
    BatchMetrics,
    MethodMetrics,
    RequestMetrics,
    identity_labels,
    show_models,
)
from corkserve.observability.otel import config
from corkserve.observability.registry import MmapRegistry
from corkserve.runners import loaded_models
from corkserve.runners.client.connection import Connection
from corkserve.runners.client.pool import WorkerPool
from corkserve.runners.deployment import (
    Deployment,
    batch_policy,
    is_for_steps,
    is_retried,
    share_of,
    takes_slot,
    task_slots,
)
from corkserve.runners.description import MethodDescription, RunnerDescription
from corkserve.runners.files import TempFolder
from corkserve.runners.rpc.protocol import attach
from corkserve.runners.runtime_overrides import live_settings
from corkserve.runners.worker.admin import AdminHandler
from corkserve.runners.worker.current import as_current
from corkserve.runners.worker.downstream import Downstream
from corkserve.runners.worker.engine_loop import EngineLoop
from corkserve.runners.worker.executor import ModelExecutor
from corkserve.runners.worker.listener import Listener
from corkserve.runners.worker.method_runner import MethodRunner, WorkerParts
from corkserve.runners.worker.replies import Link, Replies
from corkserve.runners.worker.rpc_server import CallerConnection, RpcServer
from corkserve.runners.worker.sequence_stats import SequenceStats
from corkserve.runners.worker.stats import MethodStats
from corkserve.runners.worker.steps import Steps
from corkserve.runners.worker.threads import Threads
from corkserve.runners.worker.tracing import WorkerTracer
from corkserve.runners.worker.usage import WorkerUsage
from corkserve.runners.worker.warmup import warm_up
from corkserve.runners.worker.watchdog import Watchdog

if TYPE_CHECKING:
    from corkserve.observability.otel.tracing import Tracing

T = TypeVar("T")


class Worker:
    """One instance of a runner, with the threads and the connections that serve it."""

    def __init__(
        self,
        runner: RunnerDescription,
        index: int,
        deployment: Deployment,
        watchdog_cell: memoryview[float] | None = None,
    ) -> None:
        """With no `watchdog_cell` it has no supervisor: it is a thread of the user's own test."""
        self.runner = runner
        self.index = index
        self.deployment = deployment
        self.instance: Any = None
        self.state: dict[str, Any] = {}
        self.is_serving = False
        self.steps: Steps | None = None
        self._owns_process = watchdog_cell is not None
        self._settings = live_settings(deployment, runner.name)
        self._worker_count = deployment.workers[runner.name]
        self._slots = deployment.threads[runner.name]
        self._loop = loop = uvloop.new_event_loop()
        cell = memoryview(bytearray(8)).cast("d") if watchdog_cell is None else watchdog_cell
        self._threads = Threads(loop, Watchdog(cell, self._settings.batch_timeout_s))
        self._engine_loop = EngineLoop(Engine(self._slots, task_slots(runner, deployment)), loop)
        self._temp_folder = folder = TempFolder()
        self._downstream = {
            each.name: Downstream(WorkerPool(each, deployment, wants_files=True), loop, folder)
            for each in runner.dependencies
        }
        own_pool = WorkerPool(runner, deployment, self._connect_to_self, wants_files=True)
        self._downstream[runner.name] = Downstream(own_pool, loop, folder, self._engine_loop)
        self._listener = Listener(deployment, runner.name)
        self._server: RpcServer | None = None
        self._models: list[str] = []
        self._tracing: Tracing | None = None

    def downstream(self, runner_name: str) -> Downstream | None:
        return self._downstream.get(runner_name)

    def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serve on `listener` until `stop`. Raises whatever the user's start-up code raises."""
        rpc_thread = threading.Thread(target=self._loop.run_forever, name="rpc", daemon=True)
        rpc_thread.start()
        registry = MmapRegistry(self.deployment.metrics_folder)
        try:
            with as_current(self, self._owns_process):
                self._load_instance()
                self._threads.keep_thread_state()
                self._announce_models(registry)
                self._start_tracing()
                parts = self._shared_parts(registry)
                methods = self._load_methods(parts, registry)
                self._on_rpc_loop(self._listen(listener, methods, parts, registry))
                self.is_serving = True
                on_ready()
                self._threads.serve_first()
                self.is_serving = False
                self._threads.finish_tasks()
                self._run_shutdown_hooks()
        finally:
            self._on_rpc_loop(self._close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            rpc_thread.join()
            self._threads.user_loop.end()
            self._loop.close()
            self._temp_folder.remove()
            registry.close()
            if self._tracing is not None:
                self._tracing.close()

    def stop(self) -> None:
        """Answer all accepted requests, run the shutdown hooks, and return from `run`.

        Callers move to whichever worker listens on the same socket. Any thread may call it.
        """
        asyncio.run_coroutine_threadsafe(self._retire(), self._loop)

    def _load_instance(self) -> None:
        threads, loop = self._threads, self._threads.user_loop

        def build() -> None:
            self.instance = self.runner.factory()
            threads.keep_context()

        async def build_on_loop() -> None:
            build()

        for each in self.runner.dependencies:
            self._loop.call_soon_threadsafe(self._downstream[each.name].pool.open)
        is_async = any(m.is_async and not m.is_internal for m in self.runner.methods.values())
        if is_async:  # Its `__init__` may create clients that belong to the loop it will run on.
            loop.run_until_complete(build_on_loop())
            loop.start()
        else:
            loop.call_hook(contextvars.copy_context(), build, seems_running=False)
        for hook in self.runner.on_startup:
            call = functools.partial(hook, self.instance)
            threads.complete(loop.call_hook(threads.context, call, seems_running=is_async))

    def _announce_models(self, registry: MmapRegistry) -> None:
        if self._owns_process:  # Otherwise the process's models are those of the user's tests.
            self._models = loaded_models.of_instance(self.instance)
        if self._models:
            log.info("Loaded %s.", ", ".join(self._models))
        show_models(registry, {**self._labels(), "worker_index": str(self.index)}, self._models)

    def _start_tracing(self) -> None:
        settings = self.deployment.settings.server
        if config.exports_traces(settings):
            from corkserve.observability.otel import tracing

            adopt_logger("opentelemetry")
            self._tracing = tracing.Tracing(settings.tracing, self.runner.name)
            if self._owns_process:
                self._tracing.share_with_user()

    def _shared_parts(self, registry: MmapRegistry) -> WorkerParts:
        tracer = WorkerTracer(self.runner.name, self._tracing, self._models)
        max_unsent_bytes = self.deployment.settings.server.limits.queued_bytes
        metrics = self._request_metrics(registry)
        replies = Replies(self._engine_loop.engine, tracer, metrics, max_unsent_bytes)
        self.steps = steps = Steps(self._engine_loop, replies, self._loop, self._threads.watchdog)
        return WorkerParts(
            self._engine_loop, self._threads, replies, tracer, steps, self._exit_for_device
        )

    def _load_methods(self, parts: WorkerParts, registry: MmapRegistry) -> dict[str, MethodRunner]:
        methods = {}
        max_rows = self.deployment.settings.server.limits.request_rows
        for name, method in self.runner.methods.items():
            policy, needs_slot = self._policy(method), takes_slot(method, self._settings)
            is_queued = policy.merge or (needs_slot and not method.is_internal)
            dispatcher = CorkDispatcher(policy) if is_queued else None
            if policy.is_for_sequences:
                dispatcher = SequenceDispatcher(policy)
            runner_class: type[MethodRunner] = MethodRunner
            if method.stateful is not None:
                from corkserve.runners.worker.stateful_runner import StatefulRunner

                runner_class = StatefulRunner
            label, takes_steps = f"{self.runner.name}.{name}", is_for_steps(method, self._settings)
            runner = methods[name] = runner_class(
                ModelExecutor(label, method, self.instance, max_rows, takes_steps),
                policy,
                dispatcher,
                self._stats(method, policy, dispatcher, registry),
                is_retried(method, self._settings),
                parts,
            )
            self._engine_loop.engine.add_method(
                name, runner, dispatcher, takes_slot=needs_slot, merges=policy.merge
            )
        with self._threads.user_loop.reachable_by_anyio():
            for runner in methods.values():
                self._threads.context.copy().run(warm_up, runner, self._threads)
        return methods

    def _policy(self, method: MethodDescription) -> BatchPolicy:
        policy = batch_policy(method, self._settings, self._slots)
        if policy.max_queue_size is not None:
            share = share_of(policy.max_queue_size, self.index, self._worker_count)
            policy = dataclasses.replace(policy, max_queue_size=share)
        return policy

    def _labels(self) -> dict[str, str]:
        runner = self.runner
        labels = identity_labels(self.deployment.service_name, runner.name)
        if runner.kind == "service":
            labels["service_name"] = runner.shown_name or runner.name
        # Its gauges must not add to the other side's, and a rollout's number would be unbounded.
        if self.deployment.is_second_set:
            labels["worker_set"] = "2"
        return labels

    def _stats(
        self,
        method: MethodDescription,
        policy: BatchPolicy,
        dispatcher: CorkDispatcher | None,
        registry: MmapRegistry,
    ) -> MethodStats | None:
        if method.is_internal or not self._settings.metrics.enabled:
            return None
        labels = {**self._labels(), "worker_index": str(self.index), "method_name": method.name}
        labels |= method.labels
        if method.layout is None:
            metrics = MethodMetrics(registry, labels)
        else:
            # As the server started: a series keeps its bounds through live changes and restarts.
            first = self.deployment.settings.runners[self.runner.name].methods
            batchable = [each.name for each in self.runner.methods.values() if each.layout]
            metrics = BatchMetrics(
                registry, labels, max(first[n].max_batch_size for n in batchable)
            )
        if dispatcher is not None:
            self._engine_loop.show_queue_length(metrics.queued, dispatcher)
        if isinstance(dispatcher, SequenceDispatcher):
            return SequenceStats(method, policy, dispatcher, metrics)
        share = takes_slot(method, self._settings) / self._slots
        concurrency = (self._settings.traffic.concurrency or math.inf) / self._worker_count
        return MethodStats(method, policy, dispatcher, metrics, share, concurrency)

    def _request_metrics(self, registry: MmapRegistry) -> dict[str, RequestMetrics]:
        runner, deployment = self.runner, self.deployment
        is_counted_by_api_server = runner.name in (deployment.name, *deployment.peers)
        if is_counted_by_api_server or not self._settings.metrics.enabled:
            return {}
        default = SERVICE_NAMESPACE if runner.kind == "service" else RUNNER_NAMESPACE
        return {
            name: RequestMetrics(
                registry,
                self._settings.metrics.namespace or default,
                self._labels(),
                method.route or f"/{name}",
                deployment.settings.server.metrics.duration_buckets_s,
            )
            for name, method in runner.methods.items()
            if not (method.is_internal or method.is_private)
        }

    async def _listen(
        self,
        listener: socket.socket,
        methods: dict[str, MethodRunner],
        parts: WorkerParts,
        registry: MmapRegistry,
    ) -> None:
        limit = self._settings.traffic.max_concurrency
        # The API server enforces the limit of the service that it serves.
        is_entry = self.runner.name == self.deployment.name and self.runner.kind == "service"
        share = math.inf if limit is None or is_entry else math.ceil(limit / self._worker_count)
        labels = {**self._labels(), "worker_index": str(self.index)}
        admin = AdminHandler(
            methods,
            parts.tracer,
            WorkerUsage(self.runner.name, self.index, self._models),
            functools.partial(self._apply_overrides, methods),
            functools.partial(show_gpu_memory, registry, labels),
        )
        server = RpcServer(methods, self._engine_loop, parts.replies, parts.steps, admin, share)
        self._server = server
        parts.steps.serve(methods)
        self._threads.watchdog.keep_alive()
        self._downstream[self.runner.name].pool.open()
        self._listener.open(listener, lambda: CallerConnection(server))

    async def _connect_to_self(self, make: Callable[[], Connection]) -> Connection:
        # Not through the listener, where this worker's successor or forerunner could answer.
        server, loans = self._server, self._downstream[self.runner.name].loans
        assert server is not None
        ours, theirs = socket.socketpair()
        loop = self._loop
        await attach(CallerConnection(server, loans), loop.connect_accepted_socket, sock=theirs)
        return await attach(make(), loop.create_unix_connection, sock=ours)

    def _apply_overrides(self, methods: dict[str, MethodRunner]) -> None:
        old, self._settings = self._settings, live_settings(self.deployment, self.runner.name)
        if self._settings != old:
            for each in methods.values():
                each.change(self._policy(each.method), is_retried(each.method, self._settings))
            self._engine_loop.step()

    def _connections(self) -> list[Link]:
        callers = self._server.replies.callers if self._server else {}
        return [caller.connection for caller in callers.values()]

    def _exit_for_device(self) -> None:
        if self._owns_process:
            log.error("CUDA cannot be used after that error, so this worker ends and is replaced.")
            for connection in self._connections():
                connection.flush()
            flush_logs()
            os._exit(1)

    async def _retire(self) -> None:
        assert self._server is not None
        await self._listener.close()
        self._server.retire(self._threads.stop)

    def _run_shutdown_hooks(self) -> None:
        for hook in self.runner.on_shutdown:
            try:
                with self._threads.user_loop.reachable_by_anyio():
                    self._threads.complete(self._threads.context.copy().run(hook, self.instance))
            except Exception:
                log.exception("A shutdown hook of %s failed.", self.runner.name)

    async def _close(self) -> None:
        await self._listener.close()
        for connection in self._connections():
            connection.close()
        for downstream in self._downstream.values():
            await downstream.pool.close()

    def _on_rpc_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
