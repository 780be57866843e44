"""The two machine-readable descriptions: BentoML's /schema.json, and OpenAPI."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from corkserve._version import __version__
from corkserve.framework.codecs.schemas import TYPED_FRAMES, contains

Json = dict[str, Any]


class Described(Protocol):
    """A codec that can describe its route. It may also list `media_types` for clients to use."""

    def input_schema(self) -> Json: ...

    def output_schema(self) -> Json: ...

    def openapi_operation(self, components: Json) -> Json:
        """Return `requestBody` and `responses`, adding named models to `components["schemas"]`."""


@dataclass(frozen=True)
class RouteDoc:
    """What the documents and the page say of one route."""

    name: str
    route: str
    doc: str | None
    batchable: bool
    codec: Described
    is_task: bool = False


PROBES = {
    "/livez": "Whether the server is running",
    "/healthz": "The same as /livez",
    "/readyz": "Whether the server can answer calls",
}
ERRORS = {
    "400": "The body does not fit the method, or the method refused it.",
    "4XX": "The request was refused. The body says why.",
    "503": "The server is overloaded or not ready. Try again after Retry-After seconds.",
    "504": "The call did not finish in time.",
    "5XX": "The method failed. The server's log has the cause.",
}
_HEADERS = {
    "X-Priority": (
        {"type": "integer", "minimum": 1, "maximum": 999_999_999},
        "The call's place in the queue. 1 is the most urgent.",
    ),
    "X-Deadline-Ms": (
        {"type": "number", "minimum": 0},
        "How many milliseconds the caller will wait. A call that cannot make it is refused.",
    ),
}


def service_schema(name: str, description: str | None, routes: Sequence[RouteDoc]) -> Json:
    schema: Json = {
        "name": name,
        "type": "service",
        "paths": {route.route: {"mounted": False} for route in routes},
        "routes": [_route_schema(route) for route in routes],
    }
    if description:
        schema["description"] = description
    return schema


def _route_schema(route: RouteDoc) -> Json:
    entry: Json = {
        "name": route.name,
        "route": route.route,
        "batchable": route.batchable,
        "is_task": route.is_task,
        "input": route.codec.input_schema(),
        "output": route.codec.output_schema(),
    }
    if route.doc:
        entry["doc"] = inspect.cleandoc(route.doc)
    if media_types := getattr(route.codec, "media_types", None):
        entry["media_types"] = list(media_types)
        if contains(entry["input"], lambda node: node.get("type") == "dataframe"):
            entry["table_formats"] = [TYPED_FRAMES]
    return entry


def openapi_document(name: str, description: str | None, routes: Sequence[RouteDoc]) -> Json:
    components: Json = {"schemas": {"corkserve.Error": _error_schema()}}
    paths: Json = {}
    for route in routes:
        # In OpenAPI, braces would make a part of the route a variable.
        path = route.route.replace("{", "%7B").replace("}", "%7D")
        paths[path] = {"post": _operation(route, components)}
    for path, summary in PROBES.items():
        responses = {"200": _text("Yes."), "503": _text("No.")}
        paths.setdefault(path, {})["get"] = _probe(path, summary, responses)
    paths.setdefault("/metrics", {})["get"] = _probe(
        "/metrics", "Prometheus metrics", {"200": _text("All series, in the text format.")}
    )
    info = {"title": name, "version": f"corkserve {__version__}"}
    if description:
        info["description"] = inspect.cleandoc(description)
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": components}


def header_parameters() -> list[Json]:
    return [
        {"name": name, "in": "header", "schema": schema, "description": text}
        for name, (schema, text) in _HEADERS.items()
    ]


def _operation(route: RouteDoc, components: Json) -> Json:
    operation = {
        "operationId": route.name,
        "tags": ["Methods"],
        "parameters": header_parameters(),
        **route.codec.openapi_operation(components),
    }
    if route.doc:
        operation["description"] = inspect.cleandoc(route.doc)
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/corkserve.Error"}}}
    errors = {status: {"description": text, "content": content} for status, text in ERRORS.items()}
    operation["responses"] = dict(sorted({**errors, **operation.get("responses", {})}.items()))
    return operation


def _error_schema() -> Json:
    error = {
        "type": "object",
        "required": ["error"],
        "properties": {
            "error": {"type": "string"},
            "reason": {"type": "string", "description": "Why an overloaded server refused."},
            "detail": {"type": "array", "items": {"type": "object"}},
        },
    }
    return {"anyOf": [error, {"type": "array", "items": error}]}


def _probe(path: str, summary: str, responses: Json) -> Json:
    return {
        "operationId": f"server.{path[1:]}",
        "tags": ["Server"],
        "summary": summary,
        "responses": responses,
    }


def _text(description: str) -> Json:
    return {"description": description, "content": {"text/plain": {"schema": {"type": "string"}}}}
