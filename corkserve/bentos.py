"""Bundles, under the names that BentoML has for its Bentos."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from corkserve.bundles import builder
from corkserve.bundles.store import Bundle, delete, get
from corkserve.bundles.store import export_bundle as export_bento
from corkserve.bundles.store import import_bundle as import_bento
from corkserve.bundles.store import list_bundles as list
from corkserve.framework.unsupported import stand_in as _stand_in
from corkserve.observability.logs import log

__all__ = [
    "Bundle",
    "build",
    "build_bentofile",
    "delete",
    "export_bento",
    "get",
    "import_bento",
    "list",
]

containerize, pull, push = map(_stand_in, ("containerize", "pull", "push"))


def build(service: str | None = None, **options: Any) -> Bundle:
    """Build a bundle of the target `service`. The keywords are those of `build_bentofile`."""
    return build_bentofile(service=service, **options)


def build_bentofile(
    bentofile: str | os.PathLike[str] | None = None,
    *,
    build_ctx: str | os.PathLike[str] | None = None,
    version: str | None = None,
    platform: str | None = None,
    **settings: Any,
) -> Bundle:
    """Build the project in the folder `build_ctx`, as `corkserve build` does.

    Other keywords are keys of the build settings, such as `include=["*.py"]`, and beat its file.
    """
    folder = Path(build_ctx or ".").expanduser()
    file = Path(bentofile) if bentofile else None
    built = builder.build(folder, settings, file=file, version=version, platform=platform)
    for notice in built.notices:
        log.warning("%s", notice)
    return built.bundle
