"""How the commands for saved models and for bundles print and delete what is stored."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import click
import yaml

from corkserve.cli.options import F

yes_option = click.option("-y", "--yes", "--assume-yes", is_flag=True, help="Do not ask first.")


def output_option(*formats: str) -> Callable[[F], F]:
    choice = click.Choice(formats)
    return click.option("-o", "--output", type=choice, default=formats[0], show_default=True)


def shown_size(size_bytes: float) -> str:
    size, units = size_bytes, ["B", "KiB", "MiB", "GiB"]
    while size >= 1024 and len(units) > 1:
        size, units = size / 1024, units[1:]
    return f"{size:.4g} {units[0]}"


def shown_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def print_table(rows: list[tuple[str, ...]]) -> None:
    """Never wrapped or cut, so that a tag can be copied."""
    cells = [["".join(filter(str.isprintable, cell)) or "-" for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def print_data(data: Any, output: str) -> None:
    if output == "json":
        click.echo(json.dumps(data, indent=2, default=str))
    else:
        click.echo(yaml.safe_dump(data, sort_keys=False, allow_unicode=True), nl=False)


def delete_all(
    written: Iterable[str],
    locate: Callable[[str], Iterable[Path]],
    delete: Callable[[str], None],
    yes: bool,
) -> None:
    """All are found first, so that a mistyped tag deletes nothing. An empty one is mistyped."""
    tags = (tag for each in written for tag in each.replace(",", " ").split() or [each])
    found = (folder for tag in tags for folder in locate(tag))
    exact = list(dict.fromkeys(f"{folder.parent.name}:{folder.name}" for folder in found))
    if not yes:
        click.confirm(f"Delete {', '.join(exact)}?", abort=True)
    for tag in exact:
        delete(tag)
        click.echo(f"Deleted {tag}")
