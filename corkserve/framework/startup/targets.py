"""Finds what `corkserve serve TARGET` means, and imports it.

A thing can be served if `thing.__corkserve__.application()` gives an `Application`.
"""

from __future__ import annotations

import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from corkserve.configuration.build_file import build_files, find_build_file, set_project
from corkserve.exceptions import ImportServiceError
from corkserve.framework.alias.hook import if_written_for_bentoml, is_aliased
from corkserve.framework.application import Application
from corkserve.runners.rpc.classes import note_imported_classes

if TYPE_CHECKING:
    from corkserve.framework.control.revision import ModelSource

_INFERLESS = re.compile(rb"\bInferlessPythonModel\b|^\s*(import|from) inferless\b", re.MULTILINE)
_TRITON_FILES = ("config.pbtxt", "[0-9]*/config.pbtxt", "[0-9]*/model.*")
_TRITON_ADAPTER = "corkserve.adapters.triton.loader"
_TRITON_SOURCE = "corkserve.adapters.triton.source"
# What follows is no attribute's name, so `hf:Service` is still a service in the module `hf`.
_HUGGING_FACE = re.compile(r"hf:([.~].*|.*[/-].*)")
_HUGGING_FACE_ADAPTER = "corkserve.adapters.huggingface.loader"


def load_target(target: str, working_dir: Path) -> Application:
    """Import `module:attribute`, `file.py:attribute`, a module, a file, a folder or `hf:MODEL`."""
    application = import_target(target, working_dir)
    if not is_aliased():
        return application
    from corkserve.framework.alias.report import with_report

    return with_report(application, *locate(target, working_dir)[:2])


def import_target(target: str, working_dir: Path) -> Application:
    """Like `load_target`, for a server's processes. The planner has said all there is to say."""
    return import_service(target, working_dir).application


class Imported(NamedTuple):
    """A target's service, and what is served for it."""

    service: Any  # The class or the object. None if an adapter has read the target.
    application: Application


def import_service(target: str, working_dir: Path) -> Imported:
    folder, module_name, attribute, is_adapter = locate(target, working_dir)
    model = hugging_face_model(target)
    if not model and str(folder) not in sys.path[:1]:  # A model's folder may hold untrusted code.
        sys.path.insert(0, str(folder))
    set_project(folder, working_dir.resolve(), is_target=bool(_folder_of(target, working_dir)))
    started_in = Path.cwd()
    os.chdir(folder)  # A module may open its own files by relative path.
    try:
        if is_adapter:
            adapter = importlib.import_module(module_name)
            return Imported(None, adapter.load_application(model or folder))
        with if_written_for_bentoml(folder, module_name):
            module = _import(module_name, folder)
        return _named(module, attribute) if attribute else _top_service(module)
    finally:
        os.chdir(started_in)
        note_imported_classes()


def enter_target(target: str, working_dir: Path) -> Application:
    """Like `import_target`, but the process stays in the target's folder."""
    os.chdir(locate(target, working_dir).folder)
    return import_target(target, working_dir)


class Location(NamedTuple):
    """Where a target's code is."""

    folder: Path  # The folder to import from.
    module: str
    attribute: str  # Empty: the module's only service.
    is_adapter: bool = False  # The module is one of corkserve's, and reads the folder or the model.


def hugging_face_model(target: str) -> str | None:
    """The name or the folder in `hf:OWNER/NAME` or `hf:./folder`."""
    found = _HUGGING_FACE.fullmatch(target)
    return found[1] if found else None


def locate(target: str, working_dir: Path) -> Location:
    place, _, attribute = target.partition(":")
    folder = working_dir.resolve()
    if hugging_face_model(target):
        return Location(folder, _HUGGING_FACE_ADAPTER, "", is_adapter=True)
    if path := _folder_of(target, working_dir):
        if not attribute and (adapter := find_adapter(path)):
            return Location(path, adapter, "", is_adapter=True)
        place, _, named = _service_of_folder(path).partition(":")
        return _locate_module(place, path, attribute or named)
    return _locate_module(place, folder, attribute)


def _folder_of(target: str, working_dir: Path) -> Path | None:
    """The folder that a target names, if it names no module."""
    folder = working_dir.resolve()
    # It is not resolved, so a symlink, as in a mounted ConfigMap, keeps its name and neighbours.
    path = Path(os.path.normpath(folder / target.partition(":")[0]))
    return path if path.resolve() == folder or _is_project(path) else None


def find_adapter(folder: Path) -> str | None:
    """For a Triton or Inferless folder, the module whose `load_application(folder)` reads it."""
    if _has_service(folder):
        return None
    app = folder / "app.py"
    if app.is_file() and _INFERLESS.search(app.read_bytes()):
        return "corkserve.adapters.inferless.loader"
    # One model's folder, or a repository of them.
    if any(any(folder.glob(above + name)) for above in ("", "*/") for name in _TRITON_FILES):
        return _TRITON_ADAPTER
    return None


def find_source(target: str, working_dir: Path) -> ModelSource | None:
    """The Triton repository that a target names. It may have no model yet."""
    folder = Path(os.path.normpath(working_dir.resolve() / target))
    if not folder.is_dir() or _has_service(folder):
        return None
    if find_adapter(folder) not in (None, _TRITON_ADAPTER):
        return None
    source: ModelSource = importlib.import_module(_TRITON_SOURCE).RepositorySource(folder)
    return source


