"""Reads a target's source, without running it, to tell which library it was written for."""

from __future__ import annotations

import ast
import importlib.machinery
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from corkserve.framework.alias.names import PACKAGES

_SERVICE_MAKERS = ("service", "Service", "runner_service")


@dataclass(frozen=True)
class SourceFile:
    """One file of a project, with the full names of what it imports and what it uses of those."""

    path: Path
    imports: dict[str, str]  # By the name that the file gives to each.
    uses: list[tuple[str, int]]  # Such as "bentoml.models.get", with its line.


def is_written_for_bentoml(folder: Path, module: str) -> bool:
    """It is, if BentoML makes its services. If no file shows that, its imports decide."""
    files = list(project_files(folder, module))
    used = {name for file in files for name, _ in file.uses}
    makers = {name.partition(".")[0] for name in used if name.split(".")[-1] in _SERVICE_MAKERS}
    if "corkserve" in makers:
        return False
    imported = {name.partition(".")[0] for file in files for name in file.imports.values()}
    return bool(makers.intersection(PACKAGES)) or "corkserve" not in imported


def project_files(folder: Path, module: str) -> Iterator[SourceFile]:
    """The module's file, and all that it imports from `folder` or from its own package."""
    own_package = module.partition(".")[0]
    unread, seen = [module], set[str]()
    while unread:
        if (name := unread.pop()) in seen:
            continue
        seen.add(name)
        if parent := name.rpartition(".")[0]:
            unread.append(parent)
        roots = [str(folder), *(sys.path if name.partition(".")[0] == own_package else ())]
        if path := _file_of(name, roots):
            package = name if path.stem == "__init__" else parent
            file, modules = _read(path, package)
            unread += modules
            yield file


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


def _read(path: Path, package: str) -> tuple[SourceFile, list[str]]:
    """The file, and the modules that it may import."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # Python will say so, if it does import the file.
        nodes = []
    bound, modules = [], []
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                bound.append((each.asname or top, each.name if each.asname else top))
                modules.append(each.name)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            for each in node.names:
                full = ".".join(filter(None, (above, node.module, each.name)))
                bound.append((each.asname or each.name, full))
                modules.append(full)
    # A name that is either library's, as after `except ImportError`, counts as corkserve's.
    imports = dict(sorted(bound, key=lambda pair: pair[1].startswith("corkserve")))
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    uses = [
        (name, node.lineno)
        for node in nodes
        if isinstance(node, ast.Attribute | ast.Name) and id(node) not in inner
        if (name := _full_name(node, imports))
    ]
    return SourceFile(path, imports, uses), modules


def _full_name(node: ast.expr, imports: dict[str, str]) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = _full_name(node.value, imports)
        return owner and f"{owner}.{node.attr}"
    return imports.get(node.id) if isinstance(node, ast.Name) else None
