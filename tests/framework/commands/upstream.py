"""Another server, for a service to run as its command."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute

go_on, was_left = asyncio.Event(), asyncio.Event()
helper = subprocess.Popen(["sleep", "600"])
METRICS = '# TYPE tokens_total counter\ntokens_total{a="b"} 7\ncorkserve_worker_restarts_total 99\n'


async def echo(request):
    seen = {"pids": [os.getpid(), helper.pid], "body": (await request.body()).decode()}
    seen["line"] = [request.method, request.scope["raw_path"].decode(), request.url.query]
    response = JSONResponse(seen | {"headers": dict(request.headers)}, 201)
    response.set_cookie("a", "1")
    response.set_cookie("b", "2")
    return response


async def stream(_request):
    async def items():
        try:
            yield "first\n"
            await go_on.wait()
            go_on.clear()
            yield "second\n"
        except asyncio.CancelledError:
            was_left.set()
            raise

    return StreamingResponse(items())


async def release(_request):
    go_on.set()
    return Response()


async def wait_until_left(_request):
    await was_left.wait()
    return Response()


async def talk(socket):
    if socket.query_params.get("key") != "a b":
        await socket.close()
        return
    await socket.accept("chat")
    await socket.send_text((await socket.receive_text()).upper())
    await socket.send_bytes((await socket.receive_bytes())[::-1])
    await socket.close(4001, "done")


@contextlib.asynccontextmanager
async def lifespan(_app):
    yield
    with Path("events").open("a") as events:
        events.write("command stopped\n")


routes = [
    Route("/health", lambda _: Response()),
    Route("/ready", lambda _: Response(status_code=503 if Path("busy").exists() else 200)),
    Route("/metrics", lambda _: Response(METRICS, media_type="text/plain")),
    Route("/moved", lambda request: RedirectResponse(request.url.replace(path="/echo"))),
    Route("/die", lambda _: os._exit(3)),
    *(Route(f"/{each.__name__}", each) for each in (stream, release, wait_until_left)),
    WebSocketRoute("/talk", talk),
    Route("/{path:path}", echo, methods=["GET", "POST", "PUT"]),
]
uvicorn.run(Starlette(routes=routes, lifespan=lifespan), port=int(sys.argv[1]), log_level="warning")
