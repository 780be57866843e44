"""Where bundles are, and what each holds. Every `serve` imports this, so it stays light."""

from __future__ import annotations

from pathlib import Path

from corkserve.configuration.environment import home_folder

SUFFIX = ".bundle"  # Of an exported one.
MANIFEST = "corkserve-bundle.yaml"
CHECKSUMS = "checksums.json"  # Of every other file.
SOURCE = "src"
PYTHON = "env/python"  # All that installing the Python packages reads.
REQUIREMENTS = f"{PYTHON}/requirements.txt"
WHEELS = "wheels"  # In `PYTHON`.


def root() -> Path:
    """The store: `<root>/<name>/<version>/`."""
    return home_folder() / "corkserve-bundles"
