"""Imports a service, and learns from it what its bundle needs."""

from __future__ import annotations

import contextlib
import importlib.metadata
import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from corkserve.adapters.store import catalog
from corkserve.adapters.store.references import BentoModel, HuggingFaceModel
from corkserve.bundles import credentials
from corkserve.bundles.manifest import HubModel, Variable
from corkserve.bundles.needs import ModelNeeds, Needs
from corkserve.bundles.scanning import Uses, scan
from corkserve.configuration.resolve import resolve
from corkserve.configuration.settings import ServerSettings
from corkserve.exceptions import CorkserveException, ImportServiceError
from corkserve.framework.application import Application
from corkserve.framework.startup.serve_options import Target
from corkserve.framework.startup.targets import Location, hugging_face_model, load_target, locate
from corkserve.images import Image

_CAPITALS = re.compile(r"([A-Z]*)([A-Z])(?=[a-z0-9])")


def main() -> None:
    target, folder, result = sys.argv[1:]
    found: Needs | str
    try:
        with tags_asked_for() as asked:
            application = load_target(target, Path(folder))
        application.check_routes()
        found = _needs_of(application, Target(target, Path(folder)), asked)
    except CorkserveException as error:
        found = str(error)
    Path(result).write_bytes(msgspec.json.encode(found))
    sys.stdout.flush()
    os._exit(0)  # A thread that the import started must not hold up the build.


@contextlib.contextmanager
def tags_asked_for() -> Iterator[list[str]]:
    """Gathers the tag of each saved model that the block opens."""
    tags: list[str] = []
    catalog.observers.append(observer := lambda tag: tags.append(str(tag)))
    try:
        yield tags
    finally:
        catalog.observers.remove(observer)


def models_of(
    application: Application, target: Target, asked: list[str]
) -> tuple[ModelNeeds, Uses]:
    """For a target that this process has loaded, and that asked for those tags meanwhile."""
    location, classes = locate(*target), _classes(application)
    members = [inspect.getattr_static(each, name, None) for each in classes for name in dir(each)]
    declared = [str(each.tag) for each in members if isinstance(each, BentoModel)]
    with _inside(location.folder):
        uses = scan(target.working_dir, _entry_files(location))
        hub = [*_hub_models(classes, members)]
    unpinned = [
        f"{place} loads {model} from the Hub at its newest commit. To pin it, make it a "
        "HuggingFaceModel of the class."
        for model, place in uses.hub_models.items()
    ]
    if not (asked or declared):  # Otherwise it is most likely one of those.
        unpinned += (
            f"{place} loads a model whose tag is known only as it runs. List it under `models` in "
            "the build settings."
            for place in uses.computed_tags
        )
    return ModelNeeds([*dict.fromkeys([*asked, *declared])], uses.saved_models, hub, unpinned), uses


def _needs_of(application: Application, target: Target, asked: list[str]) -> Needs:
    location, checkpoint = locate(*target), hugging_face_model(target.name)
    classes, (models, uses) = _classes(application), models_of(application, target, asked)
    definitions = [each.__corkserve__ for each in classes if hasattr(each, "__corkserve__")]
    entry = getattr(application.entry.factory, "__corkserve__", None)
    server = _listening_settings(application)
    is_at_top = location.folder == target.working_dir
    in_module = f"{location.module}:{location.attribute}".rstrip(":")
    name = os.path.basename(checkpoint.rstrip("/")) if checkpoint else application.shown_name
    envs = [variable for each in definitions for variable in _variables(each)]
    # The code has read these from this machine, and will read them again where it is served.
    read = (each for each in envs if each.value == os.environ.get(each.name))
    secrets = [each for each in read if credentials.is_secret(each.name, each.value)]
    for each in secrets:
        each.value = ""
    return Needs(
        name=_bundle_name(name, is_class=not location.is_adapter),
        target=in_module if is_at_top and not location.is_adapter else target.name,
        is_named_after_folder=is_at_top and location.is_adapter and not checkpoint,
        port=server.http.port or 3000,
        description=application.description or "",
        image=_image_of(entry),
        labels={str(k): str(v) for k, v in (getattr(entry, "labels", None) or {}).items()},
        envs=envs,
        secrets=[each.name for each in secrets],
        extras=[*_extras(classes, location), *["grpc"] * (server.grpc_port is not None)],
        models=models,
        packages=_packages(uses.modules),
        files=uses.files,
        unused=[
            f"image of {each.name}" for each in definitions if each.image and each is not entry
        ],
    )


