"""For tests that provoke a finding, do what `corkserve doctor` says, and see that it helped."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from corkserve.cli import main
from tests.support.serving import PATIENCE_S
from tests.support.status import findings_of, snapshot_of

MOST_ROUNDS = 3  # Advice that doubles a setting may have to be taken again.
_OF_MISSING_WORKERS = ("worker_silent", "worker_cannot_start")


def follows(finding_id):
    """Marks a test, whose `advice` is then an `Advice` for that finding."""
    return pytest.mark.parametrize("advice", [finding_id], indirect=True)


class Advice:
    """One finding in one test."""

    def __init__(self, finding_id):
        self.id = finding_id
        self.was_read = False

    def is_given(self, server, name="run"):
        return self.id in findings_of(server, name)

    def read(self, server, says, name="run"):
        """The settings as `doctor` prints them. `says` is the part of its advice to be followed."""
        found = findings_of(server, name, may_be_silent=self.id in _OF_MISSING_WORKERS)
        assert self.id in found, found
        finding = found[self.id]
        assert says in finding["fix"]
        self.was_read = True
        heading = f"{finding['method']}: {finding['title']}\n"
        for _ in range(PATIENCE_S):  # On a busy machine, a worker may miss a report.
            if heading in (text := CliRunner().invoke(main, ["doctor", server.url]).output):
                return re.findall(r"^    (\S+=\S+)$", text.split(heading)[1].split("\n\n")[0], re.M)
        pytest.fail(f"doctor does not print {heading}")


def call(server, count, bodies, method="run"):
    """`count` callers each send the next body once they are answered. Counts the statuses."""
    with ThreadPoolExecutor(count) as pool:
        return Counter(pool.map(lambda body: server.post(f"/{method}", body).status_code, bodies))


def recent(server, method="run"):
    methods = snapshot_of(server)["methods"]
    return next(each["activity"]["recent"] for each in methods if each["method"] == method)


def mean_rows(server, method="run"):
    totals = recent(server, method)
    return totals["rows"] / totals["calls"]


def waiting_share(server, method="run"):
    totals = recent(server, method)
    return totals["wait_s"] / totals["latency_s"]
