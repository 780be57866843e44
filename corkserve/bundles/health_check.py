"""An image's health check: `python -m corkserve.bundles.health_check PORT`."""

from __future__ import annotations

import argparse
import contextlib
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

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


def served_port(command: list[str], default: str) -> int:
    """As for the server, the flag in the container's `command` beats the variable."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--port", nargs="?")
    given = parser.parse_known_args(command)[0].port, variable("PORT"), default
    return next(int(each) for each in given if each and each.strip().isdigit())


if __name__ == "__main__":
    words = Path("/proc/1/cmdline").read_text(errors="replace").split("\0")
    sys.exit(not is_ready(served_port(words, sys.argv[1])))
