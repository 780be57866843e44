"""Adds a command's own /metrics to the server's."""

from __future__ import annotations

import re

import httpx
from prometheus_client.parser import text_string_to_metric_families

from corkserve.framework.commands.command import Command

_NAMES = re.compile(r"^(?:# (?:HELP|TYPE) )?([a-zA-Z_:][\w:]*)", re.MULTILINE)


async def add_metrics(command: Command, ours: str) -> str:
    """Prometheus refuses a whole scrape that has a bad line, or a name twice."""
    try:
        response = await command.client.get("/metrics")
        theirs = response.raise_for_status().text
        if not any(family.samples for family in text_string_to_metric_families(theirs)):
            return ours
    except (httpx.HTTPError, ValueError, LookupError):
        return ours
    taken = set(_NAMES.findall(ours))
    lines = (line for line in theirs.split("\n") if (n := _NAMES.match(line)) and n[1] not in taken)
    return ours + "".join(f"{line.rstrip()}\n" for line in lines)
