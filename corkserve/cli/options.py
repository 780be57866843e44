"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path

import click

working_dir_option = click.option(
    "--working-dir",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default=".",
    help="The folder that TARGET is imported from.",
)
