"""What a command says about a target that was written for BentoML, before anything is served."""

from __future__ import annotations

import dataclasses
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from corkserve.framework.alias.hook import NOTICE
from corkserve.framework.alias.source import library_of, project_files
from corkserve.framework.application import Application
from corkserve.framework.unsupported import Unsupported
from corkserve.observability.logs import log


def with_report(application: Application, folder: Path, module: str) -> Application:
    if not log.handlers:  # A command that starts no server, and so has no summary to say it in.
        print(NOTICE, file=sys.stderr)
    notices = [*_unsupported_uses(folder, module), *application.notices]
    return dataclasses.replace(application, notices=notices)


def _unsupported_uses(folder: Path, module: str) -> list[str]:
    """A notice for each of BentoML's features that the source names and corkserve lacks.

    It is no error, since the line may be one that never runs.
    """
    notices: dict[str, str] = {}
    for file in project_files(folder, module):
        for name, line in sorted(file.uses, key=lambda use: use[1]):
            if library_of(name) == "bentoml" and (problem := _problem(name)):
                place = f"{os.path.relpath(file.path, folder)}:{line}"
                notices.setdefault(name, f"{place} uses {name}, which is not supported{problem}.")
    return list(notices.values())


def _problem(name: str) -> str | None:
    package, *attributes = name.split(".")
    value: Any = importlib.import_module(package)
    for attribute in attributes:
        if not isinstance(value, ModuleType):
            break
        try:
            value = getattr(value, attribute)
        except AttributeError:
            return ": corkserve has no such name"
        except ImportError:  # It is supported, and says which library it needs when it is used.
            return None
    return f": {value._advice}" if isinstance(value, Unsupported) else None
