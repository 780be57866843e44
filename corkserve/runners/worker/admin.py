"""Answers requests for status, settings, profiles and slots, and keeps the once-a-second records.

Everything here runs on the RPC loop, so it is answered while the model is busy.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from corkserve.dispatcher.scaling import summable
from corkserve.exceptions import CorkserveException
from corkserve.observability.history import Report
from corkserve.observability.snapshot import Activity
from corkserve.runners.rpc import messages
from corkserve.runners.rpc.failures import to_failure
from corkserve.runners.rpc.payload import pack
from corkserve.runners.rpc.protocol import RpcProtocol
from corkserve.runners.worker.method_runner import MethodRunner
from corkserve.runners.worker.profiler import Profile
from corkserve.runners.worker.tracing import WorkerTracer
from corkserve.runners.worker.usage import WorkerUsage

if TYPE_CHECKING:
    from corkserve.runners.worker.stateful_runner import StatefulRunner


class AdminHandler:
    """Serves what is asked of the worker itself, and not of one of its methods."""

    def __init__(
        self,
        methods: Mapping[str, MethodRunner],
        tracer: WorkerTracer,
        usage: WorkerUsage,
        apply_overrides: Callable[[], None],
        show_memory: Callable[[], None],
    ) -> None:
        self._methods = {name: m for name, m in methods.items() if not m.method.is_internal}
        self._tracer = tracer
        self._usage = usage
        self._apply_overrides = apply_overrides
        self._show_memory = show_memory
        self._loop = asyncio.get_running_loop()
        self._profiling: tuple[RpcProtocol, int] | None = None  # Who asked.
        self._end_profile: Callable[[], None] = lambda: None
        self._tick()

    def answer(self, caller: RpcProtocol, request: messages.ControlRequest) -> None:
        try:
            if request.topic == "profile":
                self._start_profile(caller, request.id, **request.arguments)
            elif request.topic == "stateful":
                runner = cast("StatefulRunner", self._methods[request.arguments["method"]])
                reply = functools.partial(_reply, caller, request.id)
                runner.answer(reply, request.arguments["sequence"])
            elif request.topic == "usage":
                _reply(caller, request.id, self._usage.report())
            else:
                self._apply_overrides()
                _reply(caller, request.id, self._reports() if request.topic == "status" else None)
        except Exception as error:
            caller.send(to_failure(request.id, error))

    def cancel(self, caller: RpcProtocol, request_id: int) -> None:
        if self._profiling == (caller, request_id):
            self._end_profile()

    def _reports(self) -> dict[str, Report]:
        return {
            name: runner.stats.report() if runner.stats else (Activity(1), {})
            for name, runner in self._methods.items()
        }

    def _tick(self) -> None:
        # On the whole second, give or take, so that all workers' seconds are the same ones.
        now_s = time.time()
        second = round(now_s)
        self._loop.call_later(second + 1 - now_s, self._tick)
        self._tracer.look_for_cuda()
        measured = [each.stats for each in self._methods.values() if each.stats is not None]
        loads = summable([stats.end_second(second) for stats in measured])
        for stats, load in zip(measured, loads, strict=True):
            stats.show_load(load)
        self._show_memory()
        self._usage.end_second()
        self._apply_overrides()

    def _start_profile(
        self, caller: RpcProtocol, request_id: int, method: str, batches: int, timeout_s: float
    ) -> None:
        def end() -> None:
            if self._profiling != (caller, request_id):
                return
            self._profiling = None
            timer.cancel()
            self._tracer.profile(None)
            if profile.error is None:
                _reply(caller, request_id, (profile.count, profile.trace()))
            else:
                text = f"PyTorch's profiler failed: {profile.error}"
                caller.send(to_failure(request_id, CorkserveException(text, error_code=409)))

        profile = Profile(
            self._methods[method].label,
            batches,
            functools.partial(self._loop.call_soon_threadsafe, end),
        )
        self._end_profile()  # An earlier one is answered with what it has.
        self._profiling, self._end_profile = (caller, request_id), end
        timer = self._loop.call_later(timeout_s, end)
        self._tracer.profile((method, profile))


def _reply(caller: RpcProtocol, request_id: int, value: Any) -> None:
    data, buffers = pack(value)
    caller.send(messages.Result(request_id, data, len(buffers)), buffers)