def _listening_settings(application: Application) -> ServerSettings:
    """Only from the code, and only the ports: other settings may name secrets that are not here."""
    entry, *_ = application.declared()
    http = entry.code.get("http")
    ports = {"grpc_port": entry.code.get("grpc_port")}
    ports["http"] = {"port": http["port"]} if isinstance(http, Mapping) and "port" in http else None
    code = {key: value for key, value in ports.items() if value is not None}
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("CORKSERVE_", "BENTOML_"))}
    return resolve([replace(entry, code=code)], environ=environ).settings.server


def _entry_files(location: Location) -> list[Path]:
    if not location.is_adapter:
        return [Path(sys.modules[location.module].__file__ or "")]
    patterns = {"inferless": ["app.py"], "triton": ["*/model.py", "*/*/model.py"]}
    found = patterns.get(location.module.split(".")[2], ())
    return [path for pattern in found for path in location.folder.glob(pattern)]


def _classes(application: Application) -> list[type]:
    return [each.factory for each in application.runners if isinstance(each.factory, type)]


@contextlib.contextmanager
def _inside(folder: Path) -> Iterator[None]:
    started_in = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(started_in)


def _bundle_name(name: str, is_class: bool) -> str:
    """`IrisClassifier` is `iris_classifier`, as in BentoML, so that users' scripts find it."""
    if is_class:
        name = _CAPITALS.sub(lambda m: f"_{m[1]}_{m[2]}" if m[1] else f"_{m[2]}", name)
    return re.sub(r"[^a-z0-9._-]+", "_", name.lower())[:63].strip("._-") or "service"


def _image_of(definition: Any) -> Image | None:
    image = getattr(definition, "image", None)
    if not isinstance(image, Image | None):
        raise ImportServiceError(f"image= of {definition.name} must be a corkserve.images.Image.")
    if image:
        image.python_version = str(image.python_version or "")
        image.base_image = image.base_image or ""
    return image


def _variables(definition: Any) -> Iterator[Variable]:
    for each in definition.envs:
        value = each.get("value")
        written = {**each, "value": "" if value is None else str(value)}
        try:
            yield msgspec.convert(written, Variable)
        except msgspec.ValidationError:
            raise ImportServiceError(
                f"{each['name']!r} in envs of {definition.name} cannot go in an image, so name it "
                "with letters, digits and underscores, and give it the stage all, build or runtime."
            ) from None


def _checkpoint_classes(classes: list[type]) -> list[Any]:
    services = sys.modules.get("corkserve.adapters.huggingface.services")
    return [each for each in classes if services and issubclass(each, services._Service)]


def _hub_models(classes: list[type], members: list[Any]) -> Iterator[HubModel]:
    for each in members:
        if isinstance(each, HuggingFaceModel):
            include, exclude = _patterns(each.include), _patterns(each.exclude)
            yield HubModel(each.model_id, each.revision, "", each.endpoint, include, exclude)
    for each in _checkpoint_classes(classes):
        if each.model_id and not os.path.isdir(os.path.expanduser(each.model_id)):
            yield HubModel(each.model_id, each.revision or "main", is_checkpoint=True)


def _patterns(given: Sequence[str] | None) -> list[str] | None:
    return [given] if isinstance(given, str) else None if given is None else list(given)


def _extras(classes: list[type], location: Location) -> Iterator[str]:
    if _checkpoint_classes(classes):
        yield "huggingface"
    if location.is_adapter and ".triton." in location.module:
        yield "triton"
        for extra, pattern in (("onnx", "*.onnx"), ("torch", "*.pt")):
            if any(any(location.folder.glob(f"{above}*/{pattern}")) for above in ("", "*/")):
                yield extra


def _packages(modules: dict[str, str]) -> dict[str, list[str]]:
    ours = ("bentoml", "corkserve", "_bentoml_sdk", "_bentoml_impl")
    names = [name for name in modules if name not in (*ours, *sys.stdlib_module_names)]
    suppliers = importlib.metadata.packages_distributions() if names else {}
    return {f"{name} ({modules[name]})": suppliers[name] for name in names if name in suppliers}
