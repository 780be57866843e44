"""Everything that a caller and a worker say to each other.

The caller numbers its requests. Many are in flight at once, and they are answered in any order. A
request ends with exactly one `Result` or `Failure`; a stream sends `Chunk`s first. Times are from
the sender's monotonic clock. Between hosts, the worker converts them to its own.

Fields are sent by position, so a new one goes last and has a default. Any other change needs a new
`VERSION`. A message with a `buffer_count` owns that many of the raw buffers sent just before it.
"""

from __future__ import annotations

from typing import Any

import msgspec

VERSION = 2
# How many chunks a stream may send before the caller has consumed any.
STREAM_WINDOW = 32
# The "type" of the first chunk when a method returns a response that runs as an ASGI app. The
# caller answers with the request's scope, as an `Input`. The app's messages are the other chunks.
WANTS_SCOPE = "corkserve.scope"


class _Record(msgspec.Struct, array_like=True, gc=False):
    """A message, or part of one, that is sent as an array of its fields."""


class RequestHead(_Record):
    """The original HTTP request, for a method that asks for its context."""

    scope: dict[str, Any]
    body: bytes


class ResponseHead(_Record):
    """What a method changed about its HTTP response."""

    status: int | None
    headers: list[tuple[bytes, bytes]]


class TraceContext(_Record):
    """Says that a request is traced, or that its reply is to have a Server-Timing header."""

    parent: tuple[bytes, bytes, str] | None  # The caller's trace id, span id and tracestate.
    wants_timing: bool = False
    baggage: str = ""  # As W3C's header.


class Hello(_Record, tag=0):
    """The first message from each end. A worker answers only once it can serve."""

    version: int
    wants_load: bool = False
    wants_files: bool = False  # A `Path` within a result is sent as its contents.


class Invoke(_Record, tag=1):
    """A request to run a method."""

    id: int
    method: str
    data: bytes
    buffer_count: int
    arrived_s: float
    deadline_s: float
    priority: int
    head: RequestHead | None = None
    loan_id: int = 0  # Set by the worker's own code, which lends its slot while it waits.
    wants_plain: bool = False  # The result is to become JSON, so its exact types do not matter.
    is_suspect: bool = False  # It was running when a worker died, so it must run alone.
    queue_timeout_s: float = 0.0
    follow: TraceContext | None = None
    request_id: int = 0  # Of the HTTP request behind it, for the log.
    client_request_id: str = ""
    tenant: str = ""
    tenant_weight: float = 1.0
    tenant_has_key: bool = False  # Its name is an API key's, which callers cannot make up.


class Cancel(_Record, tag=2):
    """The caller wants no answer."""

    id: int
    has_left: bool = False  # It would not wait longer. That is not so of a timeout or a failure.


class Credit(_Record, tag=3):
    """The caller has consumed this many more chunks."""

    id: int
    chunks: int


class Input(_Record, tag=4):
    """One more item for a running request, such as a message of a proxied WebSocket."""

    id: int
    data: bytes
    buffer_count: int


class Result(_Record, tag=5):
    """The value that a method returned, or the end of its stream."""

    id: int
    data: bytes
    buffer_count: int
    head: ResponseHead | None = None


class Chunk(_Record, tag=6):
    """One item of a stream."""

    id: int
    data: bytes
    buffer_count: int
    head: ResponseHead | None = None


class Failure(_Record, tag=7):
    """The error with which a request ended."""

    id: int
    status: int
    kind: str  # The nearest class in `corkserve.exceptions`.
    message: str
    reason: str = ""
    retry_after_s: float = 0.0
    traceback: str = ""  # Only under `--development`.
    error_type: str = ""  # The class that was first raised, in this worker or one that it called.


class LoadReport(_Record, tag=8):
    """The fields of a dispatcher's `Load`, for callers that choose among workers."""

    method: str
    load: list[Any]


class Started(_Record, tag=9):
    """These requests are about to run. Their caller needs to know if the worker then dies.

    Until a method's first `Started`, and after one with no `ids`, any request may be running.
    """

    method: str
    ids: list[int] | None


class GoAway(_Record, tag=10):
    """The worker is retiring. The caller sends no more, and closes once all is answered."""


class ControlRequest(_Record, tag=11):
    """Asks the worker itself for a topic such as "status". It ends like an `Invoke`."""

    id: int
    topic: str
    arguments: dict[str, Any]


class Ping(_Record, tag=12):
    """A sign of life between hosts. One with no `asked_s` is answered at once by another."""

    sent_s: float
    asked_s: float | None


Message = (
    Hello
    | Invoke
    | Cancel
    | Credit
    | Input
    | Result
    | Chunk
    | Failure
    | LoadReport
    | Started
    | GoAway
    | ControlRequest
    | Ping
)
