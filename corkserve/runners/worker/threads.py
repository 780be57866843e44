"""The threads on which users' code runs, so that the link's own loop is never held up by it.

The thread that built the instance is always the first choice for a sync call. With `threads=1`,
thread-local state from `__init__` (torch's grad mode, the CUDA device) so holds for every call.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any

import uvloop

from corkserve.runners.worker.pulse import Pulse

# A function to run, and who is told its result or its exception on the link's loop.
_Work = tuple[Callable[[], Any], Callable[[Any, BaseException | None], None]]


class Threads:
    def __init__(self, link_loop: asyncio.AbstractEventLoop, pulse: Pulse) -> None:
        self.pulse = pulse
        self.link_loop = link_loop
        self.user_loop = uvloop.new_event_loop()
        self._user_thread: threading.Thread | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        # What `__init__` left in context variables, which every call starts from.
        self.context = contextvars.copy_context()
        self._first: SimpleQueue[_Work | None] = SimpleQueue()
        self._idle = [self._first]
        self._all = [self._first]

    def run(
        self, work: Callable[[], Any], done: Callable[[Any, BaseException | None], None]
    ) -> None:
        """Run `work` now, on a free thread or a new one. Call it on the link's loop."""
        if self._idle:
            queue = self._idle.pop()
        else:
            queue = SimpleQueue()
            self._all.append(queue)
            threading.Thread(target=self._serve, args=(queue,), name="slot", daemon=True).start()
        self.pulse.begin(queue)
        queue.put((work, done))

    def serve_first(self) -> None:
        """Run sync calls on this thread until `stop`."""
        self._serve(self._first)

    def stop(self) -> None:
        for queue in self._all:
            queue.put(None)

    def on_user_loop(self, callback: Callable[[], object]) -> None:
        """Async methods share one event loop. It gets a thread when it is first needed."""
        if self._user_thread is None:
            self._user_thread = threading.Thread(
                target=self._run_user_loop, name="user-loop", daemon=True
            )
            self._user_thread.start()
        self.user_loop.call_soon_threadsafe(callback, context=self.context)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Start a task that shutdown waits for. Call it on the user's loop."""
        task = self.user_loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def complete(self, result: Any) -> None:
        """If a hook's `result` is awaitable, wait here while the user's loop awaits it."""
        if inspect.isawaitable(result):

            async def wait() -> None:
                await result

            self.on_user_loop(lambda: None)
            asyncio.run_coroutine_threadsafe(wait(), self.user_loop).result()

    def finish_tasks(self) -> None:
        if self._tasks:
            self.complete(asyncio.wait(set(self._tasks)))

    def close(self) -> None:
        if self._user_thread is not None:
            self.user_loop.call_soon_threadsafe(self.user_loop.stop)
            self._user_thread.join()
        self.user_loop.close()

    def _run_user_loop(self) -> None:
        while True:
            # asyncio lets these two out of the loop. The task that raised one still fails with it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self.user_loop.run_forever()
                return

    def _serve(self, queue: SimpleQueue[_Work | None]) -> None:
        while (item := queue.get()) is not None:
            work, done = item
            result, error = None, None
            try:
                result = work()
            except BaseException as raised:  # Even SystemExit fails one call, not the worker.
                error = raised
            self.link_loop.call_soon_threadsafe(self._release, queue, done, result, error)
            del item, work, done, result, error  # An idle thread keeps no batch alive.

    def _release(
        self,
        queue: SimpleQueue[_Work | None],
        done: Callable[[Any, BaseException | None], None],
        result: Any,
        error: BaseException | None,
    ) -> None:
        self.pulse.end(queue)
        self._idle.insert(len(self._idle) if queue is self._first else 0, queue)
        done(result, error)
