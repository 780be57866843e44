"""Errors cross a link as a status and a text, never as objects: users' classes may not unpickle."""

from __future__ import annotations

from corkserve import exceptions
from corkserve.exceptions import CorkserveException, Overloaded
from corkserve.runners.link.messages import Failure


def to_failure(call_id: int, error: BaseException) -> Failure:
    if not isinstance(error, CorkserveException):
        return Failure(call_id, 500, "RemoteException", _text(f"{type(error).__name__}: {error}"))
    kind = next(cls for cls in type(error).__mro__ if cls.__module__ == exceptions.__name__)
    failure = Failure(call_id, int(error.error_code), kind.__name__, _text(str(error)))
    if isinstance(error, Overloaded):
        failure.reason, failure.retry_after_s = error.reason, error.retry_after_s
    return failure


def to_error(failure: Failure) -> CorkserveException:
    if failure.kind == Overloaded.__name__:
        return Overloaded(
            failure.message, reason=failure.reason, retry_after_s=failure.retry_after_s
        )
    kind: type[CorkserveException] = getattr(exceptions, failure.kind, exceptions.RemoteException)
    return kind(failure.message, error_code=failure.status)


def _text(message: str) -> str:
    # A lone surrogate, as in an undecodable file name, would make the whole frame unsendable.
    return message.encode(errors="backslashreplace").decode()
