"""`corkserve models`: look into the model store, delete from it, and move models between stores."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
import yaml

from corkserve.adapters.store import catalog, folders, transfer
from corkserve.adapters.store.manifest import MANIFEST
from corkserve.adapters.store.model import Model
from corkserve.cli import listing
from corkserve.cli.options import refusal


@click.group()
def models() -> None:
    """List, show, delete, export and import saved models."""


for _name in ("pull", "push"):
    models.add_command(refusal(_name, "Use `corkserve models export` and `import`."))


@models.command("list")
@click.argument("name", required=False)
@listing.output_option("table", "json", "yaml")
def list_models(name: str | None, output: str) -> None:
    """List every model, or the versions of NAME, the newest first."""
    found = sorted(catalog.list_models(name), key=lambda model: model.creation_time, reverse=True)
    if output != "table":
        listing.print_data([_summary(model) for model in found], output)
    elif found:
        listing.print_table([("TAG", "MODULE", "SIZE", "CREATED", "STORE"), *map(_row, found)])
    else:
        click.echo(f"There are no models in {' or '.join(map(str, folders.all_roots()))}.")


@models.command()
@click.argument("tag")
@listing.output_option("yaml", "json", "path")
def get(tag: str, output: str) -> None:
    """Show a model's manifest, or its folder."""
    model = catalog.get(tag)
    if output == "path":
        click.echo(model.path)
    else:
        listing.print_data(yaml.safe_load(Path(model.path_of(MANIFEST)).read_bytes()), output)


@models.command()
@click.argument("tags", nargs=-1, required=True)
@listing.yes_option
def delete(tags: tuple[str, ...], yes: bool) -> None:
    """Delete versions (NAME:VERSION), or all the versions of a NAME."""
    listing.delete_all(tags, catalog.locate_deletable, catalog.delete, yes)


@models.command()
@click.argument("tag")
@click.argument("path", default=".")
def export(tag: str, path: str) -> None:
    """Write a model to an archive at PATH, or in PATH if that is a folder."""
    exact = catalog.get(tag).tag
    click.echo(f"Exported {exact} to {transfer.export_model(exact, path)}")


@models.command("import")
@click.argument("path")
def import_model(path: str) -> None:
    """Add the model in an archive that corkserve or BentoML exported."""
    click.echo(f"Imported {transfer.import_model(path).tag}")


def _summary(model: Model) -> dict[str, Any]:
    return {
        "tag": str(model.tag),
        "module": model.info.module,
        "size_bytes": model.file_size,
        "creation_time": model.creation_time.isoformat(),
        "path": model.path,
    }


def _row(model: Model) -> tuple[str, ...]:
    return (
        str(model.tag),
        model.info.module,
        listing.shown_size(model.file_size),
        listing.shown_time(model.creation_time),
        "corkserve" if Path(model.path).parents[1] == folders.own_root() else "BentoML (read-only)",
    )
