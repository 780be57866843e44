"""Saved versions that behave as a test needs, and a server's rollout commands."""

import json
import os
import re
from unittest import mock

from click.testing import CliRunner

import corkserve
from corkserve.cli import main

TOKEN = "admin-secret"


def save(home, tag, **metadata):
    with (
        mock.patch.dict(os.environ, CORKSERVE_HOME=str(home)),
        corkserve.models.create(tag, metadata=metadata),
    ):
        pass


def environment(home, options=""):
    options = f"api_server.admin_token={TOKEN} {options}"
    return {"CORKSERVE_HOME": str(home), "BENTOML_CONFIG_OPTIONS": options}


class Operator:
    """Runs `corkserve rollout` against one server."""

    def __init__(self, server):
        self.server = server

    def run(self, *words, exit_code=0, token=TOKEN):
        flags = ["--url", str(self.server.url), "--token", token]
        result = CliRunner().invoke(main, ["rollout", *words, *flags], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    def status(self):
        output = self.run("status", "--json")
        return json.loads(output)["rollout"]

    def start_later(self, tag, **fields):
        """Returns while the canary loads."""
        headers = {"authorization": f"Bearer {TOKEN}"}
        body = {"models": [tag], **fields}
        self.server.post("/corkserve/rollout/start", body, headers=headers).raise_for_status()

    def wait_for_end(self):
        """Until the workers that the last rollout dropped have gone."""
        number = self.status()["number"]
        self.server.wait_for_log(f"Rollout {number}: the workers that it dropped have ended")

    def workers(self):
        """Their names, such as "Model:1@2"."""
        return {name for name in self.server.children() if not re.match("api:|corkserve", name)}
