"""The page at /: each method's types, a curl line and a form that calls it.

The page is one file that loads nothing. Everything a user wrote passes through `escape` or
`to_html`, and the script handles it only as text.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from corkserve.framework.apidocs.documents import ERRORS, RouteDoc
from corkserve.framework.apidocs.examples import example, is_file, is_too_large_to_show, type_name
from corkserve.framework.codecs.schemas import Schema

_BASE_URL = '<span class="base">http://localhost:3000/</span>'  # The script puts in the real one.
_LINKS = ("docs.json", "schema.json", "metrics", "readyz")
_MORE_ERRORS = {  # Those that OpenAPI has under 4XX.
    "401": "The server needs a token or an API key, and the request has none that is valid.",
    "413": "The body is too large, or has too many rows.",
    "415": "The method does not take that Content-Type.",
    "429": "Too many requests are in progress. Try again shortly.",
}


def api_page(name: str, description: str | None, routes: Sequence[RouteDoc]) -> str:
    assets = files(__package__)
    methods = "".join(
        f'<a href="#method-{index}">{escape(route.name)}</a>' for index, route in enumerate(routes)
    )
    links = "".join(f'<a href="./{link}">/{link}</a>' for link in _LINKS)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(name)}</title>
<link rel="icon" href="data:,">
<style>{(assets / "page.css").read_text("utf-8")}</style>
</head>
<body>
<nav>
<h2>Methods</h2>{methods}
<h2>Server</h2><a href="./corkserve/status">Status</a><a href="#errors">Errors</a>{links}
<label><h2>Bearer token</h2><input id="token" type="password" placeholder="if required"></label>
</nav>
<main>
<header><h1>{escape(name)}</h1>{_prose(description)}</header>
{"".join(_section(index, route) for index, route in enumerate(routes))}
{_errors()}
<footer>Served by corkserve</footer>
</main>
<script>{(assets / "page.js").read_text("utf-8")}</script>
</body>
</html>
"""


def _prose(text: str | None) -> str:
    from corkserve.framework.apidocs.markdown import to_html  # The documents need no parser.

    return f'<div class="doc">{to_html(text)}</div>' if text else ""


def _errors() -> str:
    rows = "".join(
        f'<tr id="error-{status}"><th>{status}</th><td>{text}</td></tr>'
        for status, text in sorted((ERRORS | _MORE_ERRORS).items())
    )
    return f"""<section id="errors">
<h2>Errors</h2>
<p class="doc">An error's body is JSON with its message. A stream that fails after its first item
ends early. <a href="./corkserve/status">The status page</a> counts the errors.</p>
<table>{rows}</table>
</section>"""


def _section(index: int, route: RouteDoc) -> str:
    takes, returns = route.codec.input_schema(), route.codec.output_schema()
    tags = ["batched"] * route.batchable + ["stream"] * bool(returns.get("is_stream"))
    tags += ["task"] * route.is_task
    mode, controls, curl_options = _request(takes)
    accept = "*/*"
    if returns.get("is_stream"):
        curl_options = f" --no-buffer{curl_options}"
        if returns.get("type") not in (None, "string", "file"):  # Or they would run together.
            accept = "application/x-ndjson"
            curl_options += _options(f"-H 'Accept: {accept}'")
    path = quote(route.route.lstrip("/"))
    return f"""
<section id="method-{index}">
<h2><span class="verb">POST</span> {escape(route.route)}
{"".join(f'<span class="tag">{tag}</span>' for tag in tags)}</h2>
{_prose(route.doc)}{_task_note(route.route) if route.is_task else ""}
<div class="columns">
<div>
<h3>Takes</h3>{_parameters(takes)}
<h3>Returns</h3><code class="type">{escape(type_name(returns))}</code>
<h3>From a shell</h3>
<pre class="curl">curl {_BASE_URL}{escape(path + curl_options)}</pre>
</div>
<form action="./{escape(path)}" data-mode="{mode}" data-accept="{accept}">
<h3>Try it</h3>{controls}
<p class="send"><button>Send</button> <button type="button" class="stop" hidden>Stop</button>
<span class="status" role="status"></span></p>
<p class="meaning note"></p>
<pre class="reply" hidden></pre>
</form>
</div>
</section>"""


def _task_note(path: str) -> str:
    return (
        f'<p class="doc">To run it as a task, POST the same body to <code>{escape(path)}/submit'
        "</code>. Then GET <code>status</code> or <code>get</code> beside it, with "
        "<code>?task_id=</code>.</p>"
    )


def _parameters(schema: Schema) -> str:
    if "properties" not in schema:
        return f'<code class="type">{escape(type_name(schema))}</code> as the whole body'
    rows = []
    for name, field in schema["properties"].items():
        note = "" if name in schema.get("required", ()) else "optional"
        if "default" in field:
            note = "= " + _json(field["default"])
        rows.append(
            f'<tr><th>{escape(name)}</th><td><code class="type">{escape(type_name(field))}</code> '
            f'<span class="note">{escape(note)}</span>'
            f"{_prose(str(field.get('description', '')))}</td></tr>"
        )
    return f"<table>{''.join(rows)}</table>" if rows else '<span class="note">Nothing</span>'


def _request(schema: Schema) -> tuple[str, str, str]:
    """How the script sends the form, the form's controls, and the rest of the curl line."""
    fields: dict[str, Schema] = schema.get("properties", {})
    if schema.get("type") == "file":
        return "file", _control("file", schema), _options("--data-binary @FILE")
    if schema.get("type") == "string":
        text = str(example(schema))
        options = _options("-H 'Content-Type: text/plain'", f"--data-raw {shlex.quote(text)}")
        return "text", _textarea(text), options
    if is_too_large_to_show(schema):
        options = _options("-H 'Content-Type: application/x-npy'", "--data-binary @FILE.npy")
        return "npy", _control("tensor", schema), options
    if any(map(_is_upload, fields.values())):
        values = example({**schema, "examples": None, "required": schema.get("required", ())})
        parts = [
            f"-F {shlex.quote(name + '=@FILE' + '.npy' * is_too_large_to_show(field))}"
            if _is_upload(field)
            else f"--form-string {shlex.quote(f'{name}={_json(values[name])}')}"
            for name, field in fields.items()
            if name in values
        ]
        controls = [_control(name, field, values.get(name)) for name, field in fields.items()]
        return "form", "".join(controls), _options(*parts)
    body = example(schema)
    options = _options("-H 'Content-Type: application/json'", f"-d {shlex.quote(_json(body))}")
    return "json", _textarea(_one_field_a_line(body)), options


def _is_upload(schema: Schema) -> bool:
    return is_file(schema) or is_too_large_to_show(schema)


def _control(name: str, schema: Schema, value: Any = None) -> str:
    if is_too_large_to_show(schema):
        attributes = 'type="file" accept=".npy"'
    elif is_file(schema):
        attributes = 'type="file"' + " multiple" * (schema.get("type") == "array")
    else:
        attributes = f'value="{escape("" if value is None else _json(value))}"'
    return f'<label>{escape(name)}<input name="{escape(name)}" {attributes}></label>'


def _textarea(text: str) -> str:
    rows = min(max(text.count("\n") + 1, 3), 16)
    return f'<textarea rows="{rows}" spellcheck="false" aria-label="Body">{escape(text)}</textarea>'


def _one_field_a_line(body: Any) -> str:
    if not isinstance(body, dict) or not body:
        return _json(body)
    return "{\n" + ",\n".join(f"  {_json(k)}: {_json(v)}" for k, v in body.items()) + "\n}"


def _options(*options: str) -> str:
    return "".join(f" \\\n  {option}" for option in options)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
