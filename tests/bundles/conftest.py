import os
from unittest import mock

import pytest


@pytest.fixture
def home(tmp_path):
    """An empty store. Serving a bundle and `--arg` set variables, which are undone here."""
    with mock.patch.dict(os.environ, CORKSERVE_HOME=str(tmp_path / "home")):
        yield tmp_path / "home"
