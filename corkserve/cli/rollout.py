"""`corkserve rollout`: moves a running server to another version of a saved model."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from corkserve.cli.connecting import DEFAULT_URL, access_options, request
from corkserve.cli.doctor_report import describe_rollout
from corkserve.cli.options import F, Number, json_option
from corkserve.observability.rollouts import RolloutStatus

_FIRST_POLL_S, _LONGEST_POLL_S = 0.1, 2.0  # Each poll is a line in the server's access log.
# A change waits for every API server, and for one that is hung until its traffic.timeout.
_ANSWER_S = 600


class _Answer(msgspec.Struct):
    """What each of the server's rollout routes returns."""

    rollout: RolloutStatus | None
    detail: str = ""  # Such as the traceback of a load that failed.


class _Percent(click.ParamType):  # type: ignore[type-arg]  # Not generic in older releases.
    """A percentage, with or without its sign, as a ratio."""

    name = "percent"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        with contextlib.suppress(ValueError):
            if 0 <= (percent := float(str(value).strip().removesuffix("%"))) <= 100:
                return percent / 100
        raise click.BadParameter(f"{value!r} is not a percentage from 0 to 100.", ctx, param)


def _server_options(command: F) -> F:
    url: Callable[[F], F] = click.option("--url", default=DEFAULT_URL, show_default=True)
    return url(json_option(access_options("admin")(command)))


@click.group()
def rollout() -> None:
    """Try another version of a saved model on a running server, then promote it or roll it back."""


@rollout.command()
@click.argument("models", nargs=-1, required=True, metavar="NAME[:VERSION]...")
@click.option(
    "--share", type=_Percent(), default=10, show_default=True, help="Of the requests, in percent."
)
@click.option(
    "--max-error-rate",
    type=_Percent(),
    default=5,
    show_default=True,
    help="Roll back if the canary's is this many percentage points above the stable version's.",
)
@click.option(
    "--no-retry",
    is_flag=True,
    help="Run no request on both sides, not even one that would run again after a crash.",
)
@click.option(
    "--load-timeout",
    "load_timeout_s",
    type=Number(),
    default=600,
    show_default=True,
    help="Roll back if the canary has not loaded in this many seconds.",
)
@click.option(
    "--drain-timeout",
    "drain_timeout_s",
    type=Number(),
    default=3600,
    show_default=True,
    help="Seconds for the streams and tasks of the workers that a promotion or a rollback drops.",
)
@_server_options
def start(
    models: tuple[str, ...],
    share: float,
    max_error_rate: float,
    no_retry: bool,
    load_timeout_s: float,
    drain_timeout_s: float,
    as_json: bool,
    **server: Any,
) -> None:
    """Start workers on a version, the newest by default, and send them a share of the requests.

    Returns once they have loaded. Exits with 1 if they were rolled back.
    """
    body = {"models": models, "share": share, "max_error_rate": max_error_rate}
    timeouts_s = {"load_timeout_s": load_timeout_s, "drain_timeout_s": drain_timeout_s}
    answer = _ask("start", {**body, "retry": not no_retry, **timeouts_s}, **server)
    assert answer.rollout is not None
    click.echo(answer.rollout.heading(), err=True)
    poll_s = _FIRST_POLL_S
    while answer.rollout is not None and answer.rollout.state == "loading":
        time.sleep(poll_s := min(poll_s * 1.2, _LONGEST_POLL_S))
        answer = _ask("status", None, **server)
    _show(answer, as_json)
    if answer.rollout is None or answer.rollout.state == "rolled back":
        raise SystemExit(1)


@rollout.command()
@_server_options
def status(as_json: bool, **server: Any) -> None:
    """Show the errors and the latency of both versions, side by side."""
    _show(_ask("status", None, **server), as_json)


@rollout.command()
@click.argument("percent", type=_Percent())
@_server_options
def share(percent: float, as_json: bool, **server: Any) -> None:
    """Send the canary PERCENT of the requests from now on."""
    _show(_ask("share", {"share": percent}, **server), as_json)


@rollout.command()
@_server_options
def promote(as_json: bool, **server: Any) -> None:
    """Send the canary all requests, and stop the workers that it replaces."""
    _show(_ask("promote", {}, **server), as_json)


@rollout.command()
@_server_options
def rollback(as_json: bool, **server: Any) -> None:
    """Send the stable version all requests, and stop the canary."""
    _show(_ask("rollback", {}, **server), as_json)


def _ask(action: str, body: object, url: str, token: str | None, ca_file: Path | None) -> _Answer:
    response = request(url, f"rollout/{action}", token, ca_file, body, _ANSWER_S)
    try:
        return msgspec.json.decode(response.content, type=_Answer)
    except msgspec.DecodeError as error:
        raise click.ClickException(f"{url} gave no corkserve rollout: {error}.") from None


def _show(answer: _Answer, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(answer), indent=2))
    elif answer.rollout is None:
        click.echo("This server has had no rollout.")
    else:
        click.echo("\n".join(filter(None, (*describe_rollout(answer.rollout), answer.detail))))
