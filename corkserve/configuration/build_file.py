"""Finds and reads a project's build settings: `bentofile.yaml`, or a table of `pyproject.toml`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from corkserve.exceptions import ConfigurationError

YAML_NAMES = ("bentofile.yaml", "bentofile.yml")
PYPROJECT = "pyproject.toml"
_TOOLS = ("corkserve", "bentoml")  # Of `[tool.NAME.build]`. The first that is there counts.
_OUR_TABLE = re.compile(rb"\btool\W+(corkserve|bentoml)\b")

_project_folders = [Path()]  # Where the build settings may be. The first that has some counts.
_is_folder_target = False


class BuildFile(NamedTuple):
    """A project's build settings, as they were written."""

    path: Path
    settings: Mapping[str, Any]
    project: Mapping[str, Any]  # The `[project]` table of a pyproject.toml, or else empty.
    tool: str = ""  # Whose table of a pyproject.toml it is.


def set_project(folder: Path, working_dir: Path, *, is_target: bool = False) -> None:
    """Look for build settings in the target's folder, and above it up to the working directory."""
    global _is_folder_target
    _is_folder_target = is_target
    above = [each for each in folder.parents if each.is_relative_to(working_dir)]
    _project_folders[:] = [folder, *above]


def is_folder_target() -> bool:
    """Whether the target named the project's folder, and not one of its modules."""
    return _is_folder_target


def project_build_file() -> BuildFile | None:
    """That of the target which this process has loaded, or else of the current folder."""
    return next(filter(None, map(find_build_file, _project_folders)), None)


def find_build_file(folder: Path) -> BuildFile | None:
    return next(build_files(folder), None)


def build_files(folder: Path) -> Iterator[BuildFile]:
    """Each file of `folder` that holds build settings, with the one that counts first."""
    for path in (folder / name for name in YAML_NAMES):
        if path.is_file():
            yield read_build_file(path)
    path = folder / PYPROJECT
    # One that is only for other tools is not parsed, so a fault in it stops nothing.
    is_for_us = path.is_file() and _OUR_TABLE.search(path.read_bytes())
    if is_for_us and (found := read_build_file(path)).settings:
        yield found


def read_build_file(path: Path) -> BuildFile:
    """A file is TOML if its name says so, and otherwise YAML."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigurationError(f"{path} cannot be read: {error.strerror}.") from None
    if path.suffix != ".toml":
        return BuildFile(path, _mapping(parse_yaml(data, path), path, "The file"), {})
    document = _parse_toml(data, path)
    tools = _mapping(document.get("tool"), path, "[tool]")
    tables = {name: _mapping(tools.get(name), path, f"[tool.{name}]") for name in _TOOLS}
    name = next((name for name in _TOOLS if "build" in tables[name]), _TOOLS[0])
    settings = _mapping(tables[name].get("build"), path, f"[tool.{name}.build]")
    return BuildFile(path, settings, _mapping(document.get("project"), path, "[project]"), name)


def parse_yaml(data: bytes, path: Path) -> Any:
    import yaml

    try:
        return yaml.safe_load(data)
    except yaml.YAMLError as error:
        raise ConfigurationError(f"{path} is not valid YAML: {error}") from None


def _parse_toml(data: bytes, path: Path) -> Mapping[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise ConfigurationError(f"{path} is not valid TOML: {error}") from None


def _mapping(value: Any, path: Path, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ConfigurationError(f"{path}: {what} must hold keys and values, such as `service`.")
    return value or {}
