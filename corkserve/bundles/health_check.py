"""An image's health check: `python -m corkserve.bundles.health_check PORT`."""

from __future__ import annotations

import contextlib
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from corkserve.configuration.environment import variable


def is_ready(port: int) -> bool:
    """TLS is turned on when the container is run, so the image cannot know which to speak."""
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # No certificate names this address.
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    host = "127.0.0.1"
    for connection in (HTTPConnection(host, port), HTTPSConnection(host, port, context=unchecked)):
        with contextlib.suppress(OSError, HTTPException), contextlib.closing(connection):
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200
    return False


if __name__ == "__main__":
    written = (variable("PORT") or "").strip()
    sys.exit(not is_ready(int(written if written.isdigit() else sys.argv[1])))
