"""The listening sockets. The supervisor holds them, so they outlive any one process."""

from __future__ import annotations

import contextlib
import errno
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from corkserve.exceptions import ConfigurationError

RUN_FOLDER_PREFIX = "corkserve-"
_LONGEST_FOLDER = 70  # A Unix socket's whole path must fit in about 100 bytes.


def make_run_folder() -> Path:
    """A folder for sockets and metrics that only this user can enter."""
    try:
        parent = tempfile.gettempdir()
        fits = len(parent.encode()) <= _LONGEST_FOLDER
        return Path(tempfile.mkdtemp(prefix=RUN_FOLDER_PREFIX, dir=parent if fits else "/tmp"))
    except OSError as error:
        raise no_room(error) from None


def no_room(error: OSError) -> ConfigurationError:
    return ConfigurationError(
        f"The server cannot make its temporary files: {error}. Set TMPDIR to a folder that it can "
        "write to, and that has room."
    )


def listen_unix(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
    except OSError as error:
        listener.close()
        raise no_room(error) from None
    listener.listen(socket.SOMAXCONN)
    return listener


def listen_tcp(host: str, port: int, backlog: int) -> socket.socket:
    host = host.strip("[]")
    with _explaining(host, port, "--port"):
        return socket.create_server(
            (host, port), family=_family(host), backlog=backlog, dualstack_ipv6=host == "::"
        )


def reserve_port(host: str, port: int, flag: str) -> socket.socket:
    """Hold a port on which each API server will listen for itself, as grpcio must."""
    host = host.strip("[]")
    with _explaining(host, port, flag), contextlib.ExitStack() as on_failure:
        holder = on_failure.enter_context(socket.socket(_family(host)))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, port))
        # Only now, or it would share the port of another server without a word.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        # Until an API server listens, a second server could bind the port, and take half of the
        # calls. Linux refuses it only once the port has had a listener, and has no SO_REUSEADDR.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        listen_on_reserved(address_of(holder)).close()
        on_failure.pop_all()
    return holder


def listen_on_reserved(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    return socket.create_server(
        (host, int(port)), family=_family(host), reuse_port=True, dualstack_ipv6=host == "::"
    )


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url_of(listener: socket.socket, uses_tls: bool) -> str:
    return f"{'https' if uses_tls else 'http'}://{address_of(listener)}"


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@contextlib.contextmanager
def _explaining(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigurationError(
                f"Port {port} on {host} is in use. Stop what uses it, or pick another {flag}."
            ) from None
        raise ConfigurationError(
            f"Cannot listen on {host} port {port}: {error}. Check --host and {flag}."
        ) from None
