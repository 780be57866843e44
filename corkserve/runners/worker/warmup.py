"""Runs a method at each of its bucket sizes before the worker says that it is ready."""

from __future__ import annotations

import sys
import time
from typing import Any

from corkserve.exceptions import ConfigurationError
from corkserve.runners.rows.containers import LISTS, NESTED, find_container, parts
from corkserve.runners.rpc.payload import to_host
from corkserve.runners.worker.current import is_warming_up
from corkserve.runners.worker.method_runner import MethodRunner
from corkserve.runners.worker.threads import Threads


def warm_up(runner: MethodRunner, threads: Threads) -> None:
    if runner.method.warmup is None:
        return
    is_warming_up.set(True)  # It has a context of its own.
    collator = runner.executor.collator
    if collator is None:
        _call(runner, threads, runner.method.warmup())
        return
    given_rows = collator.count(runner.method.warmup())
    if not given_rows:
        raise ConfigurationError(f"The warmup of {runner.label} has no rows. Give it at least one.")
    for rows in runner.policy.buckets or (min(given_rows, runner.policy.max_batch_size),):
        # The first call may compile. The second is what the cost model should expect.
        for _ in range(2):
            sample = collator.cut(runner.method.warmup(), 0, rows)
            elapsed_s = _call(runner, threads, collator.merge([sample], max(0, rows - given_rows)))
        if runner.dispatcher is not None:
            runner.dispatcher.observe(rows, elapsed_s)


def _call(runner: MethodRunner, threads: Threads, arguments: dict[str, Any]) -> float:
    started_s = time.perf_counter()
    result = runner.executor.function(**arguments)
    if runner.method.is_stream and runner.method.is_async:
        threads.complete(_drain(result))
    elif runner.method.is_stream:
        for item in result:
            _wait_for_device(item)
    else:
        _wait_for_device(threads.complete(result))
    # A GPU works on after the call has returned, also on what is not in the result.
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started_s


async def _drain(stream: Any) -> None:
    async for item in stream:
        _wait_for_device(item)


def _wait_for_device(result: Any) -> None:
    """Bring its arrays to the host, as serving does within the time of a batch."""
    if find_container(type(result)) in (LISTS, NESTED):
        for _, part in parts(result):
            _wait_for_device(part)
    else:
        to_host(result)
