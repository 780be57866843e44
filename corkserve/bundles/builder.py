"""Builds a bundle. It is put together out of sight, and enters the store by one rename."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from packaging.utils import canonicalize_name

from corkserve.adapters.names import checked_name
from corkserve.adapters.store import folders
from corkserve.adapters.store.frameworks.common import PACKAGES
from corkserve.adapters.store.tags import Tag, new_version
from corkserve.bundles import checksums, credentials, layout, locking, store
from corkserve.bundles.cache import Cache
from corkserve.bundles.environment import Environment, write_environment
from corkserve.bundles.manifest import Manifest, render_manifest
from corkserve.bundles.needs import Needs, inspect_apart
from corkserve.bundles.own_wheel import OwnWheel
from corkserve.bundles.pinning import Pins
from corkserve.bundles.settings import Project, read_project
from corkserve.bundles.source import Source, select_source, stamp_of
from corkserve.configuration import arguments
from corkserve.configuration.bundled import MODELS, Bundled
from corkserve.exceptions import ConfigurationError, CorkserveException

_SHELL_VARIABLES = ("_", "OLDPWD", "PWD", "SHLVL")  # They change from one command to the next.


class Built(NamedTuple):
    """The outcome of a build."""

    bundle: store.Bundle
    is_new: bool  # If not, the newest bundle of its name had the same contents.
    notices: list[str]


def build(
    folder: Path,
    given: Mapping[str, Any],
    *,
    file: Path | None = None,
    version: str | None = None,
    platform: str | None = None,
    uses_cache: bool = True,
) -> Built:
    """`given` has keys of the build settings, and beats the project's file."""
    if version is not None and (version := checked_name(version, "a version")) == "latest":
        raise ConfigurationError("'latest' means the newest bundle, so choose another --version.")
    if not folder.is_dir():
        raise ConfigurationError(f"There is no folder {folder}, so name the project's.")
    if file is not None and (folder / file).is_file():
        file = folder / file
    project = read_project(folder.resolve(), file, given)
    asked = arguments.checked(given.get("args"), "args")
    written = arguments.checked(project.settings.args, "`args` in the build settings")
    project.settings.args = written | arguments.given_arguments() | asked
    try:
        with folders.staging_folder(layout.root()) as staged:
            return _Build(project, staged, Cache(project.folder, uses_cache)).run(version, platform)
    except OSError as error:
        raise CorkserveException(f"The build failed and stored nothing: {error}.") from None


