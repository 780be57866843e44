"""Errors are sent as a status and a text, never as objects, as users' classes may not unpickle."""

from __future__ import annotations

import os
import traceback
from http import HTTPStatus

from corkserve import exceptions
from corkserve.configuration.environment import DEVELOPMENT_VARIABLE
from corkserve.exceptions import CorkserveException, Overloaded
from corkserve.runners.libraries import loaded_class
from corkserve.runners.rpc.messages import Failure

_ERROR_STATUSES = frozenset(status for status in HTTPStatus if status >= 400)
_MOST_PROBLEMS = 20


def to_failure(message_id: int, error: BaseException) -> Failure:
    """This never raises, whatever a user's exception class does, since a caller is waiting."""
    failure = _described(message_id, as_our_error(error))
    failure.error_type = error_type(error)
    if failure.status == 500 and os.environ.get(DEVELOPMENT_VARIABLE):
        failure.traceback = _received_traceback(error) + _own_traceback(error)
    return failure


def as_our_error(error: BaseException) -> BaseException:
    """Source that imports corkserve may still raise the real BentoML's exceptions."""
    if not isinstance(error, loaded_class(("bentoml.exceptions", "BentoMLException"))):
        return error
    if isinstance(error, CorkserveException):  # `bentoml` is corkserve in this process.
        return error
    names = (cls.__name__ for cls in type(error).__mro__)
    kind = getattr(exceptions, next(name for name in names if name in exceptions.__all__))
    ours: BaseException = kind(_text(error), error_code=error_status(error.error_code))
    return ours


def error_type(error: BaseException) -> str:
    """The name of the class that was first raised, in whichever process."""
    return str(vars(error).get("_error_type") or type(error).__name__)


def with_type_of(cause: BaseException, error: BaseException) -> BaseException:
    """`error`, which is counted as `cause`."""
    vars(error)["_error_type"] = error_type(cause)
    return error


def shown_traceback(error: BaseException) -> str:
    """What the caller sees of a 500 under `--development`. Otherwise it is empty."""
    if not os.environ.get(DEVELOPMENT_VARIABLE):
        return ""
    return _received_traceback(error) or _own_traceback(error)


def _received_traceback(error: BaseException) -> str:
    return str(vars(error).get("_traceback", ""))


def _own_traceback(error: BaseException) -> str:
    return _text("".join(traceback.format_exception(error)))


def _described(message_id: int, error: BaseException) -> Failure:
    if isinstance(error, loaded_class(("pydantic_core", "ValidationError"))):
        # It is a 400, as in BentoML. The values are left out, as they may be another caller's.
        problems = error.errors(include_input=False)[:_MOST_PROBLEMS]
        lines = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in problems)
        error = exceptions.InvalidArgument("; ".join(lines))
    if not isinstance(error, CorkserveException):
        return Failure(
            message_id, 500, "RemoteException", f"{type(error).__name__}: {_text(error)}"
        )
    kind = next(cls for cls in type(error).__mro__ if cls.__module__ == exceptions.__name__)
    failure = Failure(message_id, error_status(error.error_code), kind.__name__, _text(error))
    if isinstance(error, Overloaded):
        failure.reason = _text(error.reason)
        is_number = isinstance(error.retry_after_s, (int, float))
        failure.retry_after_s = float(error.retry_after_s) if is_number else 1.0
    return failure


def to_error(failure: Failure) -> CorkserveException:
    if failure.kind == Overloaded.__name__:
        return Overloaded(
            failure.message, reason=failure.reason, retry_after_s=failure.retry_after_s
        )
    kind: type[CorkserveException] = getattr(exceptions, failure.kind, exceptions.RemoteException)
    error = kind(failure.message, error_code=failure.status)
    vars(error).update(_traceback=failure.traceback, _error_type=failure.error_type)
    return error


def status_of(error: BaseException) -> int:
    return error_status(error.error_code) if isinstance(error, CorkserveException) else 500


def error_status(code: object) -> int:
    """The nearest status that HTTP has, for whatever a user put in `error_code`."""
    if not isinstance(code, int):
        return 500
    return int(code) if code in _ERROR_STATUSES else 400 if 400 <= code < 500 else 500


def _text(value: object) -> str:
    try:
        # A lone surrogate, as in an undecodable file name, would make the whole frame unsendable.
        return str(value).encode(errors="backslashreplace").decode()
    except Exception:
        return "(it cannot be printed)"
