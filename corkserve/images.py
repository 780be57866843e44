"""The container image that a service needs, as `@service(image=...)` describes it."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass, field

__all__ = ["Image", "PythonImage"]


@dataclass
class Image:
    """Steps for `corkserve build`. Serving ignores them, so no step reads a file.

    Paths are relative to the project's folder. Each step returns the image, for the next.
    """

    base_image: str = ""
    distro: str = "debian"
    python_version: str = ""
    commands: list[str] = field(default_factory=list)
    lock_python_packages: bool = True
    pack_git_packages: bool | None = None
    python_requirements: str = ""
    post_commands: list[str] = field(default_factory=list)
    build_include_paths: list[str] = field(default_factory=list)
    scripts: dict[str, str] = field(default_factory=dict)  # Each file, by the command that runs it.

    def system_packages(self, *packages: str) -> Image:
        """Install these with apt, before the Python packages."""
        if packages:
            self.commands.append(
                "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y "
                f"--no-install-recommends {shlex.join(packages)} && rm -rf /var/lib/apt/lists/*"
            )
        return self

    def python_packages(self, *packages: str) -> Image:
        """Install these. Each is a line of a requirements file."""
        self.python_requirements += "".join(f"\n{package}" for package in packages)
        return self

    def requirements_file(self, file_path: str | os.PathLike[str]) -> Image:
        """Install what a requirements file lists."""
        return self.python_packages(f"-r {shlex.quote(os.fspath(file_path))}")

    def pyproject_toml(self, file_path: str | os.PathLike[str] = "pyproject.toml") -> Image:
        """Install a project's `dependencies`."""
        return self.requirements_file(file_path)

    def uv_lock(self) -> Image:
        """Install the versions in `uv.lock`."""
        return self.requirements_file("uv.lock")

    def run(self, command: str) -> Image:
        """Run a command in bash: after the Python packages if a step has named any, else before."""
        (self.post_commands if self.python_requirements else self.commands).append(command)
        return self

    def run_script(self, script: str | os.PathLike[str]) -> Image:
        """Run a script of the project's, at the same point as `run` would."""
        command = f"./env/scripts/{len(self.scripts) + 1}"
        self.scripts[command] = os.fspath(script)
        return self.run(command)

    def build_include(self, *file_paths: str | os.PathLike[str]) -> Image:
        """Put these under `src/` before the Python packages are installed, for later commands."""
        self.build_include_paths += (os.fspath(path) for path in file_paths)
        return self


PythonImage = Image
