"""How many bytes of bodies one API server may hold, for one request and for all together.

A declared length can refuse a request, but only bytes that have arrived are charged. Otherwise a
few clients that promise much and send nothing would keep all others out.
"""

from __future__ import annotations

from corkserve.configuration.settings import ServerSettings
from corkserve.exceptions import CorkserveException, InvalidArgument, Overloaded


class BodyBudget:
    __slots__ = ("free_bytes", "max_queued_bytes", "max_request_bytes")

    def __init__(self, settings: ServerSettings) -> None:
        self.max_request_bytes = settings.max_request_bytes
        self.max_queued_bytes = settings.limits.queued_bytes
        self.free_bytes = self.max_queued_bytes  # Whoever takes from it gives back.

    def refusal(self, size_bytes: int, held_bytes: int = 0) -> CorkserveException | None:
        """Why a body may not grow to `size_bytes`, of which `held_bytes` are charged already."""
        if size_bytes > self.max_request_bytes:
            return _too_large("max_request_size", self.max_request_bytes)
        if size_bytes > self.max_queued_bytes:  # Trying again would never help.
            return _too_large("max_queued_size", self.max_queued_bytes)
        if size_bytes - held_bytes > max(self.free_bytes, 0):
            return Overloaded(
                f"The server holds as much as api_server.max_queued_size allows, "
                f"{self.max_queued_bytes} bytes. Try again, or raise that limit.",
                reason="max_queued_size",
            )
        return None


def _too_large(key: str, max_bytes: int) -> InvalidArgument:
    return InvalidArgument(
        f"The body is larger than api_server.{key}, {max_bytes} bytes. Send less in one request, "
        "or raise that limit.",
        error_code=413,
    )
