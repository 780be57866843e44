"""Chooses the files of a project that go in its bundle. Patterns are those of `.gitignore`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from corkserve.adapters.store import folders
from corkserve.bundles import credentials, layout
from corkserve.configuration.environment import home_folder
from corkserve.configuration.parsing import decode_text
from corkserve.exceptions import ConfigurationError

Stamp = tuple[int, int, int]

_IGNORE_FILES = (".bentoignore", ".corkserveignore")
_CLUTTER = GitIgnoreSpec.from_lines(
    [
        *(".git", ".hg/", ".svn/", ".DS_Store", "*.bundle", "*.bento"),
        *("__pycache__/", ".*_cache/", ".ipynb_checkpoints/", ".tox/", ".venv/"),
        *("**/data/data.[0-9]*.log*", "**/schema/schema.[0-9]*.log"),  # Records of callers' data.
    ]
)


@dataclass
class Source:
    """What a walk through a project found. Names are relative to its folder."""

    files: dict[str, Path] = field(default_factory=dict)  # Empty folders too.
    secrets: list[str] = field(default_factory=list)  # Left out because of their names.
    links_out: dict[str, Path] = field(default_factory=dict)  # Those that bring files in.
    # Changes when any file does, even one that is left out, since an import may read that.
    stamps: dict[str, Stamp] = field(default_factory=dict)

    def has_changed(self) -> bool:
        """Whether one of `files` has been written to since the walk."""
        return any(stamp_of(path) != self.stamps[ascii(name)] for name, path in self.files.items())


def stamp_of(path: Path) -> Stamp:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def select_source(project: Path, include: Sequence[str], exclude: Sequence[str]) -> Source:
    """`project` is a resolved path."""
    for pattern in include:
        if os.pardir in Path(pattern).parts:
            raise ConfigurationError(
                f"include has {pattern!r}, which is outside the project, so copy or link it into "
                f"{project}."
            )
    walk = _Walk(project, include)
    walk.visit("", [("", _spec(exclude))], (project,))
    return walk.found


def _spec(patterns: Sequence[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(_anchored(each) for each in patterns)
    except ValueError as error:
        raise ConfigurationError(f"{error}. Write it as a line of .gitignore.") from None


def _anchored(pattern: str) -> str:
    return pattern[1:] if pattern.startswith("./") else pattern


class _Walk:
    """Goes through a project's folders. Links are followed, so that a bundle holds no link."""

    def __init__(self, project: Path, include: Sequence[str]) -> None:
        self.found = Source()
        self._project = project
        self._include = _spec(include)
        self._named = {_anchored(each).lstrip("/") for each in include}
        stores = (layout.root(), home_folder() / "corkserve-tasks", *folders.all_roots())
        self._stores = {each.resolve() for each in stores}

    def visit(
        self, prefix: str, ignored: list[tuple[str, GitIgnoreSpec]], above: tuple[Path, ...]
    ) -> None:
        """`ignored` has each list of patterns that applies, with the folder that it is in."""
        folder = self._project / prefix
        for path in (folder / name for name in _IGNORE_FILES):
            if path.is_file():
                ignored = [*ignored, (prefix, _spec(decode_text(path.read_bytes()).splitlines()))]
        children = sorted(folder.iterdir())
        if prefix and not children and self._include.match_file(prefix):
            self.found.files[prefix] = folder
            self.found.stamps[ascii(prefix)] = stamp_of(folder)
        for path in children:
            name = prefix + path.name + "/" * path.is_dir()
            if _CLUTTER.match_file(name):
                continue
            is_ignored = any(spec.match_file(name.removeprefix(at)) for at, spec in ignored)
            if not path.is_dir():
                self._add(name, path, above[-1], not is_ignored and self._include.match_file(name))
            elif not (is_ignored or self._is_foreign(path) or path.resolve() in above):
                self.visit(name, ignored, (*above, path.resolve()))

    def _is_foreign(self, folder: Path) -> bool:
        is_environment = any((folder / name).exists() for name in ("pyvenv.cfg", "conda-meta"))
        return is_environment or folder.resolve() in self._stores

    def _add(self, name: str, path: Path, real_folder: Path, is_wanted: bool) -> None:
        if not path.is_file():
            if is_wanted and not path.exists():
                raise ConfigurationError(
                    f"{path} links to a file that is missing, so mend it or add it to .bentoignore."
                )
            return  # A socket or a pipe.
        self.found.stamps[ascii(name)] = stamp_of(path)
        if not is_wanted:
            return
        if not name.isprintable():
            raise ConfigurationError(
                f"The name {name!a} is not plain text, so rename it or add it to .bentoignore."
            )
        real = path.resolve() if path.is_symlink() else real_folder / path.name
        # The folders that the project itself is in say nothing of a file.
        as_linked = os.path.relpath(real, os.path.commonpath([real, self._project]))
        if name not in self._named and any(map(credentials.FILES.match_file, (name, as_linked))):
            self.found.secrets.append(name)
            return
        self.found.files[name] = path
        if not real.is_relative_to(self._project):
            steps = (self._project / each for each in (*reversed(Path(name).parents), Path(name)))
            link = next(each for each in steps if not each.resolve().is_relative_to(self._project))
            self.found.links_out[str(link.relative_to(self._project))] = link.resolve()
