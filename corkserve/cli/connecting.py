"""How a command reaches a running server's /corkserve routes."""

from __future__ import annotations

import re
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from corkserve.cli.options import F, ca_file_option

if TYPE_CHECKING:
    import httpx

DEFAULT_URL = "http://127.0.0.1:3000"
_SHOWN_CHARS = 200
_STATUS_PAGE = re.compile(r"(?<!/)(/corkserve)?/status(\.json)?$")  # As copied from a browser.


def access_options(token_kind: str) -> Callable[[F], F]:
    """`token_kind` is "auth" or "admin". The admin token serves for both."""
    variables = dict.fromkeys(f"CORKSERVE_{kind.upper()}_TOKEN" for kind in (token_kind, "admin"))
    token = click.option(
        "--token",
        envvar=list(variables),
        show_envvar=True,
        help=f"The server's api_server.{token_kind}_token.",
    )
    return lambda command: token(ca_file_option(command))


def request(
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
        # The server's message may name the auth token, but all else needs the admin token.
        key = f"api_server.{'auth' if page == 'status.json' else 'admin'}_token"
        problem = "refused that token" if token else "needs a token"
        raise click.ClickException(f"{url} {problem}. Give its {key} with --token.")
    try:
        text = response.json()["error"]
    except (ValueError, KeyError, TypeError):
        text = (
            f"{response.text[:_SHOWN_CHARS]!r}. Give the URL of a corkserve server, with no route."
        )
    raise click.ClickException(f"{url} answered {response.status_code}: {text}")
