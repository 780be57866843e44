"""Clients for a corkserve or BentoML server, built from its /schema.json."""

from corkserve.framework.clients.async_client import AsyncHTTPClient
from corkserve.framework.clients.sync_client import SyncHTTPClient

__all__ = ["AsyncHTTPClient", "SyncHTTPClient"]
