"""Services whose answers say who gave them."""

import asyncio
import os
import socket
import time
from collections.abc import Generator
from pathlib import Path

import numpy as np
from prometheus_client import Counter

import corkserve

NAME = os.environ.get("SERVER_NAME") or socket.gethostname()
ROWS_SEEN = Counter("rows_seen", "Rows that the model was given")


def obey(row):
    if row.startswith("hold"):
        from tests.support.gate import hold

        hold((NAME, row))
    elif row == "exit":
        os._exit(3)


@corkserve.service
class Model:
    @corkserve.on_deployment
    @staticmethod
    def prepare():
        print("Model is deployed")

    def __init__(self):
        obey(os.environ.get("ON_LOAD", ""))

    def __is_ready__(self):
        return not os.path.exists(f"{NAME}.unready")

    def __is_alive__(self):
        return not os.path.exists(f"{NAME}.dead")

    @corkserve.api(batchable=True, max_batch_size=8)
    def run(self, rows: list[str]) -> list[str]:
        ROWS_SEEN.inc(len(rows))
        for row in rows:
            obey(row)
        time.sleep(0.01)  # A simulated model, slow enough that callers are spread over workers.
        return [f"{row} {NAME}" for row in rows]

    @corkserve.api
    def once(self, row: str) -> int:
        obey(row)
        return corkserve.server_context.worker_index

    @corkserve.api
    async def wait(self, row: str) -> int:
        """Takes no slot, and so is no load."""
        await asyncio.to_thread(obey, row)
        return corkserve.server_context.worker_index

    @corkserve.api(batchable=True)
    def double(self, rows: np.ndarray) -> np.ndarray:
        return rows * 2

    @corkserve.api
    def shout(self, file: Path) -> str:
        return file.read_text().upper()

    @corkserve.api
    def count(self, to: int) -> Generator[str, None, None]:
        yield from (f"{number}," for number in range(to))


@corkserve.service
class Front:
    model = corkserve.depends(Model)

    @corkserve.api(batchable=True)
    def run(self, rows: list[str]) -> list[str]:
        return [f"{answer}+{NAME}" for answer in self.model.run(rows)]
