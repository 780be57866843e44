"""`corkserve list`, `get`, `delete`, `export` and `import`: the store of bundles."""

from __future__ import annotations

from typing import Any

import click
import msgspec

from corkserve.bundles import layout, store
from corkserve.cli import listing


@click.command("list")
@click.argument("name", required=False)
@listing.output_option("table", "json", "yaml")
def list_bundles(name: str | None, output: str) -> None:
    """List every bundle, or the versions of NAME, the newest first."""
    found = store.list_bundles(name)
    if output != "table":
        listing.print_data([_summary(bundle) for bundle in found], output)
    elif found:
        listing.print_table([("TAG", "SIZE", "CREATED", "MODELS"), *map(_row, found)])
    else:
        click.echo(f"There are no bundles in {layout.root()}. `corkserve build` makes one.")


@click.command()
@click.argument("tag")
@listing.output_option("yaml", "json", "path")
def get(tag: str, output: str) -> None:
    """Show a bundle's manifest, or its folder."""
    bundle = store.get(tag)
    if output == "path":
        click.echo(bundle.path)
    else:
        listing.print_data(msgspec.to_builtins(bundle.info), output)


@click.command()
@click.argument("tags", nargs=-1, required=True)
@listing.yes_option
def delete(tags: tuple[str, ...], yes: bool) -> None:
    """Delete bundles (NAME:VERSION), or all the versions of a NAME."""
    listing.delete_all(tags, store.locate_all, store.delete, yes)


@click.command()
@click.argument("tag")
@click.argument("path", default=".")
def export(tag: str, path: str) -> None:
    """Write a bundle and its saved models to the file PATH, or into that folder."""
    click.echo(f"Exported to {store.export_bundle(tag, path)}")


@click.command("import")
@click.argument("path")
def import_bundle(path: str) -> None:
    """Add the bundle in a file that `corkserve export` wrote."""
    click.echo(f"Imported {store.import_bundle(path).tag}")


def _summary(bundle: store.Bundle) -> dict[str, Any]:
    return {
        "tag": str(bundle.tag),
        "size_bytes": bundle.file_size,
        "creation_time": bundle.creation_time.isoformat(),
        "models": bundle.info.models.tags,
        "path": bundle.path,
    }


def _row(bundle: store.Bundle) -> tuple[str, ...]:
    size, time = listing.shown_size(bundle.file_size), listing.shown_time(bundle.creation_time)
    return str(bundle.tag), size, time, ", ".join(bundle.info.models.tags)
