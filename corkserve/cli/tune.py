"""`corkserve tune`: find the settings that serve the most traffic within a latency target."""

from __future__ import annotations

import json
import shlex
import signal
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from corkserve.bundles.serving import resolve_target
from corkserve.cli.options import (
    Number,
    NumberList,
    argument_options,
    check_writable,
    json_option,
    model_option,
    payload_option,
    working_dir_option,
)
from corkserve.configuration.arguments import as_variable, given_arguments

if TYPE_CHECKING:
    from corkserve.tuning.tune.target import TuneTarget
    from corkserve.tuning.tune.tuner import TuneResult


@click.command(context_settings={"show_default": True})
@click.argument("target", default=".")
@click.option("--latency-ms", type=Number(), required=True, help="The target for each request.")
@click.option(
    "--percentile", type=Number(most=100), default=99, help="The percentage that must meet it."
)
@click.option("--route", help="The route to load, if there are several.")
@model_option
@click.option("--method", help="The batchable method to tune, as Service.method, if it is unclear.")
@payload_option
@click.option(
    "--workers",
    type=NumberList(click.IntRange(1, 1024)),
    help="Worker counts to try. Otherwise they double, up to the cores, while that helps.",
)
@click.option("--max-batch-size", type=click.IntRange(1), help="Try no larger batch than this.")
@click.option("--duration", type=Number(), default=3, help="Seconds for each confirming run.")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="tuned.yaml",
    help="The configuration file to write.",
)
@click.option("--force", is_flag=True, help="Overwrite that file if it exists.")
@click.option("--token", help="A bearer token. The service's own auth_token if left out.")
@working_dir_option
@argument_options
@json_option
def tune(
    target: str,
    latency_ms: float,
    percentile: float,
    route: str | None,
    model: str | None,
    method: str | None,
    payload: Path | None,
    workers: list[int] | None,
    max_batch_size: int | None,
    duration: float,
    output: Path,
    force: bool,
    token: str | None,
    working_dir: Path,
    as_json: bool,
) -> None:
    """Find the settings that serve the most traffic within a latency target.

    TARGET is as for `corkserve serve`. It is served on loopback and loaded heavily, so run this on
    a quiet machine like the one that will serve it.
    """
    from corkserve.tuning.bench.table import figure
    from corkserve.tuning.tune import config_file
    from corkserve.tuning.tune.capacity import Goal
    from corkserve.tuning.tune.target import find_target
    from corkserve.tuning.tune.tuner import Tuner

    if model and route:
        raise click.UsageError("--model chooses the route. Leave out --route.")
    if (output.exists() or output.is_symlink()) and not force:
        raise click.ClickException(f"{output} exists. Add --force, or name another with --output.")
    check_writable(output)
    with redirect_stdout(sys.stderr):  # What a module prints on import would corrupt the JSON.
        tuned = find_target(*resolve_target(target, working_dir), route, model, method)
    tuned = replace(tuned, token=token or tuned.token)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its servers end with it.
    goal = Goal(latency_ms, percentile)
    with tempfile.TemporaryDirectory(prefix="corkserve-tune-") as folder:
        tuner = Tuner(tuned, goal, payload, duration, Path(folder), _print_stage)
        result = tuner.run(workers, max_batch_size)

    within = f"with {percentile:g}% answered within {latency_ms:g} ms"
    capacities = (
        f"predicted {figure(result.best.capacity_per_s)}, measured {figure(result.measured_per_s)}"
    )
    summary = f"Requests a second {within}: {capacities}."
    if as_json:
        click.echo(json.dumps(_as_json(tuned, result) | asdict(goal), indent=2))
    else:
        click.echo("\n\n".join([*_tables(tuned, result, latency_ms), summary]))
    for note in result.notes:
        click.echo(f"Note: {note}", err=True)
    if not result.measured_per_s:
        raise click.ClickException(
            f"No real run ended {within}, so {output} was not written. Raise --latency-ms."
        )
    comments = [f"Written by `corkserve tune` for {tuned.name}.", summary]
    _save(output, config_file.render(tuned, result.best.choice, comments), force)
    place = "" if working_dir == Path.cwd().resolve() else f" --working-dir {_quoted(working_dir)}"
    # This spelling beats the other, and so any file that the shell or a bundle names.
    variables = {"CORKSERVE_CONFIG": output, **as_variable(given_arguments())}
    prefix = " ".join(f"{name}={_quoted(value)}" for name, value in variables.items())
    command = f"{prefix} corkserve serve {_quoted(target)}{place}"
    click.echo(f"Wrote {output}. To use it:\n  {command}", err=as_json)


def _print_stage(text: str) -> None:
    click.secho(f"{text}...", err=True, dim=True)


def _quoted(word: object) -> str:
    return shlex.quote(str(word))


def _save(file: Path, text: str, force: bool) -> None:
    try:
        with file.open("w" if force else "x", encoding="utf-8") as opened:
            opened.write(text)
    except OSError as error:  # The result took minutes, so it is shown rather than lost.
        raise click.ClickException(f"{file}: {error.strerror}. It would hold:\n{text}") from None


def _as_json(tuned: TuneTarget, result: TuneResult) -> dict[str, Any]:
    return {
        "method": tuned.name,
        "route": tuned.path,
        "settings": asdict(result.best.choice),
        "predicted_per_s": result.best.capacity_per_s,
        "measured_per_s": result.measured_per_s,
        "curves": [asdict(curve) for curve in result.curves],
        "runs": [asdict(step) for step in result.runs],
        "notes": result.notes,
    }


def _tables(tuned: TuneTarget, result: TuneResult, latency_ms: float) -> list[str]:
    from corkserve.tuning.bench.steps import LoadSpec
    from corkserve.tuning.bench.table import aligned, figure, rows

    parts = []
    for curve in result.curves:
        costs = [
            ["Rows", *(str(point.rows) for point in curve.points)],
            ["Batch ms", *(figure(point.batch_ms) for point in curve.points)],
            ["Requests/s", *(figure(point.requests_per_s) for point in curve.points)],
        ]
        if any(point.mean_rows < 0.9 * point.rows for point in curve.points):
            costs.insert(1, ["Mean rows", *(f"{point.mean_rows:.1f}" for point in curve.points)])
        title = f"{tuned.name} on {curve.workers} worker{'s' * (curve.workers > 1)}, saturated"
        parts.append(f"{title}\n{aligned(costs)}\nStopped there: {curve.end}.")
    best = [["Workers", "Batch size", "Buckets", "Strategy", "Predicted/s", ""]]
    for each in result.predictions:
        choice, mark = each.choice, "chosen" if each is result.best else ""
        buckets = ",".join(map(str, choice.buckets)) or "-"
        settings = map(str, (choice.workers, choice.max_batch_size, buckets, choice.strategy))
        best.append([*settings, figure(each.capacity_per_s), mark])
    runs = sorted(result.runs, key=lambda step: step.rate or 0)
    return [
        *parts,
        f"Best in the simulator\n{aligned(best)}",
        f"Real runs of the chosen settings\n{aligned(rows(runs, LoadSpec(0, 0, 0, latency_ms)))}",
    ]
