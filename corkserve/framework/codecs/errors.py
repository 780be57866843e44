"""Errors as HTTP responses, with BentoML's statuses and body shapes."""

from __future__ import annotations

import json
import math
from http import HTTPStatus
from typing import Any

from pydantic_core import ValidationError

from corkserve.exceptions import CorkserveException, InvalidArgument, Overloaded
from corkserve.framework.codecs.base import Response
from corkserve.framework.codecs.media import JSON
from corkserve.runners.libraries import STARLETTE_ERROR, is_instance
from corkserve.runners.rpc.failures import as_our_error, error_status, shown_traceback

_HIDDEN = "The server could not answer this request. Its log has the cause."
_DENIED = "This request is not authorized."
_MOST_DETAILS = 20
_MOST_ERRORS_TO_READ = 10_000


class InvalidBody(InvalidArgument):
    """A body could not be parsed, or does not fit the method's hints."""

    def __init__(self, message: str = "", detail: list[dict[str, Any]] | None = None) -> None:
        super().__init__(message)
        self.detail = detail or []

    @classmethod
    def unreadable(cls, kind: str, cause: Exception) -> InvalidBody:
        """`cause` must be an error whose text does not quote the body at length."""
        detail = {"type": f"{kind}_invalid", "loc": [], "msg": shorten(str(cause), 300)}
        return cls("1 validation error for Input", [detail])

    @classmethod
    def from_pydantic(cls, error: ValidationError, title: str = "Input") -> InvalidBody:
        count = error.error_count()
        summary = f"{count} validation error for {title}"  # Never plural: clients match on it.
        return cls(summary, validation_details(error))


def validation_details(error: ValidationError) -> list[dict[str, Any]]:
    """The first few errors, without the input. Text that may quote the input is shortened."""
    if error.error_count() > _MOST_ERRORS_TO_READ:
        return []
    return [
        {
            **entry,
            "loc": [shorten(key, 100) if isinstance(key, str) else key for key in entry["loc"]],
            "msg": shorten(entry["msg"], 300),
        }
        for entry in error.errors(include_input=False, include_context=False)[:_MOST_DETAILS]
    ]


def response_in_v2() -> InvalidArgument:
    return InvalidArgument(
        "This method returned a Starlette response, which the Open Inference Protocol cannot "
        "carry. Call the method's own route."
    )


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "..."


def public_message(error: BaseException) -> str:
    """What a caller would be told of it."""
    body = json.loads(error_response(error)[2])
    return str((body[0] if isinstance(body, list) else body)["error"])


def error_response(error: BaseException) -> Response:
    """Render any error. Only what the caller may see goes into the body."""
    error = as_our_error(error)
    if isinstance(error, ValidationError):
        error = InvalidBody.from_pydantic(error, shorten(error.title, 100))
    if isinstance(error, CorkserveException):
        status, is_public = error_status(error.error_code), error._is_public
        message = str(getattr(error, "message", error))
    elif is_instance(error, STARLETTE_ERROR):
        status, is_public = error_status(vars(error)["status_code"]), False
        message = str(vars(error)["detail"])
    else:
        status, is_public, message = 500, False, ""

    message = shorten(message, 4000)
    body: Any
    if isinstance(error, InvalidBody):
        body = {"error": message, "detail": error.detail}
    elif status >= 500:
        shown = message if is_public else shown_traceback(error) if status == 500 else ""
        body = {"error": shown or _HIDDEN}
    elif status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        body = {"error": message if is_public and message else _DENIED}
    elif status == HTTPStatus.TOO_MANY_REQUESTS or isinstance(error, Overloaded):
        body = {"error": message}
    else:
        body = [{"error": message}]

    headers = []
    if isinstance(error, Overloaded):
        body["reason"] = error.reason
        wait_s = math.ceil(error.retry_after_s) if math.isfinite(error.retry_after_s) else 1
        headers.append((b"retry-after", b"%d" % max(1, wait_s)))
    return status, JSON, _to_json(body).encode(), headers


# The standard encoder escapes lone surrogates, which the faster ones refuse.
_to_json = json.JSONEncoder(separators=(",", ":")).encode
