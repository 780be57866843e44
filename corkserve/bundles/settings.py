"""Checks a project's build settings, whose keys are those of `bentofile.yaml`."""

from __future__ import annotations

import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from corkserve.bundles.manifest import Variable, VariableName
from corkserve.configuration import build_file
from corkserve.configuration.parsing import decode_text
from corkserve.exceptions import ConfigurationError

_INFERLESS_FILE = "inferless-runtime-config.yaml"


class Docker(msgspec.Struct):
    """The `docker` section."""

    base_image: str = ""
    python_version: str = ""
    system_packages: list[str] = []
    setup_script: str = ""
    env: dict[VariableName, str] | list[str] | str = {}


class Python(msgspec.Struct):
    """The `python` section."""

    packages: list[str] = []
    requirements_txt: str = ""
    wheels: list[str] = []
    lock_packages: bool | None = None
    index_url: str = ""
    extra_index_url: list[str] = []
    find_links: list[str] = []
    trusted_host: list[str] = []
    no_index: bool = False
    is_src_layout: bool | None = None


class Conda(msgspec.Struct):
    """The part of the `conda` section that needs no conda."""

    pip: list[str] = []


class ModelEntry(msgspec.Struct):
    """An entry of `models`."""

    tag: str
    alias: str = ""


class BuildSettings(msgspec.Struct):
    """What a build file, the command line or `corkserve.build` asks for."""

    service: str = ""
    name: str = ""
    description: str = ""
    labels: dict[str, str] = {}
    include: list[str] | None = None
    exclude: list[str] = []
    docker: Docker = msgspec.field(default_factory=Docker)
    python: Python = msgspec.field(default_factory=Python)
    conda: Conda = msgspec.field(default_factory=Conda)
    models: list[ModelEntry] = []
    envs: list[Variable] = []
    args: dict[str, Any] = {}


class Project(msgspec.Struct):
    """A folder to build, and its settings."""

    folder: Path
    settings: BuildSettings
    commands: list[str] = []  # An Inferless app's. They run after the packages are installed.
    unused: list[str] = []  # The keys that have no effect.


def read_project(folder: Path, file: Path | None, given: Mapping[str, Any]) -> Project:
    """`given` beats the file, and adds to its labels and arguments."""
    found = build_file.read_build_file(file) if file else build_file.find_build_file(folder)
    written: dict[str, Any] = dict(found.settings) if found else {}
    commands: list[str] = []
    unused: list[str] = []
    if found is None and (path := folder / _INFERLESS_FILE).is_file():
        written, commands = _of_inferless(path, unused)
    for key, value in given.items():
        is_merged = key in ("labels", "args") and isinstance(written.get(key), Mapping)
        if value is not None:
            written[key] = written[key] | value if is_merged else value
    shown = found.path if found else "The build settings"
    settings = _convert(written, BuildSettings, shown, unused)
    if found and found.path.suffix == ".toml":
        settings.name = settings.name or str(found.project.get("name", ""))
        settings.python.packages += map(str, found.project.get("dependencies", ()))
        if settings.python.is_src_layout is None:
            settings.python.is_src_layout = (folder / "src").is_dir()
    if settings.description.startswith("file:"):
        settings.description = read_text(folder / settings.description[5:].strip(), "description")
    return Project(folder, settings, commands, unused)


def read_text(path: Path, named_by: str) -> str:
    return decode_text(existing(path, named_by).read_bytes())


def existing(path: Path, named_by: str) -> Path:
    if not path.is_file():
        raise ConfigurationError(f"There is no file {path}, so add it or correct {named_by}.")
    return path


class _InferlessBuild(msgspec.Struct):
    """The `build` section of an Inferless app's runtime."""

    python_version: str = ""
    python_packages: list[str] = []
    system_packages: list[str] = []
    run: list[str] = []


def _of_inferless(path: Path, unused: list[str]) -> tuple[dict[str, Any], list[str]]:
    written = build_file.read_build_file(path).settings.get("build") or {}
    build = _convert(written, _InferlessBuild, path, unused)
    docker = {"python_version": build.python_version, "system_packages": build.system_packages}
    return {"docker": docker, "python": {"packages": build.python_packages}}, build.run


T = typing.TypeVar("T")


def _convert(written: Any, kind: type[T], shown: object, unused: list[str]) -> T:
    try:
        return msgspec.convert(_tidied(written, kind, "", unused), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigurationError(f"{shown}: {str(error).replace('$.', '')}.") from None


def _tidied(value: Any, kind: Any, key: str, unused: list[str]) -> Any:
    """Takes values as people write them: a number for text, one item for a list, an empty key."""
    if typing.get_origin(kind) is typing.Annotated or kind == list[str] | None:
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is list:
        items = value if isinstance(value, list | tuple) else [value]
        [inner] = typing.get_args(kind)
        return [_tidied(each, inner, key, unused) for each in items if each is not None]
    if kind is ModelEntry and not isinstance(value, Mapping):
        return {"tag": str(getattr(value, "tag", value))}
    if isinstance(value, Mapping) and kind != dict[str, Any]:
        if not (isinstance(kind, type) and issubclass(kind, msgspec.Struct)):
            return {str(name): _as_text(each) for name, each in value.items()}
        fields = {each.name: each.type for each in msgspec.structs.fields(kind)}
        unused += (f"{key}{name}" for name, each in value.items() if name not in fields and each)
        return {
            name: _tidied(each, fields[name], f"{key}{name}.", unused)
            for name, each in value.items()
            if name in fields and each is not None
        }
    return _as_text(value) if kind is str else value


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, Mapping | list) else "" if value is None else str(value)
