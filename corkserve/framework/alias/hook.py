"""Makes `import bentoml` give corkserve, for source that was written for BentoML.

Every process imports this file. It imports the rest only once somebody asks for `bentoml`.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from http import HTTPStatus
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from corkserve.configuration.conventions import BENTOML, adopt_conventions, conventions
from corkserve.exceptions import StateException, UnsupportedFeature
from corkserve.framework.alias import names
from corkserve.observability.logs import log_unhandled_records

NOTICE = "The source is written for BentoML, so `import bentoml` gives it corkserve."
# Python processes that the user's code starts find a module named `bentoml` here.
_IMPORTABLE = str(Path(__file__).with_name("importable"))


def alias_bentoml() -> None:
    """Make `import bentoml` give corkserve, in this process and in those that it starts.

    Call it before anything imports `bentoml`. `corkserve serve` does so by itself.
    """
    from corkserve.framework.alias.finder import FINDER

    if is_aliased():
        return
    if "bentoml" in sys.modules:
        raise StateException(
            "BentoML is imported already. Call corkserve.alias_bentoml() before anything imports "
            "it, such as at the top of the script or of conftest.py."
        )
    adopt_conventions(BENTOML)
    # Such source may use one on any line, so its callers are told which.
    UnsupportedFeature.error_code, UnsupportedFeature._is_public = HTTPStatus.NOT_IMPLEMENTED, True
    logging.getLogger("bentoml").setLevel(logging.INFO)
    log_unhandled_records()
    sys.meta_path.insert(0, FINDER)
    sys.path.insert(0, _IMPORTABLE)  # multiprocessing gives its children this list.
    inherited = os.environ.get("PYTHONPATH")
    if _IMPORTABLE not in (inherited or "").split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_IMPORTABLE, inherited)))


def is_aliased() -> bool:
    return conventions() is BENTOML


@contextlib.contextmanager
def if_written_for_bentoml(folder: Path, module: str) -> Iterator[None]:
    """In this block, which imports a target, the first `import bentoml` decides what it means."""
    watcher = _FirstImport(folder, module)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)


class _FirstImport:
    """An import hook that reads the target's source, and so costs other targets nothing."""

    def __init__(self, folder: Path, module: str) -> None:
        self._folder, self._module = folder, module

    def find_spec(self, name: str, path: Any, target: Any = None, /) -> ModuleSpec | None:
        if name not in names.PACKAGES or "bentoml" in sys.modules:
            return None
        from corkserve.framework.alias.finder import FINDER
        from corkserve.framework.alias.source import written_for

        if written_for(self._folder, self._module, *self._importers()) == "corkserve":
            return None
        alias_bentoml()
        return FINDER.find_spec(name, path, target)

    def _importers(self) -> Iterator[str]:
        """The modules between the target and this import. An installed one may have the service."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "<module>":
                if (name := frame.f_globals.get("__name__", "")) in (self._module, "__main__"):
                    return
                yield name
