"""`corkserve init`, `build` and `containerize`: from an empty folder to an image."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from corkserve.bundles import containers, engines, store
from corkserve.bundles.template import write_project
from corkserve.cli.listing import output_option
from corkserve.cli.options import argument_options, working_dir_option


@click.command()
@click.argument("folder", default=".", type=click.Path(path_type=Path))
def init(folder: Path) -> None:
    """Write a small project in FOLDER: a service, a test and build settings."""
    name = write_project(folder)
    steps = [
        *[f"cd {shlex.quote(str(folder))}"] * (folder != Path()),
        "corkserve serve --development --reload",
        "pytest",
        "corkserve build",
        f"corkserve containerize {name}:latest",
    ]
    click.echo("\n  ".join([f"Wrote a project in {folder.absolute()}. Next:", *steps]))


@click.command()
@click.argument("target", default=".")
@click.option(
    "-f",
    "--bentofile",
    type=click.Path(path_type=Path),
    help="The build settings, if not in bentofile.yaml or pyproject.toml.",
)
@click.option("--name", help="The bundle's name. The default is the service's.")
@click.option("--version", help="The bundle's version. The default is a new one.")
@click.option("--label", "labels", multiple=True, metavar="KEY=VALUE", help="Add a label.")
@click.option("--platform", help="What to lock packages for: linux/amd64 or linux/arm64.")
@click.option("--no-cache", is_flag=True, help="Import the service and lock the packages again.")
@click.option("--containerize", "makes_image", is_flag=True, help="Also build an image.")
@working_dir_option
@argument_options
@output_option("default", "tag")
def build(
    target: str, working_dir: Path, bentofile: Path | None, output: str, **given: Any
) -> None:
    """Put a service's source, locked requirements and models in a tagged bundle.

    TARGET is a project's folder, or anything else that `corkserve serve` takes from the working
    directory.
    """
    from corkserve.bundles import builder

    if unpaired := [each for each in given["labels"] if "=" not in each[1:]]:
        raise click.UsageError(f"--label is {unpaired[0]!r}. Write it as KEY=VALUE.")
    engine = engines.choose_engine(None) if given["makes_image"] else None
    is_folder = (working_dir / target).is_dir()
    folder, service = (working_dir / target, None) if is_folder else (working_dir, target)
    labels = dict(each.split("=", 1) for each in given["labels"])
    bundle, is_new, notices = builder.build(
        folder,
        {"service": service, "name": given["name"], "labels": labels},
        file=bentofile,
        version=given["version"],
        platform=given["platform"],
        uses_cache=not given["no_cache"],
    )
    for notice in notices:
        click.echo(f"Notice: {notice}", err=True)
    if output == "tag":
        click.echo(f"__tag__:{bundle.tag}")  # As BentoML prints it, for scripts that cut it out.
    else:
        click.echo(f"Built {bundle.tag}" if is_new else f"Nothing has changed since {bundle.tag}")
        for tag in bundle.info.models.tags:
            click.echo(f"  with the model {tag}")
    if engine:
        _make_image(bundle, engine, (), ())


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, required=True, metavar="TAG [ENGINE'S FLAGS]")
@click.option(
    "-t",
    "--image-tag",
    "--docker-image-tag",
    "image_tags",
    multiple=True,
    help="A name for the image. The default is the bundle's tag.",
)
@click.option(
    "--backend",
    type=click.Choice(engines.ENGINES),
    help="The engine. The default is the first of docker, podman and buildah that works.",
)
@click.option("--base-image", help="Build on this image, which must have Python, pip and bash.")
@click.option("--opt", multiple=True, metavar="NAME[=VALUE]", help="A flag for the engine.")
@click.option(
    "--write",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Only write the Dockerfile and its files there.",
)
def containerize(words: tuple[str, ...], write: Path | None, **given: Any) -> None:
    """Build a container image that serves the bundle TAG.

    Any other flag, such as --no-cache or --build-arg, goes to the engine.
    """
    tag, flags = _split_tag(words)
    flags += [f"--{each.lstrip('-')}" for each in given["opt"]]
    if write is not None and flags:
        raise click.UsageError(
            f"--write runs no engine, so nothing would take {shlex.join(flags)}. Check the "
            "spelling, or give that to the engine when you build the folder."
        )
    bundle = store.get(tag)
    if given["base_image"]:
        bundle.info.image.base_image = given["base_image"]
    if write is not None:
        containers.write_context(bundle, write)
        click.echo(f"Wrote {write / 'Dockerfile'}, and the files that it copies")
    else:
        _make_image(bundle, engines.choose_engine(given["backend"]), given["image_tags"], flags)


def _split_tag(words: Sequence[str]) -> tuple[str, list[str]]:
    """A word after one of the engine's flags may be that flag's value, or the tag."""
    plain = [at for at, word in enumerate(words) if not word.startswith("-")]
    if not plain:
        raise click.UsageError("Name a bundle, as in `corkserve containerize NAME:latest`.")
    sure = (at for at in plain if at == 0 or "=" in words[at - 1] or at - 1 in plain)
    at = next(sure, plain[-1])
    return words[at], [*words[:at], *words[at + 1 :]]


def _make_image(
    bundle: store.Bundle, engine: str, image_tags: Sequence[str], flags: Sequence[str]
) -> None:
    image_tags, port = image_tags or [str(bundle.tag)], bundle.info.port
    containers.containerize(bundle, engine, image_tags, flags)
    program = {"buildx": "docker", "buildah": "podman"}.get(engine, engine)
    click.echo(f"Built the image {', '.join(image_tags)}. To serve it:", err=True)
    click.echo(f"  {program} run --rm -p {port}:{port} {image_tags[0]}", err=True)
