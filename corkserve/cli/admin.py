"""`doctor`, `set` and `profile`: the commands that use a running server's /corkserve routes."""

from __future__ import annotations

import json
import re
from pathlib import Path

import click
import msgspec

from corkserve.cli.connecting import DEFAULT_URL, access_options, request
from corkserve.cli.doctor_report import print_report
from corkserve.cli.options import Number, check_writable, json_option
from corkserve.observability.snapshot import Snapshot

# A key as `corkserve doctor` prints it, or the same for a service with one batched method.
_FULL_KEY = re.compile(r"(?:services|runners)\.(.+?)(?:\.methods\.([^.]+))?\.(batching\..+)")
_NEEDS_RESTART = re.compile(r"(services|runners|api_server|traffic|workers|threads)\b")

_method_option = click.option(
    "--method", help="Service.method, or either half. Not needed if only one fits."
)


@click.command()
@click.argument("url", default=DEFAULT_URL)
@json_option
@click.option("--strict", is_flag=True, help="Exit with 1 if requests fail, or on any warning.")
@access_options("auth")
def doctor(url: str, as_json: bool, strict: bool, token: str | None, ca_file: Path | None) -> None:
    """Say whether the server at URL is healthy, what holds it back, and what to change.

    It judges by the last five minutes at most, so run it during real traffic, or just after.
    """
    try:
        body = request(url, "status.json", token, ca_file).content
        snapshot = msgspec.json.decode(body, type=Snapshot)
    except msgspec.DecodeError as error:
        raise click.ClickException(f"{url} gave no corkserve status: {error}.") from None
    if as_json:
        keys = ("service", "health", "period_s", "outcomes", "workers", "rollout", "findings")
        shown = {key: getattr(snapshot, key) for key in keys}
        click.echo(json.dumps(msgspec.to_builtins(shown), indent=2))
    else:
        print_report(snapshot)
    has_warning = any(finding.severity == "warning" for finding in snapshot.findings)
    if strict and (has_warning or snapshot.health in ("degraded", "failing")):
        raise SystemExit(1)


@click.command("set")
@click.argument("changes", nargs=-1, required=True, metavar="KEY=VALUE...")
@click.option("--url", default=DEFAULT_URL, show_default=True)
@_method_option
@access_options("admin")
def set_(
    changes: tuple[str, ...], url: str, method: str | None, token: str | None, ca_file: Path | None
) -> None:
    """Change one method's batching settings while it serves, as in max_batch_size=16.

    The change lasts until the server stops. No request is lost, and no process restarts.
    """
    batching: dict[str, str | None] = {}
    for change in changes:
        key, has_value, value = change.partition("=")
        if not has_value and ":" in change:
            raise click.UsageError(f"Name the server as --url {change}.")
        if not has_value:
            raise click.UsageError(f"{change} has no value. Write it as max_batch_size=16.")
        if full := _FULL_KEY.fullmatch(key):
            named, key = ".".join(filter(None, full.group(1, 2))), full[3]
            if method not in (None, named, full[1], full[2]):
                raise click.UsageError("Change one method at a time.")
            method = named if full[2] else method or named
        elif _NEEDS_RESTART.match(key):
            raise click.UsageError(
                f"Only batching settings change while a server runs. Restart it with {key} in "
                "BENTOML_CONFIG_OPTIONS or its configuration file."
            )
        batching[key] = None if value in ("", "null") else value
    body = {"method": method, "batching": batching}
    answer = request(url, "batching", token, ca_file, body).json()
    for key, (before, after) in answer["changed"].items():
        click.echo(f"{answer['method']}: {key} {json.dumps(before)} -> {json.dumps(after)}")
    if not answer["changed"]:
        click.echo(f"{answer['method']} has those settings already.")
    for note in answer.get("notes", ()):
        click.echo(f"Note: {note}")
    if silent := answer["workers"] - answer["workers_confirmed"]:
        click.echo(f"{silent} of its workers did not answer, and will follow when they can.")


@click.command()
@click.argument("url", default=DEFAULT_URL)
@_method_option
@click.option("--batches", "-n", type=click.IntRange(1, 1000), default=10, show_default=True)
@click.option(
    "--timeout",
    "timeout_s",
    type=Number(most=3600),
    default=60,
    show_default=True,
    help="Seconds to wait for them. Then fewer are saved.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    default="trace.json",
    show_default=True,
)
@access_options("admin")
def profile(
    url: str,
    method: str | None,
    batches: int,
    timeout_s: float,
    output: Path,
    token: str | None,
    ca_file: Path | None,
) -> None:
    """Save a PyTorch profiler trace of the next batches of the server at URL."""
    check_writable(output)
    click.echo(f"Waiting up to {timeout_s:g} s for {batches} batches.", err=True)
    body = {"method": method, "batches": batches, "timeout_s": timeout_s}
    response = request(url, "profile", token, ca_file, body, timeout_s + 30)
    output.write_bytes(response.content)
    count = response.headers.get("x-batches")
    click.echo(f"Saved {count} of {batches} batches to {output}. Open it at ui.perfetto.dev.")
