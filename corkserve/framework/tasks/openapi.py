"""The routes of tasks in the OpenAPI document."""

from __future__ import annotations

from typing import Any

from corkserve.framework.application import Application

Json = dict[str, Any]

_TIME = {"type": ["string", "null"], "format": "date-time"}
_TASK = {
    "type": "object",
    "required": ["task_id", "status"],
    "properties": {
        "task_id": {"type": "string"},
        "status": {"enum": ["pending", "in_progress", "completed", "failed", "canceled"]},
        "created_at": _TIME,
        "executed_at": _TIME,
    },
}
_TASK_ID = {"name": "task_id", "in": "query", "required": True, "schema": {"type": "string"}}
_SUMMARIES = {
    "submit": "Store a request, to be answered later",
    "status": "The status of a task",
    "get": "The response of a task that has ended",
    "retry": "Submit the request of a task that has ended again",
    "cancel": "Cancel a task that has not ended",
}


def add_paths(document: Json, application: Application) -> None:
    document["components"]["schemas"]["corkserve.Task"] = _TASK
    content = {"application/json": {"schema": {"$ref": "#/components/schemas/corkserve.Task"}}}
    for route in application.routes:
        for action, (verb, path) in route.task_paths.items():
            own = document["paths"][route.path]["post"]
            operation = {
                "operationId": f"{route.method}.{action}",
                "tags": ["Tasks"],
                "summary": _SUMMARIES[action],
                "responses": own["responses"],
            }
            if action != "get":
                errors = {key: each for key, each in own["responses"].items() if key[0] != "2"}
                operation["responses"] = {"200": {"description": "The task.", "content": content}}
                operation["responses"] |= errors
            if action != "submit":
                operation["parameters"] = [_TASK_ID]
            elif "requestBody" in own:
                operation["requestBody"] = own["requestBody"]
            document["paths"][path] = {verb.lower(): operation}
