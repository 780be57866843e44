"""Makes a container image of a bundle, or the folder that one is built from."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from corkserve.bundles import checksums, engines, hub, store
from corkserve.bundles.dockerfile import build_secrets, dockerfile
from corkserve.configuration.bundled import HUB_MODELS
from corkserve.exceptions import ConfigurationError


def containerize(
    bundle: store.Bundle, engine: str, image_tags: Sequence[str], flags: Sequence[str]
) -> None:
    """`flags` are the engine's. They come last, so that they win."""
    own = [f"--tag={tag}" for tag in image_tags]
    if not any(flag.startswith("--platform") for flag in flags):
        own.append(f"--platform={bundle.info.image.platform}")
    for name in build_secrets(bundle.info):
        if name not in os.environ:
            raise ConfigurationError(f"envs names {name} for the build stage, so set it here.")
        own.append(f"--secret=id={name},env={name}")
    with store.gathered(bundle) as context:
        _complete(bundle, context)
        engines.build_image(engine, context, [*own, *flags])


def write_context(bundle: store.Bundle, folder: Path) -> None:
    """Fills a new or empty `folder` with the Dockerfile and copies of all that it needs."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigurationError(f"{folder} is in use, so name a new or an empty folder.")
    with store.gathered(bundle) as context:
        _complete(bundle, context)
        shutil.copytree(context, folder, dirs_exist_ok=True)


def _complete(bundle: store.Bundle, context: Path) -> None:
    for model in bundle.info.models.hub:
        checksums.link_files(hub.files_of(model), context / HUB_MODELS / model.commit)
    (path := context / "Dockerfile").unlink(missing_ok=True)  # Never write through a hard link.
    path.write_text(dockerfile(bundle.info, context), "utf-8")
