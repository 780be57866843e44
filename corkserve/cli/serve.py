"""`corkserve serve`, and the flags and signal handling of every command that runs a server."""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import ipaddress
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from corkserve.bundles.serving import resolve_target
from corkserve.cli.options import F, Number, argument_options, working_dir_option
from corkserve.cli.triton_flags import ExplainsTritonFlags
from corkserve.configuration.environment import (
    DEVELOPMENT_VARIABLE,
    DTYPE_VARIABLE,
    DTYPES,
    HOME_VARIABLES,
)
from corkserve.exceptions import MissingDependencyException
from corkserve.framework.startup import entrypoints
from corkserve.framework.startup.serve_options import (
    NO_CONTROL,
    Flags,
    ModelControl,
    ServerRole,
    Target,
)
from corkserve.observability.logs import configure_logging, log
from corkserve.observability.output import guard_standard_streams
from corkserve.runners.processes.supervisor import Supervisor

# Flags that set a key under `api_server`: the key, the type, and the help (None hides the flag).
_SETTINGS: dict[str, tuple[str, type, str | None]] = {
    "--host": ("http.host", str, "The address to listen on."),
    "--port": ("http.port", int, "The port to listen on. 0 picks a free one."),
    "--grpc-port": ("grpc_port", int, "Also serve gRPC, on this port."),
    "--metrics-port": ("metrics.port", int, "Also serve /metrics, on this port."),
    "--api-workers": ("workers", int, "How many API server processes to run."),
    "--timeout": ("traffic.timeout", float, "Seconds after which a request gets 504."),
    "--id": ("id", str, None),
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


reload_option = click.option(
    "--reload", is_flag=True, help="Restart when a source or settings file changes."
)


def settings_options(*left_out: str) -> Callable[[F], F]:
    def add(command: F) -> F:
        for flag, (_, kind, text) in reversed(_SETTINGS.items()):
            if flag not in left_out:
                names = ("-p", flag) if flag == "--port" else (flag,)
                command = click.option(*names, type=kind, help=text, hidden=text is None)(command)
        return command

    return add


def flags_of(given: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    return {
        key: (value, flag)
        for flag, (key, _, _) in _SETTINGS.items()
        if (value := given.get(flag[2:].replace("-", "_"))) is not None
    }


def run_server(
    target: Target,
    flags: Flags,
    role: ServerRole,
    reload: bool = False,
    models: ModelControl = NO_CONTROL,
) -> None:
    for home in HOME_VARIABLES:  # Workers run in the target's folder.
        if path := os.environ.get(home, "").strip():
            os.environ[home] = os.path.abspath(os.path.expanduser(path))
    target = resolve_target(*target)
    guard_standard_streams()
    configure_logging("corkserve")
    planner = functools.partial(entrypoints.plan, target, flags, role, models)
    supervisor = Supervisor(planner, on_serving=click.get_current_context().obj)  # For serve().
    asyncio.run(_run(supervisor, target if reload else None))


async def _run(supervisor: Supervisor, watched: Target | None) -> None:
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
    loop.add_signal_handler(signal.SIGHUP, supervisor.rolling_restart)
    if watched is None:
        await supervisor.run(stop)
    else:
        from corkserve.cli.reloading import run_reloading
        from corkserve.framework.startup.targets import locate

        await run_reloading(supervisor, locate(*watched), stop)


@click.command(cls=ExplainsTritonFlags)
@click.argument("target", default=".")
@click.option(
    "--production/--development",
    default=True,
    help="Production is the default. Development shows callers tracebacks, on loopback only.",
)
@reload_option
@working_dir_option
@argument_options
@click.option(
    "--model-repository",
    metavar="PATH",
    multiple=True,
    help="A Triton repository, in place of TARGET.",
)
@click.option(
    "--model-control-mode",
    type=click.Choice(["none", "explicit", "poll"], case_sensitive=False),
    default="none",
    help="Load a repository's models at the start, on request, or when their files change.",
)
@click.option(
    "--load-model",
    metavar="NAME",
    multiple=True,
    help="In explicit mode, a model to start with. '*' is all.",
)
@click.option(
    "--repository-poll-secs",
    type=Number(),
    default=NO_CONTROL.poll_s,
    help="In poll mode, the seconds between looks at the repository.",
)
@click.option(
    "--exit-on-error",
    type=bool,
    default=True,
    help="With false, start even if some of a repository's models cannot be loaded.",
)
@click.option("--ray", metavar="ADDRESS", help="Run the workers on this Ray cluster, such as auto.")
@click.option("--dtype", type=click.Choice(DTYPES), help="The precision of a Hugging Face model.")
@settings_options()
def serve(target: str, production: bool, reload: bool, working_dir: Path, **given: Any) -> None:
    """Serve TARGET over HTTP.

    TARGET is module:Service or file.py:Service, a module or file with one service, a folder
    with a service.py, a bundle as NAME:TAG, or a Hugging Face model as hf:OWNER/NAME or
    hf:./folder. The default is the working directory.
    """
    if given["dtype"]:
        os.environ[DTYPE_VARIABLE] = given["dtype"]
    models = _model_control(given, reload)
    if repositories := given["model_repository"]:
        from corkserve.framework.startup.targets import find_adapter

        if target != ".":
            raise click.UsageError("Give either TARGET or --model-repository, not both.")
        if len(repositories) > 1:
            raise click.UsageError(
                "Give --model-repository once. To serve several, link their models into one folder."
            )
        working_dir = (working_dir / repositories[0]).resolve()
        if not (working_dir.is_dir() and (models.mode != "none" or find_adapter(working_dir))):
            raise click.UsageError(f"{working_dir} holds no model, such as <name>/1/model.onnx.")
    if given["ray"] is not None and importlib.util.find_spec("ray") is None:
        raise MissingDependencyException("--ray needs Ray. Install corkserve with its extra `ray`.")
    flags = flags_of(given)
    if not production:
        host, _ = flags.setdefault("http.host", ("127.0.0.1", "--development"))
        if not _is_loopback(host):
            raise click.UsageError(f"--development is for loopback only. Drop it to use {host}.")
    os.environ[DEVELOPMENT_VARIABLE] = "" if production else "1"
    role = ServerRole(ray_address=given["ray"])
    run_server(Target(target, working_dir), flags, role, reload, models)


def _model_control(given: dict[str, Any], reload: bool) -> ModelControl:
    mode, names = given["model_control_mode"], given["load_model"]
    models = ModelControl(mode, names, given["repository_poll_secs"], given["exit_on_error"])
    if names and mode != "explicit":
        raise click.UsageError("--load-model needs --model-control-mode explicit.")
    if "*" in names and len(names) > 1:
        raise click.UsageError("--load-model '*' loads every model, so name no other.")
    if given["ray"] is not None and not models.is_fixed:
        raise click.UsageError("--model-control-mode and --exit-on-error do not work with --ray.")
    if reload and mode != "none":
        raise click.UsageError("Give either --reload or --model-control-mode, not both.")
    return models


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
