"""The status page: one document with no outside assets, which draws `/status.json`."""

from __future__ import annotations

import base64
import functools
import hashlib
from importlib.resources import files


@functools.cache
def status_page(root: str) -> tuple[str, str]:
    """The page and its Content-Security-Policy. `root` is the relative URL of the API's page."""
    page, style, script = (
        (files(__package__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    policy = (
        f"default-src 'none'; connect-src 'self'; img-src data:; style-src {_digest(style)}; "
        f"script-src {_digest(script)}"
    )
    return page.format(style=style, script=script, root=root), policy


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