def _has_service(folder: Path) -> bool:
    return (folder / "service.py").is_file() or find_build_file(folder) is not None


def _is_project(path: Path) -> bool:
    """Whether `path` is a folder to look for a service in, and not the name of a module."""
    if not path.is_dir() or path.with_name(f"{path.name}.py").is_file():
        return False
    package = path / "__init__.py"  # An empty one defines no service.
    return not (package.is_file() and package.read_bytes().strip())


def _locate_module(place: str, folder: Path, attribute: str) -> Location:
    if os.sep not in place and not place.endswith(".py"):
        return Location(folder, place, attribute)
    path = Path(os.path.normpath(folder / place.removesuffix(".py")))
    if not (path.with_name(f"{path.name}.py").is_file() or (path / "__init__.py").is_file()):
        raise ImportServiceError(f"There is no file {path}.py. Check TARGET and --working-dir.")
    # A file in a package keeps its package, for its relative imports.
    root = path.parent
    while (root / "__init__.py").is_file() and root not in (folder, root.parent):
        root = root.parent
    module = ".".join(path.relative_to(root).parts)
    is_below = folder in root.parents and "." not in str(path.relative_to(folder))
    if is_below and not _is_for_corkserve(root, module):
        from corkserve.framework.alias.source import written_for

        # BentoML imports every file from the working folder, and runs it there.
        full_name = ".".join(path.relative_to(folder).parts)
        if written_for(folder, full_name) == "bentoml":
            return Location(folder, full_name, attribute)
    return Location(root, module, attribute)


def _is_for_corkserve(folder: Path, module: str) -> bool:
    file = folder.joinpath(*module.split(".")).with_suffix(".py")
    text = file.read_bytes() if file.is_file() else b""
    if b"corkserve" in text and b"bentoml" not in text:  # Spares every process the parsing.
        return True
    from corkserve.framework.alias.source import written_for

    return written_for(folder, module) == "corkserve"


def _service_of_folder(folder: Path) -> str:
    has_default = (folder / "service.py").is_file()
    for each in build_files(folder):
        is_left_over = (
            each.tool == "bentoml" and has_default and _is_for_corkserve(folder, "service")
        )
        if not is_left_over and str(each.settings.get("service") or ".").strip(".:/"):
            return str(each.settings["service"])
    if not has_default:
        raise ImportServiceError(
            f"There is no service.py in {folder}. Name the service, as in "
            "`corkserve serve my_module:MyService`."
        )
    return "service.py"


def _import(name: str, folder: Path) -> ModuleType:
    if not all(name.split(".")):
        raise ImportServiceError(f"{name!r} is not a module. Use TARGET like my_module:MyService.")
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # It is the user's own import that failed.
            raise
        advice = " A model is hf:OWNER/NAME or hf:./folder." if name == "hf" else ""
        raise ImportServiceError(
            f"There is no module {name!r} in {folder}. Check TARGET and --working-dir.{advice}"
        ) from None
    own, found = folder / f"{name}.py", getattr(module, "__file__", None)
    if own.is_file() and not (found and folder in Path(found).parents):
        raise ImportServiceError(f"{own} has the name of a module that Python needs. Rename it.")
    return module


def _servable(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if _is_servable(value)}


def _is_servable(value: Any) -> bool:
    # Look it up statically, since lazy modules and mocks answer to any attribute.
    if not isinstance(value, type):
        return "__corkserve__" in vars(type(value))
    # A property makes a class's instances servable, and not the class.
    return not isinstance(vars(value).get("__corkserve__"), property | None)


def _named(module: ModuleType, attribute: str) -> Imported:
    value: Any = module
    for name in attribute.split("."):
        value = getattr(value, name, None)
    # A subclass inherits the attribute, but it describes the base class.
    is_plain_class = isinstance(value, type) and not _is_servable(value)
    if is_plain_class or getattr(value, "__corkserve__", None) is None:
        problem = "does not exist" if value is None else "has no @corkserve.service"
        if type(value).__module__.lstrip("_").startswith("bentoml"):
            problem = (
                "is the real BentoML's, since the source makes a service with corkserve too. "
                "Make them all with one library"
            )
        found = ", ".join(_servable(module)) or "none"
        raise ImportServiceError(
            f"{module.__name__}:{attribute} {problem}. The services in {module.__name__}: {found}."
        )
    return Imported(value, value.__corkserve__.application())


def _top_service(module: ModuleType) -> Imported:
    """The one service that no other depends on."""
    names = {id(value): name for name, value in _servable(module).items()}.values()
    found = {name: _named(module, name) for name in names}
    applications = {name: each.application for name, each in found.items()}
    needed = {runner.name for each in applications.values() for runner in each.runners[1:]}
    tops = [name for name, each in applications.items() if each.entry.name not in needed]
    if len(tops) == 1:
        return found[tops[0]]
    if not tops:
        raise ImportServiceError(
            f"{module.__name__} has no service. Put @corkserve.service on a class. For an "
            "Inferless app or a Triton model, name its folder."
        )
    raise ImportServiceError(
        f"{module.__name__} has several services: {', '.join(tops)}. Choose one, as in "
        f"`corkserve serve {module.__name__}:{tops[0]}`."
    )
