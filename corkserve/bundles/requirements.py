"""Turns a project's requirements into lines that install anywhere, with corkserve among them."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from corkserve.bundles import credentials, layout, locking
from corkserve.bundles.settings import existing, read_text
from corkserve.configuration.build_file import PYPROJECT, read_build_file
from corkserve.exceptions import ConfigurationError

# corkserve stands in for these, and comes from the bundle and never from an index.
_REPLACED = ("corkserve", "bentoml", "inferless")
# corkserve's extras for BentoML's.
_EXTRAS = {"io": "images", "io-image": "images", "tracing": "otlp", "tracing-otlp": "otlp"}
_FRAME_PACKAGES = ("pandas", "pyarrow")
_COMMENT = re.compile(r"(^|\s)#.*")
_HASH = re.compile(r"\s+--hash[= ]\S+")
_INDEX_AFTER = re.compile(r"\s(?=--(?:extra-index-url|index-url|find-links)\b|-f\s)")
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[= ]*(.*)")
_URL = re.compile(r"[\w+]+://")
_EXTRA = re.compile(r"[\w.-]+")
_EGG = re.compile(r"[#&]egg=([\w.-]+)")
# A path or a name, its extras, and its marker. Any line matches.
_PARTS = re.compile(r"(?s)\A(.*?)\s*(\[[^]]*\])?\s*(?:;\s*(.*))?\Z")
_ARCHIVES = (".whl", ".tar.gz", ".zip")


class Requirements:
    """Gathers lines, with the files that they name read in or noted."""

    def __init__(self, project: Path) -> None:
        self.options: list[str] = []  # Such as an index, as they were written.
        self.packages: list[str] = []
        self.constraints: list[str] = []
        self.files: dict[str, Path] = {}  # By their paths beside the requirements.
        self.extras: set[str] = set()  # Of corkserve.
        self.notices: list[str] = []
        self.is_empty = True  # No package has been named.
        self._project = project
        self._read: set[Path] = set()

    def add(self, text: str, folder: Path | None = None) -> None:
        """`folder` is that of the file that `text` is from."""
        for line in self._lines(text):
            if option := _OPTION.fullmatch(line):
                self._add_option(option[1], option[2], folder or self._project)
            else:
                self._add_package(line)

    def add_file(self, path: Path) -> None:
        if path.resolve() in self._read:
            return
        self._read.add(path.resolve())
        named_by = "the requirements that name it"
        if path.name == "uv.lock":
            text = locking.export_uv_lock(existing(path, named_by))
        elif path.suffix == ".toml":
            listed = read_build_file(existing(path, named_by)).project.get("dependencies", ())
            text = "\n".join(listed)
        else:
            text = read_text(path, named_by)
        self.add(text, path.parent)

    def _lines(self, text: str) -> Iterator[str]:
        for written in text.replace("\\\n", " ").splitlines():
            line, hashes = _HASH.subn("", _COMMENT.sub("", written))
            if hashes:
                self.notices.append("--hash in the requirements has no effect. Versions are kept.")
            if credentials.has_password(line):
                self.notices.append(
                    "A URL in the requirements holds a password or a token, and so will the bundle "
                    "and its image. Write ${NAME} in its place, and list NAME in envs for the "
                    "build stage."
                )
            yield from filter(None, map(str.strip, _INDEX_AFTER.split(line)))

    def _add_option(self, option: str, value: str, folder: Path) -> None:
        path = " ".join(shlex.split(value)) if value.startswith(("'", '"')) else value
        if option in ("-r", "--requirement"):
            self.add_file(folder / path)
        elif option in ("-c", "--constraint"):
            self.constraints += self._lines(read_text(folder / path, f"{option} {value}"))
        elif option in ("-e", "--editable"):
            self._add_package(path)
        elif option in ("-f", "--find-links") and not _URL.match(value):
            for file in sorted((self._project / path).glob("*")):
                if file.name.endswith(_ARCHIVES) and not _is_replaced(file.name):
                    self.files[f"{layout.WHEELS}/{file.name}"] = file
            self.options.append(f"--find-links {layout.WHEELS}")
        elif option != "--require-hashes":
            self.options.append(f"{option} {value}".strip())

    def _add_package(self, line: str) -> None:
        self.is_empty = False
        if _URL.match(line) and not line.startswith("file:"):
            if not _is_replaced(_name_in_url(line)):
                self.packages.append(line)
            return
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            requirement = None
        if requirement is None or requirement.name.endswith(_ARCHIVES):
            self._add_path(*_PARTS.findall(line)[0])
        elif canonicalize_name(requirement.name) in _REPLACED:
            self.extras |= {_EXTRAS.get(extra, extra) for extra in requirement.extras}
            self.packages += _FRAME_PACKAGES if requirement.extras & {"io", "io-pandas"} else ()
        elif (requirement.url or "").startswith("file:"):
            extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
            self._add_path(str(requirement.url), extras, str(requirement.marker or ""))
        else:
            self.packages.append(line)

    def _add_path(self, written: str, extras: str, marker: str) -> None:
        place = unquote(urlsplit(written).path) if written.startswith("file:") else written
        path = self._project / place
        if path.resolve() == self._project:  # Its modules are in the bundle's source.
            if (path / PYPROJECT).is_file():
                self.add_file(path / PYPROJECT)
                self._add_extras(path / PYPROJECT, _EXTRA.findall(extras))
        elif _is_replaced(path.name):
            return
        elif not place.endswith(_ARCHIVES):
            raise ConfigurationError(
                f"The requirement {written!r} is not a package, a URL or a wheel, so write it like "
                "`numpy>=2`, or build a folder into a wheel and list that."
            )
        else:
            name = f"{layout.WHEELS}/{path.name}"
            self.files[name] = existing(path, "the requirements that name it")
            self.packages.append(f"./{name}{extras}" + (marker and f" ; {marker}"))

    def _add_extras(self, path: Path, extras: list[str]) -> None:
        project = read_build_file(path).project
        offered, name = project.get("optional-dependencies", {}), str(project.get("name", ""))
        for extra in extras:  # It grows.
            if extra not in offered:
                raise ConfigurationError(f"{path} has no optional-dependencies named {extra!r}.")
            for line in offered[extra]:
                package, others, _ = _PARTS.findall(line)[0]
                # An index's package of the project's name may be a stranger's.
                if canonicalize_name(package) == canonicalize_name(name):
                    extras += (each for each in _EXTRA.findall(others) if each not in extras)
                else:
                    self._add_package(line)


def _name_in_url(url: str) -> str:
    if egg := _EGG.search(url):
        return egg[1]
    path = re.split(r"[@#?\s]", url.partition("://")[2].partition("/")[2])[0]
    return Path(path).name.removesuffix(".git")


def _is_replaced(name: str) -> bool:
    """`name` is that of a package, of its folder or of its archive."""
    return canonicalize_name(re.split(r"-\d|\[", name)[0]) in _REPLACED
