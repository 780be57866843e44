"""An HTTP/1.1 load generator, light enough to share a machine with the server that it measures."""

from corkserve.tuning.load.generator import closed_loop, open_loop, poisson
from corkserve.tuning.load.pool import Call
from corkserve.tuning.load.wire import Address, Payload

__all__ = ["Address", "Call", "Payload", "closed_loop", "open_loop", "poisson"]
