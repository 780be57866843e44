"""What the tests of tasks serve. A row that starts with "hold" waits at the gate."""

import os
import signal
from pathlib import Path

import numpy as np
from starlette.responses import StreamingResponse

import corkserve
from corkserve.exceptions import InvalidArgument, Overloaded
from tests.support.gate import hold


def work(row):
    if row.startswith("hold") and hold(row) == "busy":
        raise Overloaded("Not now.")
    if row == "bad":
        raise InvalidArgument("That is bad.")
    if row == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    return row.upper()


@corkserve.service(threads=3)  # Two for tasks, and one that they leave to `live`.
class Jobs:
    @corkserve.task
    def one(self, row: str) -> str:
        return work(row)

    @corkserve.task(batchable=True, max_batch_size=8)
    def many(self, rows: list[str]) -> list[str]:
        return [work(row) for row in rows]

    @corkserve.task
    def shout(self, file: Path, ctx: corkserve.Context) -> Path:
        result = Path(ctx.temp_dir) / f"loud-{file.name}"
        result.write_bytes(file.read_bytes().upper())
        return result

    @corkserve.task
    async def double(self, values: np.ndarray) -> np.ndarray:
        return values * 2

    @corkserve.task
    def seen(self, ctx: corkserve.Context) -> dict:
        request = ctx.request
        ctx.response.status_code, ctx.response.headers["x-seen"] = 201, "yes"
        return {**request.headers, **request.query_params, "id": request.state.task_id}

    @corkserve.task
    def pieces(self, count: int):
        return StreamingResponse(iter([b"ab"] * count), media_type="text/csv")

    @corkserve.task
    def blank(self, size: int) -> str:
        return " " * size

    @corkserve.api
    def live(self) -> str:
        return "here"
