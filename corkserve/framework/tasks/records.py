"""What is stored of a task. These are part of the format, so a new field needs a default."""

from __future__ import annotations

import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import msgspec

from corkserve.framework.codecs.base import Headers, Response
from corkserve.framework.scopes import plain_scope, portable_scope
from corkserve.framework.server.tokens import Tenant
from corkserve.runners.rpc.messages import RequestHead

# A header, a query parameter or a value of middleware with such a name is never stored.
_CREDENTIAL = re.compile(
    rb"auth(?!or\b)|cookie|credential|jwt|passw|secret|session|signature|token\b|key\b", re.I
)
# These are about the request that submitted the task, and not about its run.
_SUBMITTERS = (b"x-priority", b"x-deadline-ms", b"content-length", b"transfer-encoding")


class StoredRequest(msgspec.Struct):
    """A request without its body. It holds no credential, and nothing that must be unpickled."""

    headers: dict[bytes, bytes]
    tenant: Tenant
    scope: dict[str, Any] = {}  # Only for a method that takes a context.

    @classmethod
    def of(cls, headers: Headers, tenant: Tenant, scope: Mapping[str, Any] | None) -> StoredRequest:
        kept = {k: v for k, v in headers.items() if not (k in _SUBMITTERS or _is_credential(k))}
        return cls(kept, tenant, {} if scope is None else _stored_scope(scope))

    def head(self, task_id: str, body: bytes) -> RequestHead:
        """What the method sees as `ctx.request`."""
        state = {**self.scope.get("state", {}), "task_id": task_id}
        scope = {"type": "http", "method": "POST", "path": "/", "query_string": b"", **self.scope}
        headers = list(self.headers.items())
        return RequestHead(portable_scope({**scope, "headers": headers, "state": state}), body)


class StoredResponse(msgspec.Struct):
    """A response without its body."""

    status: int
    content_type: bytes
    headers: list[tuple[bytes, bytes]]


class Message(NamedTuple):
    """A request or a response as the store has it. The head is MessagePack."""

    head: bytes
    body: bytes

    @classmethod
    def of_request(cls, request: StoredRequest, body: bytes) -> Message:
        return cls(msgspec.msgpack.encode(request), body)

    @classmethod
    def of_response(cls, response: Response) -> Message:
        status, content_type, body, headers = response
        head = StoredResponse(int(status), content_type, list(headers))
        return cls(msgspec.msgpack.encode(head), bytes(body))

    def request(self) -> StoredRequest:
        return msgspec.msgpack.decode(self.head, type=StoredRequest)

    def response(self) -> Response:
        head = msgspec.msgpack.decode(self.head, type=StoredResponse)
        return head.status, head.content_type, self.body, head.headers


def owner_of(tenant: Tenant) -> str:
    """A name that a caller only claims is never the owner that has a key of that name."""
    return sha256(f"{tenant.has_key:d}{tenant.name}".encode()).hexdigest()


def _is_credential(name: bytes) -> bool:
    return _CREDENTIAL.search(name.replace(b"_", b"-")) is not None


def _stored_scope(scope: Mapping[str, Any]) -> dict[str, Any]:
    stored = plain_scope(scope)
    del stored["headers"]
    stored["query_string"] = b"&".join(
        pair
        for pair in stored.get("query_string", b"").split(b"&")
        if not _is_credential(unquote_to_bytes(pair.partition(b"=")[0]))
    )
    stored["state"] = {
        name: value
        for name, value in scope.get("state", {}).items()
        if type(value) in (str, int, float, bool) and not _is_credential(name.encode())
    }
    return stored
