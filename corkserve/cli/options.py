"""The options, value types and helpers that several commands share."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


class Number(click.FloatRange):
    """A finite number above 0, or from 0 on."""

    def __init__(self, *, zero_allowed: bool = False, most: float | None = None) -> None:
        super().__init__(0, most, min_open=not zero_allowed)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class NumberList(click.ParamType):  # type: ignore[type-arg]  # Not generic in older releases.
    """Numbers with commas between them."""

    name = "N,N,..."

    def __init__(self, each: click.IntRange | click.FloatRange) -> None:
        self._each = each

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[Any]:
        parts = [part.strip() for part in value.strip(", ").split(",")]
        if any(len(part) == 3 and part.isdigit() and part[0] == "0" for part in parts[1:]):
            self.fail(f"commas separate the values in {value}. Write 1000 for 1,000.", param, ctx)
        return [self._each.convert(part, param, ctx) for part in parts]


def check_writable(file: Path) -> None:
    """Fails now, so that minutes of measuring are not lost for want of a place to save them."""
    if not (file.parent.is_dir() and os.access(file if file.exists() else file.parent, os.W_OK)):
        raise click.UsageError(f"{file} cannot be written. Name a file in a folder of yours.")


def refusal(name: str, advice: str) -> click.Command:
    """A hidden command for one of BentoML's. It takes any arguments, and fails with `advice`."""

    def refuse() -> None:
        raise click.ClickException(f"BentoML's `{name}` is not part of corkserve. {advice}")

    settings = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, settings, refuse, add_help_option=False, hidden=True)


def argument_options(command: F) -> F:
    """`--arg` and `--arg-file`, for a command that imports a target."""
    command = click.option(
        "--arg-file",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        is_eager=True,  # So that --arg wins, wherever it stands.
        expose_value=False,
        callback=_give_argument_file,
        help="A YAML or JSON file of values for use_arguments().",
    )(command)
    return click.option(
        "--arg",
        metavar="NAME=VALUE",
        multiple=True,
        expose_value=False,
        callback=_give_argument_pairs,
        help="A value for use_arguments(). Repeat it for more.",
    )(command)


def _give_argument_file(_ctx: click.Context, _param: click.Parameter, path: Path | None) -> None:
    if path is not None:
        from corkserve.configuration.arguments import give_arguments, read_argument_file

        give_arguments(read_argument_file(path))


def _give_argument_pairs(_ctx: click.Context, _param: click.Parameter, pairs: list[str]) -> None:
    for pair in pairs:
        from corkserve.configuration.arguments import give_arguments

        name, has_value, value = pair.partition("=")
        if not (name.strip() and has_value):
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE.")
        give_arguments({name.strip(): value})


payload_option = click.option(
    "--payload",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="What to send: JSON, JSON lines for a mix, .npy or an image. Made up if left out.",
)
ca_file_option = click.option(
    "--ca-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The authorities to trust for https, instead of the system's.",
)
model_option = click.option("--model", help="Load this model on the Open Inference Protocol route.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
working_dir_option = click.option(
    "--working-dir",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default=".",
    help="The folder that TARGET is imported from.",
)
