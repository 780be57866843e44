import json

import pydantic
import pytest
from starlette.exceptions import HTTPException

from corkserve import exceptions as errors
from corkserve.framework.codecs.errors import error_response


@pytest.mark.parametrize(
    ("error", "status", "body"),
    [
        (errors.BadInput("why"), 400, [{"error": "why"}]),
        (errors.NotFound("why \ud800"), 404, [{"error": "why \ud800"}]),
        (errors.UnprocessableEntity("why"), 422, [{"error": "why"}]),
        (HTTPException(409, "why"), 409, [{"error": "why"}]),
        (errors.CorkserveException("why", error_code=429), 429, {"error": "why"}),
        (errors.DeadlineExceeded("why"), 504, {"error": "why"}),
        (errors.RowCountError("why"), 500, {"error": "why"}),
        (errors.Overloaded("why", reason="full"), 503, {"error": "why", "reason": "full"}),
    ],
)
def test_what_callers_may_see(error, status, body):
    response = error_response(error)
    assert (response[0], response[1], json.loads(response[2])) == (
        status,
        b"application/json",
        body,
    )


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("secret"), 500),
        (SystemExit("secret"), 500),
        (errors.InternalServerError("secret"), 500),
        (errors.ServiceUnavailable("secret"), 503),
        (errors.CorkserveException("secret", error_code=401), 401),
        (errors.CorkserveException("secret", error_code=403), 403),
    ],
)
def test_what_they_may_not(error, status):
    response = error_response(error)
    assert (response[0], list(json.loads(response[2]))) == (status, ["error"])
    assert b"secret" not in response[2]


@pytest.mark.parametrize(("wait_s", "header"), [(0, b"1"), (2.1, b"3"), (float("inf"), b"1")])
def test_retry_after_is_whole_seconds(wait_s, header):
    assert error_response(errors.Overloaded(retry_after_s=wait_s))[3] == [(b"retry-after", header)]


def test_a_validation_error_from_a_method_is_a_400_without_its_input():
    with pytest.raises(pydantic.ValidationError) as caught:
        pydantic.TypeAdapter(int).validate_python("secret")
    status, _, body, _ = error_response(caught.value)
    assert (status, set(json.loads(body)["detail"][0])) == (400, {"type", "loc", "msg", "url"})
    assert b"secret" not in body
