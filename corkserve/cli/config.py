"""`corkserve config`: each effective setting and where it came from."""

from __future__ import annotations

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from corkserve.bundles.serving import resolve_target
from corkserve.cli.options import argument_options, json_option, working_dir_option
from corkserve.configuration.key_file import parse_key_file, read_key_file
from corkserve.configuration.resolve import Resolved, resolve

if TYPE_CHECKING:
    from corkserve.framework.application import Application

_MAX_VALUE_WIDTH = 24  # a longer value pushes only its own source to the right


@click.command()
@click.argument("target", required=False)
@working_dir_option
@argument_options
@json_option
def config(target: str | None, working_dir: Path, as_json: bool) -> None:
    """Print each effective setting and where it came from.

    With TARGET, this includes what its code sets, for each service and method. TARGET is imported,
    but no model is loaded. The file of API keys is checked too.
    """
    source_of = click.get_current_context().get_parameter_source
    if target:
        target, working_dir = resolve_target(target, working_dir)
    elif ParameterSource.COMMANDLINE in (source_of("arg"), source_of("arg_file")):
        raise click.UsageError("--arg and --arg-file need a TARGET, as in `corkserve config .`")
    application = _load(target, working_dir) if target else None
    resolved = resolve(application.declared() if application else [])
    notices = [*(application.notices if application else ()), *resolved.notices]
    if path := resolved.settings.server.api_keys_file:
        _check_key_file(path, target, working_dir)
    if as_json:
        values = {key: asdict(value) for key, value in resolved.values.items()}
        click.echo(json.dumps({"values": values, "notices": notices}, indent=2))
        return
    _print_table(resolved)
    for notice in notices:
        click.echo(f"Notice: {notice}", err=True)


def _load(target: str, working_dir: Path) -> Application:
    from corkserve.framework.startup.targets import load_target

    with redirect_stdout(sys.stderr):  # what a module prints on import would corrupt the JSON
        return load_target(target, working_dir)


def _check_key_file(path: str, target: str | None, working_dir: Path) -> None:
    if target:  # A path in code is relative to the folder that the server runs in.
        from corkserve.framework.startup.targets import locate

        path = str(locate(target, working_dir).folder / path)
    parse_key_file(read_key_file(path), path)


def _print_table(resolved: Resolved) -> None:
    """One whole key on each line, so that it can be searched for and pasted."""
    key_width = max(map(len, resolved.values))
    for key, effective in resolved.values.items():
        value = json.dumps(effective.value, ensure_ascii=False)
        line = f"{key:{key_width}}  {value:{_MAX_VALUE_WIDTH}}  {effective.source}"
        click.secho(line, bold=effective.source != "default")
