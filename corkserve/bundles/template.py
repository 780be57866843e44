"""The project that `corkserve init` writes."""

from __future__ import annotations

import re
from pathlib import Path

from corkserve.exceptions import CorkserveException

_SERVICE = '''\
"""Run it with `corkserve serve --development --reload`, and open http://localhost:3000."""

import corkserve


@corkserve.service
class Sentiment:
    """Scores texts from -1 to 1."""

    def __init__(self) -> None:
        # Load your model here. This runs once in each worker.
        self.weights = {"good": 1.0, "great": 1.0, "bad": -1.0, "awful": -1.0}

    @corkserve.api(batchable=True, max_latency_ms=1000)
    def score(self, texts: list[str]) -> list[float]:
        """`texts` holds the texts of many requests. Each caller gets back its own scores."""
        return [self._score(text.lower().split()) for text in texts]

    def _score(self, words: list[str]) -> float:
        return sum(self.weights.get(word, 0.0) for word in words) / max(1, len(words))
'''
_TEST = '''\
"""Run these with `pytest`."""

import corkserve


def test_each_text_gets_its_score() -> None:
    with (
        corkserve.serve("service:Sentiment", port=0) as server,
        corkserve.SyncHTTPClient(server.url) as client,
    ):
        assert client.score(["Great", "bad coffee", ""]) == [1.0, -0.5, 0.0]
'''
_SETTINGS = """\
# What `corkserve build` puts in a bundle.
service: service:Sentiment
name: "{name}"
exclude:
  - test_*.py
python:
  requirements_txt: requirements.txt
"""
_REQUIREMENTS = "# The packages that the service imports, one on a line. corkserve adds itself.\n"
_IGNORED = "__pycache__/\n.env\n.venv/\n*.bundle\n"


def write_project(folder: Path) -> str:
    """Returns the bundle's name. It overwrites nothing."""
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower())[:63].strip("-") or "sentiment"
    files = {
        "service.py": _SERVICE,
        "test_service.py": _TEST,
        "bentofile.yaml": _SETTINGS.format(name=name),
    }
    if taken := [each for each in files if (folder / each).exists()]:
        raise CorkserveException(f"{folder / taken[0]} exists, so name another folder.")
    files |= {"requirements.txt": _REQUIREMENTS, ".gitignore": _IGNORED}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for each, text in files.items():
            if not (folder / each).exists():
                (folder / each).write_text(text, "utf-8")
    except OSError as error:
        raise CorkserveException(f"{folder} cannot be written to: {error.strerror}.") from None
    return name
