"""The `corkserve` command. A subcommand's module is loaded only when it is used."""

from __future__ import annotations

import pkgutil
from typing import Any

import click

from corkserve._version import __version__
from corkserve.cli.options import refusal
from corkserve.exceptions import CorkserveException

# Each command, and the module and function that have it.
_COMMANDS = {
    "bench": "bench:bench",
    "build": "build:build",
    "config": "config:config",
    "containerize": "build:containerize",
    "delete": "bundles:delete",
    "doctor": "admin:doctor",
    "export": "bundles:export",
    "get": "bundles:get",
    "import": "bundles:import_bundle",
    "init": "build:init",
    "kubernetes": "kubernetes:kubernetes",
    "list": "bundles:list_bundles",
    "models": "models:models",
    "profile": "admin:profile",
    "rollout": "rollout:rollout",
    "serve": "serve:serve",
    "set": "admin:set_",
    "start-http-server": "hosts:start_http_server",
    "start-runner-server": "hosts:start_runner_server",
    "tune": "tune:tune",
}
_ALIASES = {"serve-http": "serve", "model": "models"}
_BENTOML_COMMANDS = (
    *("push", "pull", "deploy", "deployment", "cloud", "code", "secret", "api-token", "env"),
    "serve-grpc",
)
_ADVICE = (
    "corkserve has no cloud. Move a bundle with `corkserve export`, or deploy it with `corkserve "
    "containerize` and `corkserve kubernetes`. For gRPC, use `corkserve serve --grpc-port`."
)


class _Commands(click.Group):
    """Imports a subcommand when it is asked for, and prints our errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = _ALIASES.get(cmd_name, cmd_name)
        if name in _BENTOML_COMMANDS:
            return refusal(name, _ADVICE)
        if name not in _COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"{__name__}.{_COMMANDS[name]}")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CorkserveException as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="corkserve", message="%(prog)s %(version)s")
def main() -> None:
    """Model serving with batching that tunes itself."""
