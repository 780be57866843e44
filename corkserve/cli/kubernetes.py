"""`corkserve kubernetes`: print the manifests that run a service on a cluster."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import BinaryIO

import click

from corkserve.cli.options import argument_options, working_dir_option
from corkserve.framework.startup.serve_options import Target


@click.command()
@click.argument("target", default=".")
@click.option(
    "--image",
    required=True,
    metavar="IMAGE",
    help="A bundle's image, or one with corkserve and the working directory in its WORKDIR.",
)
@click.option("--name", help="What the objects' names begin with. The default is the service's.")
@working_dir_option
@argument_options
def kubernetes(target: str, image: str, name: str | None, working_dir: Path) -> None:
    """Print Kubernetes manifests for TARGET, which may be a bundle.

    The API server and each runner become a Deployment that scales on its load. The configuration
    that is in force goes with them. TARGET is imported, but no model is loaded, and no cluster is
    contacted.
    """
    from corkserve.bundles.releases import release_of
    from corkserve.kubernetes.manifests import manifests
    from corkserve.kubernetes.text import instructions, to_yaml

    if not image or any(character.isspace() for character in image):
        raise click.UsageError("--image must be an image's name, such as registry.example/app:1.")
    with _take_stdout() as stdout:
        release, unpinned = release_of(Target(target, working_dir), image, name)
        stdout.write(to_yaml(manifests(release)).encode())
    for notice in release.notices:
        click.echo(f"Notice: {notice}", err=True)
    for warning in unpinned:
        click.echo(f"Warning: {warning}", err=True)
    click.echo(instructions(release), err=True)


def _take_stdout() -> BinaryIO:
    """From here on, all else goes to stderr: also from C code, from a child process, or at exit."""
    sys.stdout.flush()
    own = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return own
