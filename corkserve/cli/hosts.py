"""`start-http-server` and `start-runner-server`: the parts of a server, each on its own host.

Their flags and variables are BentoML's.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from corkserve.cli.options import F, argument_options, working_dir_option
from corkserve.cli.serve import flags_of, reload_option, run_server, settings_options
from corkserve.exceptions import ConfigurationError
from corkserve.framework.startup.serve_options import ServerRole, Target
from corkserve.runners.rpc.address import Address, parse_address


def _option_with_variable(flag: str, **settings: Any) -> Callable[[F], F]:
    """An option that can also be given as BENTOML_SERVE_<its name>."""
    name = flag[2:].replace("-", "_").upper()
    variables = [f"{prefix}_SERVE_{name}" for prefix in ("CORKSERVE", "BENTOML")]
    return click.option(flag, envvar=variables, **settings)


def _host_options(command: F) -> F:
    depends = _option_with_variable(
        "--depends",
        multiple=True,
        metavar="NAME=tcp://HOST:PORT",
        help="Where a service or runner is served. Repeat it for each, or for more of one.",
    )
    runner_map = _option_with_variable(
        "--runner-map", metavar="JSON", help="The same, as one JSON object."
    )
    return depends(runner_map(click.option("--bind", hidden=True)(command)))


def _depends_of(given: dict[str, Any]) -> tuple[tuple[str, Address], ...]:
    pairs = _read_map(given["runner_map"]) if given["runner_map"] else []
    for text in given["depends"]:
        name, is_pair, address = text.partition("=")
        if not (name.strip() and is_pair):
            raise click.UsageError(f"--depends is {text!r}. Write it as NAME=tcp://HOST:PORT.")
        pairs.append((name, address))
    return tuple((name.strip(), _address_of(name, address)) for name, address in pairs)


def _flags_with_bind(given: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    if given["bind"] is None:
        return flags_of(given)
    host, port, _ = parse_address(given["bind"])
    return {"http.host": (host, "--bind"), "http.port": (port, "--bind")} | flags_of(given)


def _address_of(name: str, text: str) -> Address:
    try:
        address = parse_address(text)
    except ConfigurationError as error:
        raise click.UsageError(f"Where is {name!r}? {error}") from None
    if not address.port:
        raise click.UsageError(f"{name!r} cannot be at port 0. Name the port that it printed.")
    return address


def _read_map(text: str) -> list[tuple[str, str]]:
    try:
        addresses = json.loads(text.lstrip("\ufeff"))
    except ValueError:
        addresses = None
    if not (isinstance(addresses, dict) and all(type(a) is str for a in addresses.values())):
        raise click.UsageError('--runner-map must be JSON like {"NAME": "tcp://HOST:PORT"}.')
    return list(addresses.items())


@click.command()
@click.argument("target", default=".")
@_host_options
@_option_with_variable(
    "--service-name", help="With a dependency's name, be its runner server instead."
)
@reload_option
@working_dir_option
@argument_options
@settings_options()
def start_http_server(target: str, reload: bool, working_dir: Path, **given: Any) -> None:
    """Serve TARGET over HTTP, with runners on other hosts.

    Any service or runner that --depends does not name runs here. All the hosts need one secret in
    CORKSERVE_RUNNER_TOKEN.
    """
    role = ServerRole(service_name=given["service_name"] or None, depends=_depends_of(given))
    run_server(Target(target, working_dir), _flags_with_bind(given), role, reload)


@click.command()
@click.argument("target", default=".")
@_option_with_variable("--runner-name", required=True, help="The service or runner to run.")
@_host_options
@working_dir_option
@argument_options
@settings_options(
    *("--grpc-port", "--metrics-port", "--api-workers", "--timeout-keep-alive"),
    *("--ssl-cert-reqs", "--ssl-ca-certs", "--id"),
)
def start_runner_server(target: str, runner_name: str, working_dir: Path, **given: Any) -> None:
    """Run one of TARGET's services or runners, for other hosts.

    Its one port takes their connections, and serves /livez, /readyz, /metrics and /status. All the
    hosts need one secret in CORKSERVE_RUNNER_TOKEN.
    """
    role = ServerRole(runner_name=runner_name, depends=_depends_of(given))
    run_server(Target(target, working_dir), _flags_with_bind(given), role)
