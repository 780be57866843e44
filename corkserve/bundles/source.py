"""Chooses the files of a project that go in its bundle. Patterns are those of `.gitignore`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from corkserve.adapters.store import folders
from corkserve.bundles import layout
from corkserve.configuration.parsing import decode_text
from corkserve.exceptions import ConfigurationError

_IGNORE_FILES = (".bentoignore", ".corkserveignore")
_CLUTTER = GitIgnoreSpec.from_lines(
    [
        *(".git", ".hg/", ".svn/", ".DS_Store", "*.bundle", "*.bento"),
        *("__pycache__/", ".*_cache/", ".ipynb_checkpoints/", ".tox/", ".venv/"),
        *("**/data/data.[0-9]*.log*", "**/schema/schema.[0-9]*.log"),  # Records of callers' data.
    ]
)
_SECRETS = GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".npmrc", ".git-credentials"),
        *(".aws/", ".azure/", ".docker/", ".gnupg/", ".kube/", ".ssh/", "credentials.json"),
        *("*.key", "*.pem", "*.p12", "*.pfx", "id_rsa", "id_ecdsa", "id_ed25519"),
        *("secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml", "*.tfstate"),
        *("!.env.example", "!.env.sample", "!.env.template"),
    ]
)


@dataclass
class Source:
    """What a walk through a project found. Names are relative to its folder."""

    files: dict[str, Path] = field(default_factory=dict)  # Empty folders too.
    secrets: list[str] = field(default_factory=list)  # Left out because of their names.
    # Changes when any file does, even one that is left out, since an import may read that.
    stamps: list[tuple[str, int, int, int]] = field(default_factory=list)


def select_source(project: Path, include: Sequence[str], exclude: Sequence[str]) -> Source:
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
        self._stores = {each.resolve() for each in (layout.root(), *folders.all_roots())}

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
            self.found.stamps.append((prefix, 0, 0, 0))
        for path in children:
            name = prefix + path.name + "/" * path.is_dir()
            if _CLUTTER.match_file(name):
                continue
            is_ignored = any(spec.match_file(name.removeprefix(at)) for at, spec in ignored)
            if not path.is_dir():
                self._add(name, path, not is_ignored and self._include.match_file(name))
            elif not (is_ignored or self._is_foreign(path) or path.resolve() in above):
                self.visit(name, ignored, (*above, path.resolve()))

    def _is_foreign(self, folder: Path) -> bool:
        is_environment = any((folder / name).exists() for name in ("pyvenv.cfg", "conda-meta"))
        return is_environment or folder.resolve() in self._stores

    def _add(self, name: str, path: Path, is_wanted: bool) -> None:
        if not path.is_file():
            if is_wanted and not path.exists():
                raise ConfigurationError(
                    f"{path} links to a file that is missing, so mend it or add it to .bentoignore."
                )
            return  # A socket or a pipe.
        stat = path.stat()
        self.found.stamps.append((ascii(name), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        if not is_wanted:
            return
        if not name.isprintable():
            raise ConfigurationError(
                f"The name {name!a} is not plain text, so rename it or add it to .bentoignore."
            )
        is_secret = _SECRETS.match_file(name) or (
            path.is_symlink() and _SECRETS.match_file(Path(*path.resolve().parts[-2:]))
        )
        if is_secret and name not in self._named:
            self.found.secrets.append(name)
        else:
            self.found.files[name] = path
