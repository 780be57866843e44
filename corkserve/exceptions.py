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
    error_code = HTTPStatus.BAD_REQUEST


class BadInput(InvalidArgument):
    pass


class NotFound(CorkserveException):
    error_code = HTTPStatus.NOT_FOUND


class UnprocessableEntity(CorkserveException):
    error_code = HTTPStatus.UNPROCESSABLE_ENTITY


class InternalServerError(CorkserveException):
    pass


class RemoteException(CorkserveException):
    """A call to another service failed. `error_code` is the status that it answered with."""


class ServiceUnavailable(CorkserveException):
    error_code = HTTPStatus.SERVICE_UNAVAILABLE


class Overloaded(ServiceUnavailable):
    """The call was refused and may be sent again after `retry_after_s`."""

    _is_public = True
    reason = ""
    retry_after_s = 1.0

    def __init__(self, message: str = "", *, reason: str = "", retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.reason = reason
        self.retry_after_s = retry_after_s


class DeadlineExceeded(CorkserveException):
    """The call was not answered within `traffic.timeout`."""

    error_code = HTTPStatus.GATEWAY_TIMEOUT
    _is_public = True


class RowCountError(CorkserveException):
    """A batchable method did not return one row for each row that it was given."""

    _is_public = True


class ModelError(CorkserveException):
    """A Triton model failed one request, with a message that it wrote for that request's caller.

    It is not for users' code. It is here because only this module's classes can cross a link.
    """

    _is_public = True


class WorkerLost(CorkserveException):
    """The worker died while it ran the call, and the call may not or need not run again."""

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
