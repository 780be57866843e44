"""A runner worker that has a process to itself."""

from __future__ import annotations

import gc
import sys

from corkserve.runners import loaded_models
from corkserve.runners.deployment import Deployment
from corkserve.runners.description import RunnerDescription
from corkserve.runners.processes.child import Control
from corkserve.runners.worker.worker import Worker

# How long a model written in Python can keep the RPC thread waiting for the GIL.
_SWITCH_INTERVAL_S = 0.001
_LARGEST_LEARNED_BYTES = 31 * 1024 * 1024  # glibc learns nothing from a block of 32 MiB or more.


def run_worker(
    runner: RunnerDescription, index: int, deployment: Deployment, control: Control
) -> None:
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    worker = Worker(runner, index, deployment, control.watchdog_cell())

    def on_ready() -> None:
        gc.freeze()  # A full collection over a loaded model's objects would stall a batch.
        _keep_freed_memory()
        control.ready(on_stop=worker.stop, value=loaded_models.latest())

    worker.run(control.listener(), on_ready)


def _keep_freed_memory() -> None:
    """Lets a batch reuse the memory of the last, which spares it a page fault for every 4 KiB.

    glibc keeps twice the largest block that has been freed, and a batch of tensors often frees
    more than that. The user's own `MALLOC_*` variables still win.
    """
    bytes(_LARGEST_LEARNED_BYTES)  # Its pages are never touched.