class _Build:
    """One build of a project, into a staging folder."""

    def __init__(self, project: Project, staged: Path, cache: Cache) -> None:
        self._project, self._settings = project, project.settings
        self._staged, self._cache = staged, cache
        self._wheel = OwnWheel()
        self._pins = Pins(self._settings.models)
        self._source = select_source(project.folder, self._include(), self._settings.exclude)

    def run(self, version: str | None, platform: str | None) -> Built:
        needs = self._needs()
        models = self._pins.with_those_of(needs.models)
        env = write_environment(
            self._staged, self._project, needs, self._wheel, platform, self._cache
        )
        inner = self._project.folder.name if needs.is_named_after_folder else ""
        env.steps.early_files = [self._early_file(each, inner) for each in env.steps.early_files]
        # A name that is listed alone does not take away a value.
        envs = sorted((*self._settings.envs, *needs.envs), key=lambda each: bool(each.value))
        manifest = Manifest(
            name=checked_name(self._settings.name or needs.name, "a bundle's name"),
            version="",
            creation_time=datetime.min.replace(tzinfo=timezone.utc),
            digest="",
            corkserve_version=self._wheel.version,
            service=f"./{inner}" if inner else needs.target,
            is_src_layout=bool(self._settings.python.is_src_layout),
            port=needs.port,
            description=self._settings.description or needs.description,
            labels=needs.labels | self._settings.labels,
            envs=list({each.name: each for each in envs}.values()),
            args=self._settings.args,
            models=models,
            image=env.steps,
        )
        manifest.digest = self._digest(manifest)
        notices = [*self._notices(needs, env), *_secret_values(manifest, needs), *models.unpinned]
        if same := store.same_bundle(Tag(manifest.name, version), manifest.digest):
            return Built(same, False, notices)
        self._copy_files(self._staged / layout.SOURCE / inner)
        if self._source.has_changed():  # The digest may not be of what was copied.
            manifest.digest = checksums.digest_of(new_version())
        manifest.version = version or new_version()
        manifest.creation_time = datetime.now(timezone.utc)
        (self._staged / layout.MANIFEST).write_text(render_manifest(manifest), "utf-8")
        checksums.write_checksums(self._staged)
        return Built(store.publish(self._staged, manifest), True, notices)

    def _include(self) -> list[str]:
        """A model from the Hub needs none of the folder that the command was run in."""
        if self._settings.include is not None:
            return self._settings.include
        prefix, _, model = self._settings.service.partition(":")
        if prefix != "hf" or model.isidentifier():
            return ["*"]
        if model.startswith(("/", "~", "..")):
            raise ConfigurationError(
                f"{model} may be outside the project, so build from the folder above it, with "
                f"hf:./{Path(model).name}."
            )
        inside = os.path.normpath(model)
        return ["*" if inside == "." else f"/{inside}/"]

    def _needs(self) -> Needs:
        """An import can take many seconds, so it is skipped if what it could read is the same."""
        settings, folder = self._settings, self._project.folder
        env = {each.name: each.value for each in settings.envs if each.value} | dict(os.environ)
        env |= Bundled(latest=self._pins.latest, aliases=self._pins.aliases).as_variable()
        env |= arguments.as_variable(settings.args)
        if settings.python.is_src_layout:
            paths = (str(folder / "src"), env.get("PYTHONPATH"))
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        target = settings.service or "."
        # A version of a model or of a package can be replaced, and keep its name.
        models = (path for root in folders.all_roots() for path in root.glob("[!.]*/*"))
        stored = filter(Path.exists, (*models, *locking.installed_folders()))
        inputs = (
            target,
            self._source.stamps,
            # Nothing tells which of them a C library reads, as CUDA does CUDA_VISIBLE_DEVICES.
            ascii(sorted(item for item in env.items() if item[0] not in _SHELL_VARIABLES)),
            {ascii(path): stamp_of(path) for path in stored},
            self._wheel.version,
        )
        return self._cache.get("needs", Needs, inputs, lambda: inspect_apart(target, folder, env))

    def _early_file(self, written: str, inner: str) -> str:
        name = os.path.normpath(written)
        if not any(Path(each).is_relative_to(name) for each in self._source.files):
            raise ConfigurationError(
                f"build_include names {written}, which is not in the bundle, so add it to the "
                "project and to `include`."
            )
        return str(Path(layout.SOURCE, inner, name))

    def _digest(self, manifest: Manifest) -> str:
        files = self._source.files

        def of_source() -> str:
            return checksums.digest_of(
                {k: (checksums.checksum_of(p), os.access(p, os.X_OK)) for k, p in files.items()}
            )

        source = self._cache.get("source", str, (self._source.stamps, list(files)), of_source)
        env = {k: checksums.checksum_of(p) for k, p in checksums.files_under(self._staged).items()}
        # A version can be deleted, and saved again with other weights.
        models = {tag: model.creation_time for tag, model in self._pins.found.items()}
        return checksums.digest_of(msgspec.to_builtins(manifest), source, env, models)

    def _copy_files(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        for name, path in self._source.files.items():
            (folder / name if path.is_dir() else (folder / name).parent).mkdir(
                parents=True, exist_ok=True
            )
            if not path.is_dir():
                shutil.copyfile(path, folder / name)
                (folder / name).chmod(0o755 if os.access(path, os.X_OK) else 0o644)
        for model in self._pins.found.values():
            place = self._staged / MODELS / model.tag.name / str(model.tag.version)
            checksums.link_files(checksums.files_under(Path(model.path)), place)

    def _notices(self, needs: Needs, env: Environment) -> Iterator[str]:
        yield from dict.fromkeys(env.notices)
        if unused := ", ".join(dict.fromkeys([*self._project.unused, *needs.unused, *env.unused])):
            yield f"These build settings have no effect: {unused}."
        if links := [f"{name} to {place}" for name, place in self._source.links_out.items()]:
            yield f"These link out of the project, and their files are copied: {', '.join(links)}."
        yield from _left_out(self._source, needs)
        used = dict(needs.packages)
        for tag, model in self._pins.found.items():
            for library in model.info.context.framework_versions:
                used[f"{library} (it saved {tag})"] = [PACKAGES.get(library, library)]
        for module, suppliers in used.items() if env.package_names else ():
            if set(map(canonicalize_name, suppliers)).isdisjoint(env.package_names):
                yield f"No requirement supplies {module}. If it is needed, add {suppliers[0]}."


def _secret_values(manifest: Manifest, needs: Needs) -> Iterator[str]:
    values = {each.name: each.value for each in manifest.envs}
    if left_out := [name for name in dict.fromkeys(needs.secrets) if not values[name]]:
        yield (
            f"These values of `envs` look like secrets, and are left out: {', '.join(left_out)}. "
            "Set them where the bundle is served."
        )
    kept = (*values.items(), *manifest.image.variables.items(), *manifest.args.items())
    if names := [name for name, value in kept if credentials.is_secret(name, value)]:
        yield (
            f"These look like secrets, and are in the bundle and its image: {', '.join(names)}. "
            "List a secret's name alone in `envs`, and set it where the bundle is served."
        )


def _left_out(source: Source, needs: Needs) -> Iterator[str]:
    if source.secrets:
        yield (
            f"These look like secrets, and are left out: {', '.join(source.secrets)}. To keep one, "
            "give its whole path in `include`."
        )
    missing = [name for name in needs.files if name not in source.files]
    if imported := [name for name in missing if needs.files[name]]:
        raise ConfigurationError(
            f"The service imports {', '.join(imported)}, which the bundle would lack, so change "
            "`include`, `exclude` or .bentoignore."
        )
    if missing:
        yield f"The service may import these, and they are left out: {', '.join(missing)}."
