"""Reads a project's modules for what importing them cannot show: a method's models and imports."""

from __future__ import annotations

import ast
import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_LOADS_SAVED = re.compile(
    r"((bentoml|corkserve)\.\w+|models)\.(get|load_model)|([\w.]+\.)?BentoModel"
)
_LOADS_FROM_HUB = re.compile(
    r"([\w.]+\.)?(from_pretrained|snapshot_download|SentenceTransformer|CrossEncoder|pipeline)"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass
class Uses:
    """What the source mentions, each with the file and line of its first mention."""

    saved_models: dict[str, str] = field(default_factory=dict)  # By tag.
    hub_models: dict[str, str] = field(default_factory=dict)  # Those loaded with no revision.
    computed_tags: list[str] = field(default_factory=list)  # Where a tag is not a constant.
    modules: dict[str, str] = field(default_factory=dict)
    files: dict[str, bool] = field(default_factory=dict)  # Whether each has been imported.


def scan(project: Path, entries: list[Path]) -> Uses:
    """From the service's files, through every module of the project that one of them imports."""
    uses, seen = Uses(), set()
    waiting = list(entries)
    loaded = {vars(m).get("__file__"): vars(m) for m in list(sys.modules.values()) if _is_plain(m)}
    while waiting:
        if (path := waiting.pop()) in seen or not path.is_relative_to(project):
            continue
        seen.add(path)
        name = str(path.relative_to(project))
        if path.stat().st_size:  # A package can do without an empty __init__.py.
            uses.files[name] = str(path) in loaded
        with contextlib.suppress(SyntaxError, ValueError):
            tree = ast.parse(path.read_bytes())
            constants = _constants(tree) | loaded.get(str(path), {})
            for node in ast.walk(tree):
                if isinstance(node, ast.Call):
                    _note_call(node, constants, f"{name}:{node.lineno}", uses)
                elif isinstance(node, ast.Import | ast.ImportFrom):
                    waiting += (own := list(_own_modules(node, path, project)))
                    for module in _top_names(node) if not own else ():
                        uses.modules.setdefault(module, f"{name}:{node.lineno}")
    return uses


def _is_plain(module: object) -> bool:
    return type(module) is type(sys)  # Looking into a lazy module would import it.


def _constants(tree: ast.Module) -> dict[str, Any]:
    """The names that are given one text and nothing else, in a module, a class or a function."""
    found: dict[str, Any] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            value = node.value.value if isinstance(node.value, ast.Constant) else None
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                name = ast.unparse(target).rpartition(".")[2]
                found[name] = value if found.get(name, value) == value else None
    return found


def _note_call(call: ast.Call, constants: dict[str, Any], place: str, uses: Uses) -> None:
    function, keywords = ast.unparse(call.func), {each.arg: each.value for each in call.keywords}
    named = [keywords[key] for key in ("tag", "bento_model", "model", "repo_id") if key in keywords]
    if (argument := next(iter([*named, *call.args]), None)) is None:
        return
    if isinstance(argument, ast.Constant):
        value: Any = argument.value
    else:
        value = constants.get(ast.unparse(argument).removeprefix("self."))
    if _LOADS_SAVED.fullmatch(function):
        if isinstance(value, str):
            uses.saved_models.setdefault(value, place)
        elif value is None:
            uses.computed_tags.append(place)
    elif _LOADS_FROM_HUB.fullmatch(function) and isinstance(value, str):
        is_on_hub = _HUB_NAME.fullmatch(value) and not Path(value).exists()
        if is_on_hub and "revision" not in keywords:
            uses.hub_models.setdefault(value, place)


def _top_names(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [each.name.partition(".")[0] for each in node.names]
    return [] if node.level else [str(node.module).partition(".")[0]]


def _own_modules(node: ast.Import | ast.ImportFrom, file: Path, project: Path) -> Iterator[Path]:
    names = [each.name for each in node.names]
    roots = [Path(each) for each in sys.path if Path(each).is_relative_to(project)]
    roots = [each for each in roots if not each.is_relative_to(sys.prefix)]  # The project's .venv.
    if isinstance(node, ast.ImportFrom):
        names = [f"{node.module or ''}.{name}".strip(".") for name in names]
        roots = list(file.parents)[node.level - 1 :][:1] if node.level else roots
    for root in roots:
        for name in names:
            path = root
            for part in name.split("."):
                path /= part
                yield from filter(Path.is_file, (path / "__init__.py", Path(f"{path}.py")))
