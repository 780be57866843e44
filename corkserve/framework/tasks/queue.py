"""One method's tasks in one API server: how many it may take, those that it runs, and metrics."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace

from corkserve.framework.application import Route
from corkserve.framework.server.request_path import RequestPath
from corkserve.framework.server.tracker import RequestTracker
from corkserve.framework.tasks.run import MOST_CRASHES, TaskRun
from corkserve.framework.tasks.store import CANCELED, COMPLETED, FAILED, UNENDED, Claimed, Outcome
from corkserve.observability.metrics import identity_labels
from corkserve.runners.deployment import is_merged, takes_slot, task_slots

_ASYNC_TASKS = 32  # For each worker. An async method has no bound of its own.
_MOST_IN_PROGRESS = 10_000  # Their ids go into one statement.


class TaskQueue:
    """Runs the tasks of one method that this API server has claimed."""

    def __init__(
        self,
        runner_name: str,
        route: Route,
        path: RequestPath,
        tracker: RequestTracker,
        on_end: Callable[[TaskQueue, Outcome], None],
    ) -> None:
        self._path = path
        self._runner = runner = path.application.runner(runner_name)
        self._method = runner.methods[route.method]
        self._on_end = on_end
        # A task's run is no HTTP request, so it stays out of their metrics and their log.
        endpoint = path.make_endpoint(route, runner.name, label=None)
        self.endpoint = replace(endpoint, tracker=tracker)
        self.name = endpoint.name
        self.runs: dict[str, TaskRun] = {}
        self._last_chance_id = ""
        self._paused_until_s = 0.0

        labels = identity_labels(path.deployment.service_name, runner.name)
        labels["method_name"] = route.method
        registry = path.registry
        self.submitted = registry.series(
            "corkserve_tasks_submitted_total", "counter", "Tasks that were stored", labels
        )
        self.interrupted = registry.series(
            "corkserve_tasks_interrupted_total",
            "counter",
            "Runs of tasks that were refused or whose worker died",
            labels,
        )
        self.ended = {
            status: registry.series(
                "corkserve_tasks_ended_total",
                "counter",
                "Tasks that ended",
                {**labels, "status": status},
            )
            for status in (COMPLETED, FAILED, CANCELED)
        }
        self.stored = {
            status: registry.series(
                "corkserve_tasks",
                "gauge",
                "Tasks in the store that have not ended",
                {**labels, "status": status},
            )
            for status in UNENDED
        }

    @property
    def last_chance(self) -> TaskRun | None:
        """The run of a task that one more crash would fail. `start` leaves it to the feeder."""
        return self.runs.get(self._last_chance_id)

    def room(self) -> int:
        """How many more it should take: enough to keep the workers busy, and leave others some."""
        deployment, pool = self._path.deployment, self._path.pools[self._runner.name]
        settings, server = pool.settings, deployment.settings.server
        if not pool.connections or time.monotonic() < self._paused_until_s:
            return 0
        if is_merged(self._method, settings):  # Those that run, and the next batch.
            batching = settings.methods[self._method.name]
            at_once = batching.max_concurrent_batches
            each = batching.max_batch_size * (1 + (4 if at_once == "auto" else at_once))
        elif takes_slot(self._method, settings):
            each = task_slots(self._runner, deployment)
        else:
            each = _ASYNC_TASKS
        most = server.tasks.concurrency or each * len(pool.connections)
        if (limit := settings.traffic.max_concurrency) is not None:  # Workers do not count tasks.
            most = min(most, math.ceil(limit / server.workers))
        return min(most, _MOST_IN_PROGRESS) - len(self.runs)

    def start(self, task: Claimed) -> None:
        if task.id not in self.runs:  # It is, if this server lost its lease and claimed it again.
            run = self.runs[task.id] = TaskRun(self.endpoint, task, self._end)
            if task.crashes == MOST_CRASHES - 1:
                self._last_chance_id = task.id
            else:
                run.start()

    def cancel(self, task_id: str) -> None:
        if (run := self.runs.pop(task_id, None)) is not None:
            run.cancel()

    def _end(self, outcome: Outcome) -> None:
        del self.runs[outcome.id]
        if outcome.delay_s:  # The next would be refused too.
            self._paused_until_s = time.monotonic() + 1
        self._on_end(self, outcome)
