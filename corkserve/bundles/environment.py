"""Decides what an image installs and runs, from the build settings and the service's `image=`."""

from __future__ import annotations

import copy
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec

from corkserve.bundles import layout, locking
from corkserve.bundles.cache import Cache
from corkserve.bundles.checksums import checksum_of
from corkserve.bundles.manifest import ImageSteps, VariableName
from corkserve.bundles.needs import Needs
from corkserve.bundles.own_wheel import OwnWheel
from corkserve.bundles.requirements import Requirements
from corkserve.bundles.settings import Project, existing, read_text
from corkserve.configuration.build_file import PYPROJECT
from corkserve.exceptions import ConfigurationError
from corkserve.images import Image

_OLDEST_MINOR = 10


class _Lock(msgspec.Struct):
    """Exact versions, and those of the same packages that were installed at the time."""

    lines: list[str]
    installed: dict[str, str]


@dataclass
class Environment:
    """The `env/` folder of a bundle, and the steps that use it."""

    steps: ImageSteps
    package_names: set[str]  # Empty if they are not locked, so not all are known.
    notices: list[str]
    unused: list[str]


def write_environment(
    staged: Path,
    project: Project,
    needs: Needs,
    wheel: OwnWheel,
    platform: str | None,
    cache: Cache,
) -> Environment:
    image, notices = _merged_image(project, needs), list[str]()
    for_engines, for_uv = locking.platform_names(platform)
    python_version = _python_version(image.python_version, notices)
    wanted = Requirements(project.folder)
    wanted.add(image.python_requirements)
    if wanted.is_empty:
        defaults = (project.folder / name for name in ("requirements.txt", PYPROJECT))
        if path := next(filter(Path.is_file, defaults), None):
            wanted.add_file(path)

    folder = staged / layout.PYTHON
    (folder / layout.WHEELS).mkdir(parents=True)
    wheel.write(folder / layout.WHEELS)
    for name, path in wanted.files.items():
        (folder / name).write_bytes(path.read_bytes())
    extras = ",".join(sorted((wanted.extras | set(needs.extras)) & wheel.extras))
    lines = [f"./{layout.WHEELS}/{wheel.name}" + (extras and f"[{extras}]"), *wanted.packages]
    if image.lock_python_packages:
        inputs = [*wanted.options, *lines], wanted.constraints, python_version, for_uv
        lines = _locked(folder, inputs, [*map(checksum_of, wanted.files.values())], cache)
    elif wanted.constraints:
        (folder / "constraints.txt").write_text("\n".join(wanted.constraints), "utf-8")
        lines.append("-c constraints.txt")
    text = "".join(f"{line}\n" for line in dict.fromkeys([*wanted.options, *lines]))
    (staged / layout.REQUIREMENTS).write_text(text, "utf-8")

    for command, script in image.scripts.items():
        (staged / command).parent.mkdir(exist_ok=True)
        (staged / command).write_text(read_text(project.folder / script, "its step"), "utf-8")
    if any("git+" in line for line in lines):
        image.system_packages("git", "ca-certificates")
    steps = ImageSteps(
        base_image=image.base_image or f"docker.io/library/python:{python_version}-slim",
        python_version=python_version,
        platform=for_engines,
        is_locked=image.lock_python_packages,
        commands=image.commands,
        post_commands=image.post_commands,
        early_files=image.build_include_paths,
        variables=_variables(project),
    )
    unused = ["distro"] * (image.distro != "debian")
    unused += ["pack_git_packages"] * bool(image.pack_git_packages)
    names = locking.names_in(lines) if steps.is_locked else set()
    return Environment(steps, names, [*notices, *wanted.notices], unused)


def _merged_image(project: Project, needs: Needs) -> Image:
    """The settings beat the service's image, and their steps follow its steps."""
    image = copy.deepcopy(needs.image) or Image()
    docker, python = project.settings.docker, project.settings.python
    image.base_image = docker.base_image or image.base_image
    image.python_version = docker.python_version or image.python_version
    if python.lock_packages is not None:
        image.lock_python_packages = python.lock_packages
    image.system_packages(*docker.system_packages)
    if python.requirements_txt:
        image.requirements_file(python.requirements_txt)
    image.python_packages(
        *[f"--index-url {python.index_url}"] * bool(python.index_url),
        *(f"--extra-index-url {url}" for url in python.extra_index_url),
        *(f"--find-links {url}" for url in python.find_links),
        *(f"--trusted-host {host}" for host in python.trusted_host),
        *["--no-index"] * python.no_index,
        *python.packages,
        *python.wheels,
        *project.settings.conda.pip,
    )
    if docker.setup_script:
        existing(project.folder / docker.setup_script, "docker.setup_script")
        image.run_script(docker.setup_script)
    image.post_commands += project.commands
    return image


def _python_version(written: str, notices: list[str]) -> str:
    own = f"3.{sys.version_info.minor}"
    version = "3.10" if written == "3.1" else written or own  # YAML reads 3.10 as a number.
    if not (found := re.fullmatch(r"3\.(\d+)(\.\d+)?", version)):
        raise ConfigurationError(f'python_version is {version!r}, so write it like "{own}".')
    if int(found[1]) >= _OLDEST_MINOR:
        return version
    notices.append(f"corkserve does not run on Python {version}, so the image has {own}.")
    return own


def _locked(
    folder: Path, inputs: tuple[list[str], list[str], str, str], files: list[str], cache: Cache
) -> list[str]:
    """The last build's lock holds until a requirement changes, or a package is upgraded here."""
    installed = locking.installed_versions()

    def here(lines: list[str]) -> dict[str, str]:
        return {name: installed[name] for name in locking.names_in(lines) & installed.keys()}

    def lock() -> _Lock:
        lines = locking.lock(folder, *inputs)
        return _Lock(lines, here(lines))

    def is_current(last: _Lock) -> bool:
        return last.installed == here(last.lines)

    return cache.get("lock", _Lock, (inputs, files), lock, is_current).lines


def _variables(project: Project) -> dict[str, str]:
    """`docker.env` is a mapping, a list of NAME=VALUE, or a file of those."""
    written = project.settings.docker.env
    if isinstance(written, dict):
        return written
    if isinstance(written, str):
        written = read_text(project.folder / written, "docker.env").splitlines()
    lines = (line.strip().removeprefix("export ") for line in written)
    pairs = (line.partition("=") for line in lines if line and not line.startswith("#"))
    found = {name.strip(): re.sub(r"""^(["'])(.*)\1$""", r"\2", v.strip()) for name, _, v in pairs}
    try:
        return msgspec.convert(found, dict[VariableName, str])
    except msgspec.ValidationError:
        raise ConfigurationError("docker.env has a line that is not NAME=VALUE.") from None
