"""`doctor`, `set` and `profile`: the commands that use a running server's /corkserve routes."""

from __future__ import annotations

import json
import re
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from corkserve.cli.doctor_report import print_report
from corkserve.cli.options import F, Number, ca_file_option, check_writable, json_option
from corkserve.observability.snapshot import Snapshot

if TYPE_CHECKING:
    import httpx


_DEFAULT_URL = "http://127.0.0.1:3000"
_SHOWN_CHARS = 200
_STATUS_PAGE = re.compile(r"(?<!/)(/corkserve)?/status(\.json)?$")  # As copied from a browser.
# A key as `corkserve doctor` prints it, or the same for a service with one batched method.
_FULL_KEY = re.compile(r"(?:services|runners)\.(.+?)(?:\.methods\.([^.]+))?\.(batching\..+)")
_NEEDS_RESTART = re.compile(r"(services|runners|api_server|traffic|workers|threads)\b")

_method_option = click.option(
    "--method", help="Service.method, or either half. Not needed if only one fits."
)


def _access_options(token_kind: str) -> Callable[[F], F]:
    """`token_kind` is "auth" or "admin". The admin token serves for both."""
    variables = dict.fromkeys(f"CORKSERVE_{kind.upper()}_TOKEN" for kind in (token_kind, "admin"))
    token = click.option(
        "--token",
        envvar=list(variables),
        show_envvar=True,
        help=f"The server's api_server.{token_kind}_token.",
    )
    return lambda command: token(ca_file_option(command))


def _request(
    url: str,
    page: str,
    token: str | None,
    ca_file: Path | None,
    body: object = None,
    timeout_s: float = 30,
) -> httpx.Response:
    """Gets one of the pages under /corkserve, or posts `body` to it."""
    import httpx

    url = _STATUS_PAGE.sub("", (url if "://" in url else f"http://{url}").rstrip("/"))
    if token and not (token.isascii() and token.strip().isprintable()):
        raise click.UsageError("The token may hold only printable ASCII characters.")
    try:
        response = httpx.request(
            "GET" if body is None else "POST",
            f"{url}/corkserve/{page}",
            json=body,
            headers={"authorization": f"Bearer {token.strip()}"} if token else {},
            verify=url.startswith("https") and ssl.create_default_context(cafile=ca_file),
            timeout=timeout_s,
            trust_env=False,
        )
    except (httpx.HTTPError, httpx.InvalidURL, OSError, OverflowError) as error:
        advice = "Is it serving?"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            advice = "Name its authority with --ca-file."
        elif "[SSL" in str(error):
            advice = "If it does not serve HTTPS, use http://."
        raise click.ClickException(f"{url} does not answer: {error}. {advice}") from None
    if response.is_success:
        return response
    if response.status_code == 401:
        # The server's message may name the auth token, but a change needs the admin token.
        key = f"api_server.{'auth' if body is None else 'admin'}_token"
        problem = "refused that token" if token else "needs a token"
        raise click.ClickException(f"{url} {problem}. Give its {key} with --token.")
    try:
        text = response.json()["error"]
    except (ValueError, KeyError, TypeError):
        text = (
            f"{response.text[:_SHOWN_CHARS]!r}. Give the URL of a corkserve server, with no route."
        )
    raise click.ClickException(f"{url} answered {response.status_code}: {text}")


@click.command()
@click.argument("url", default=_DEFAULT_URL)
@json_option
@click.option("--strict", is_flag=True, help="Exit with 1 if requests fail, or on any warning.")
@_access_options("auth")
def doctor(url: str, as_json: bool, strict: bool, token: str | None, ca_file: Path | None) -> None:
    """Say whether the server at URL is healthy, what holds it back, and what to change.

    It judges by the last five minutes at most, so run it during real traffic, or just after.
    """
    try:
        body = _request(url, "status.json", token, ca_file).content
        snapshot = msgspec.json.decode(body, type=Snapshot)
    except msgspec.DecodeError as error:
        raise click.ClickException(f"{url} gave no corkserve status: {error}.") from None
    if as_json:
        keys = ("service", "health", "period_s", "outcomes", "workers", "findings")
        shown = {key: getattr(snapshot, key) for key in keys}
        click.echo(json.dumps(msgspec.to_builtins(shown), indent=2))
    else:
        print_report(snapshot)
    has_warning = any(finding.severity == "warning" for finding in snapshot.findings)
    if strict and (has_warning or snapshot.health in ("degraded", "failing")):
        raise SystemExit(1)


@click.command("set")
@click.argument("changes", nargs=-1, required=True, metavar="KEY=VALUE...")
@click.option("--url", default=_DEFAULT_URL, show_default=True)
@_method_option
@_access_options("admin")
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
    answer = _request(url, "batching", token, ca_file, body).json()
    for key, (before, after) in answer["changed"].items():
        click.echo(f"{answer['method']}: {key} {json.dumps(before)} -> {json.dumps(after)}")
    if not answer["changed"]:
        click.echo(f"{answer['method']} has those settings already.")
    for note in answer.get("notes", ()):
        click.echo(f"Note: {note}")
    if silent := answer["workers"] - answer["workers_confirmed"]:
        click.echo(f"{silent} of its workers did not answer, and will follow when they can.")


@click.command()
@click.argument("url", default=_DEFAULT_URL)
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
@_access_options("admin")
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
    response = _request(url, "profile", token, ca_file, body, timeout_s + 30)
    output.write_bytes(response.content)
    count = response.headers.get("x-batches")
    click.echo(f"Saved {count} of {batches} batches to {output}. Open it at ui.perfetto.dev.")
