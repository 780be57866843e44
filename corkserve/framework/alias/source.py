"""Reads a target's source, without running it, for what it uses of corkserve and of BentoML."""

from __future__ import annotations

import ast
import importlib.machinery
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from corkserve.framework.alias.names import PACKAGES

Library = Literal["bentoml", "corkserve"]

_SERVICE_MAKERS = ("service", "Service", "runner_service")
_NEVER_TRUE = re.compile(r"(\w+\.)?TYPE_CHECKING|__name__ == '__main__'")  # In a server.


class SourceFile(NamedTuple):
    """One file of a project. Names are in full, such as "bentoml.models.get"."""

    path: Path
    imports: list[str]
    uses: list[tuple[str, int]]  # Of what it imports, each with its line.


def written_for(folder: Path, *modules: str) -> Library | None:
    """The library that makes the first service. If none does, any import of corkserve counts."""
    imported: set[Library | None] = set()
    for file in project_files(folder, *modules):
        makers = (name for name, _ in file.uses if name.rpartition(".")[2] in _SERVICE_MAKERS)
        if library := _preferred(set(map(library_of, makers))):
            return library
        imported.update(map(library_of, file.imports))
    return _preferred(imported)


def library_of(name: str) -> Library | None:
    package = name.partition(".")[0]
    return "bentoml" if package in PACKAGES else "corkserve" if package == "corkserve" else None


def _preferred(found: set[Library | None]) -> Library | None:
    return "corkserve" if "corkserve" in found else "bentoml" if "bentoml" in found else None


def project_files(folder: Path, *modules: str) -> Iterator[SourceFile]:
    """The modules' files, and all that they import from `folder` or from their own packages."""
    own_packages = {module.partition(".")[0] for module in modules}
    names = list(modules)
    for name in names:  # It grows meanwhile, so the nearest files come first.
        is_own, parent = name.partition(".")[0] in own_packages, name.rpartition(".")[0]
        found = [parent]
        if path := _file_of(name, [str(folder), *(sys.path if is_own else ())]):
            file = _read(path, name if path.stem == "__init__" else parent)
            found += file.imports
            yield file
        names += (n for n in dict.fromkeys(found) if n and n not in names and not library_of(n))


def _file_of(module: str, roots: list[str]) -> Path | None:
    origin = None
    for part in module.split("."):
        # `importlib.util.find_spec` would run the packages on the way.
        spec = importlib.machinery.PathFinder.find_spec(part, roots)
        if spec is None:
            return None
        folders = [str(Path(root, part)) for root in roots]
        origin, roots = spec.origin, [] if spec.submodule_search_locations is None else folders
    return Path(origin) if origin and origin.endswith(".py") else None


def _read(path: Path, package: str) -> SourceFile:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(_served_nodes(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # Python will say so, if it does import the file.
        nodes = []
    bound, imports = [], []
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                bound.append((each.asname or top, each.name if each.asname else top))
                imports.append(each.name)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            for each in node.names:
                imports.append(".".join(filter(None, (above, node.module, each.name))))
                bound.append((each.asname or each.name, imports[-1]))
    # A name that is either library's, as after `except ImportError`, counts as corkserve's.
    full_names = dict(sorted(bound, key=lambda pair: library_of(pair[1]) == "corkserve"))
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    uses = [
        (name, node.lineno)
        for node in nodes
        if isinstance(node, ast.Attribute | ast.Name) and node not in inner
        if (name := _full_name(node, full_names))
    ]
    return SourceFile(path, imports, uses)


def _served_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    nodes = [tree]
    for node in nodes:
        yield node
        if isinstance(node, ast.If) and _NEVER_TRUE.fullmatch(ast.unparse(node.test)):
            nodes += node.orelse
        else:
            nodes += ast.iter_child_nodes(node)


def _full_name(node: ast.expr, full_names: dict[str, str]) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = _full_name(node.value, full_names)
        return owner and f"{owner}.{node.attr}"
    return full_names.get(node.id) if isinstance(node, ast.Name) else None
