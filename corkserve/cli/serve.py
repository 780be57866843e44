"""`corkserve serve`: run a service."""

from __future__ import annotations

import asyncio
import functools
import ipaddress
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from corkserve.exceptions import CorkserveException
from corkserve.framework import entries
from corkserve.framework.foreign import find_adapter
from corkserve.observability.logs import configure_logging, log
from corkserve.runners.processes.supervisor import Supervisor

# Flags that set a key under `api_server`: the key, the type, and the help (None hides the flag).
_SETTINGS: dict[str, tuple[str, type, str | None]] = {
    "--host": ("http.host", str, "The address to listen on."),
    "--port": ("http.port", int, "The port to listen on. 0 picks a free one."),
    "--api-workers": ("workers", int, "How many API server processes to run."),
    "--timeout": ("traffic.timeout", float, "Seconds after which a request gets 504."),
    "--backlog": ("backlog", int, None),
    "--timeout-keep-alive": ("timeout_keep_alive", float, None),
    "--timeout-graceful-shutdown": ("timeout_graceful_shutdown", float, None),
    "--ssl-certfile": ("ssl.certfile", str, "Serve HTTPS with this certificate."),
    "--ssl-keyfile": ("ssl.keyfile", str, "The certificate's private key."),
    "--ssl-keyfile-password": ("ssl.keyfile_password", str, None),
    "--ssl-version": ("ssl.version", int, None),
    "--ssl-cert-reqs": ("ssl.cert_reqs", int, None),
    "--ssl-ca-certs": ("ssl.ca_certs", str, None),
    "--ssl-ciphers": ("ssl.ciphers", str, None),
}


def _settings_options(command: Callable[..., None]) -> Callable[..., None]:
    for flag, (_, kind, text) in reversed(_SETTINGS.items()):
        names = ("-p", flag) if flag == "--port" else (flag,)
        command = click.option(*names, type=kind, help=text, hidden=text is None)(command)
    return command


@click.command()
@click.argument("target", default=".")
@click.option(
    "--production/--development",
    default=True,
    help="Production is the default. Development listens on loopback only.",
)
@click.option("--reload", is_flag=True, help="Restart when a source or settings file changes.")
@click.option(
    "--working-dir",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default=".",
    help="The folder that TARGET is imported from.",
)
@click.option("--model-repository", metavar="PATH", help="A Triton repository, in place of TARGET.")
@_settings_options
def serve(target: str, production: bool, reload: bool, working_dir: Path, **given: Any) -> None:
    """Serve TARGET over HTTP.

    TARGET is module:Service or file.py:Service, a module or file with one service, or a folder
    with a service.py. The default is the working directory.
    """
    if repository := given["model_repository"]:
        if target != ".":
            raise click.UsageError("Give either TARGET or --model-repository, not both.")
        working_dir = (working_dir / repository).resolve()
        if not (working_dir.is_dir() and find_adapter(working_dir)):
            raise click.UsageError(f"{working_dir} holds no model, such as <name>/1/model.onnx.")
    flags = {
        key: (value, flag)
        for flag, (key, _, _) in _SETTINGS.items()
        if (value := given[flag[2:].replace("-", "_")]) is not None
    }
    if not production:
        host, _ = flags.setdefault("http.host", ("127.0.0.1", "--development"))
        if not _is_loopback(host):
            raise click.UsageError(f"--development is for loopback only. Drop it to use {host}.")
    for home in ("CORKSERVE_HOME", "BENTOML_HOME"):  # Workers run in the target's folder.
        if path := os.environ.get(home, "").strip():
            os.environ[home] = os.path.abspath(os.path.expanduser(path))
    configure_logging("corkserve")
    where = entries.Target(target, working_dir)
    supervisor = Supervisor(lambda folder: functools.partial(entries.plan, where, flags, folder))
    asyncio.run(_run(supervisor, where if reload else None))


async def _run(supervisor: Supervisor, watched: entries.Target | None) -> None:
    stop = asyncio.Event()

    def on_signal() -> None:
        if stop.is_set():
            supervisor.kill()
        else:
            log.info("Stopping once the requests under way are answered. Ctrl-C again forces it.")
            stop.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, on_signal)
    loop.add_signal_handler(signal.SIGTERM, on_signal)
    loop.add_signal_handler(signal.SIGHUP, supervisor.renew_workers)
    if watched is None:
        await supervisor.run(stop)
    else:
        await _run_reloading(supervisor, watched, stop)


async def _run_reloading(
    supervisor: Supervisor, target: entries.Target, stop: asyncio.Event
) -> None:
    import watchfiles

    from corkserve.framework.targets import locate

    # Bytecode is dated in whole seconds, so a quick edit could be served from a stale cache.
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    sources = watchfiles.PythonFilter(extra_extensions=(".yaml", ".yml", ".pbtxt"))
    changes = watchfiles.awatch(locate(*target).folder, watch_filter=sources, stop_event=stop)

    async def wait_for_change(restart: asyncio.Event) -> None:
        if changed := await anext(changes, None):
            log.info("%r changed. Restarting.", min(path for _, path in changed))
        restart.set()

    while not stop.is_set():
        restart = asyncio.Event()
        waiting = asyncio.create_task(wait_for_change(restart))
        try:
            await supervisor.run(restart)
        except CorkserveException as error:
            log.error("%s\nWaiting for a change.", error)
        await waiting


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
