"""The programs that build an image from a Dockerfile."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from corkserve.configuration.environment import variable
from corkserve.exceptions import CorkserveException, MissingDependencyException

# The default format of podman and buildah has no health check.
_COMMANDS = {
    "docker": ("docker", "build"),
    "podman": ("podman", "build", "--format=docker"),
    "buildah": ("buildah", "build", "--format=docker", "--layers"),
    "buildx": ("docker", "buildx", "build"),
    "nerdctl": ("nerdctl", "build"),
}
ENGINES = tuple(_COMMANDS)
_DEFAULTS = ENGINES[:3]


def choose_engine(wanted: str | None) -> str:
    """`wanted`, or else the first that works. Docker's client is often there without its daemon."""
    if wanted := wanted or variable("CONTAINERIZE_BACKEND"):
        if wanted not in _COMMANDS:
            raise CorkserveException(f"{wanted!r} is no backend, so use {', '.join(ENGINES)}.")
        if not shutil.which(program := _COMMANDS[wanted][0]):
            raise MissingDependencyException(
                f"{program} is not on the PATH, so install it or choose another --backend."
            )
        return wanted
    installed = [name for name in _DEFAULTS if shutil.which(name)]
    for name in installed:
        if subprocess.run([name, "info"], capture_output=True).returncode == 0:
            return name
    if installed:
        raise MissingDependencyException(
            f"`{installed[0]} info` fails, so start {installed[0]} or install another engine of "
            f"{', '.join(_DEFAULTS)}."
        )
    raise MissingDependencyException(
        "No container engine is on the PATH, so install docker, podman or buildah, or use "
        "`corkserve containerize --write FOLDER` and build elsewhere."
    )


def build_image(engine: str, context: Path, flags: Sequence[str]) -> None:
    command = [*_COMMANDS[engine], f"--file={context / 'Dockerfile'}", *flags, str(context)]
    if status := subprocess.run(command, stdout=2).returncode:
        raise CorkserveException(
            f"{engine} ended with status {status} and built no image, for the reason above."
        )
