"""Errors whose class says who is at fault, and so which HTTP status the caller gets.

The message of a 4xx error reaches the caller. The message of a 5xx error stays in the log, unless
corkserve wrote it itself and knows that it holds nobody's data (`_is_public`).
"""

from __future__ import annotations

from http import HTTPStatus

__all__ = [
    "BadInput",
    "BentoMLConfigException",
    "BentoMLException",
    "ConfigurationError",
    "CorkserveException",
    "DeadlineExceeded",
    "ImportServiceError",
    "InternalServerError",
    "InvalidArgument",
    "MissingDependencyException",
    "NotFound",
    "Overloaded",
    "RemoteException",
    "RowCountError",
    "ServiceUnavailable",
    "StateException",
    "UnprocessableEntity",
    "UnsupportedFeature",
    "WorkerLost",
]


class CorkserveException(Exception):
    """The base of every corkserve error. Subclass it and set `error_code` to choose a status."""

    error_code: HTTPStatus = HTTPStatus.INTERNAL_SERVER_ERROR
    _is_public = False

    def __init__(self, message: str = "", *, error_code: HTTPStatus | int | None = None) -> None:
        super().__init__(message)
        self.message = message
        if error_code is not None:
            self.error_code = HTTPStatus(error_code)


class InvalidArgument(CorkserveException):
    """The request is wrong (400)."""

    error_code = HTTPStatus.BAD_REQUEST


class BadInput(InvalidArgument):
    """The request's body cannot be read (400)."""


class NotFound(CorkserveException):
    """A route, model or other named thing does not exist (404)."""

    error_code = HTTPStatus.NOT_FOUND


class UnprocessableEntity(CorkserveException):
    """The request is well-formed, but cannot be acted on (422)."""

    error_code = HTTPStatus.UNPROCESSABLE_ENTITY


class InternalServerError(CorkserveException):
    """The service is at fault (500)."""


class RemoteException(CorkserveException):
    """A request to another service failed. `error_code` is the status that it answered with."""


class ServiceUnavailable(CorkserveException):
    """The service cannot answer now, and may later (503)."""

    error_code = HTTPStatus.SERVICE_UNAVAILABLE


class Overloaded(ServiceUnavailable):
    """The request was refused and may be sent again after `retry_after_s`."""

    _is_public = True
    reason = ""
    retry_after_s = 1.0

    def __init__(self, message: str = "", *, reason: str = "", retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.reason = reason
        self.retry_after_s = retry_after_s


class DeadlineExceeded(CorkserveException):
    """The request was not answered within `traffic.timeout`."""

    error_code = HTTPStatus.GATEWAY_TIMEOUT
    _is_public = True


class RowCountError(CorkserveException):
    """A batchable method did not return one row for each row that it was given."""

    _is_public = True


class ModelError(CorkserveException):
    """A Triton model failed one request, with a message that it wrote for that request's caller.

    It is not for users' code. It is here because RPCs carry only this module's classes.
    """

    _is_public = True


class WorkerLost(CorkserveException):
    """The worker died while it ran the request, and the request was not retried."""

    _is_public = True


class ConfigurationError(CorkserveException):
    """A setting, a decorator's argument or a method's signature cannot be used."""


class ImportServiceError(CorkserveException):
    """The target to serve could not be found or imported."""


class MissingDependencyException(CorkserveException):
    """A feature needs a package that is not installed."""


class StateException(CorkserveException):
    """An object was used before it was set up, or set up twice."""

    error_code = HTTPStatus.BAD_REQUEST


class UnsupportedFeature(CorkserveException):
    """A BentoML feature that corkserve does not have was used."""


# The names under which code written for BentoML catches these.
BentoMLException = CorkserveException
BentoMLConfigException = ConfigurationError
