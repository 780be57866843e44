"""A running server's /status.json."""

import pytest

from tests.support.serving import PATIENCE_S


def snapshot_of(server):
    """With every worker's report in it. One is left out if it takes over a second."""
    for _ in range(10 * PATIENCE_S):
        snapshot = server.get("/status.json").json()
        is_whole = all(each["id"] != "worker_silent" for each in snapshot["findings"])
        if is_whole and all(each["state"] == "ready" for each in snapshot["workers"]):
            return snapshot
    pytest.fail("a worker does not report")


def findings_of(server, name, may_be_silent=False):
    """By id. `name` is a method's, with or without its runner's, or a runner's."""
    found = (server.get("/status.json").json() if may_be_silent else snapshot_of(server))[
        "findings"
    ]
    return {each["id"]: each for each in found if f".{each['method']}".endswith(f".{name}")}
