"""Transformers' pipelines, and what has `from_pretrained`: models, tokenizers and processors.

The folder is the library's own, with one more file: a pickle of the class that loads it.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from corkserve.adapters.store import folders, pickles
from corkserve.adapters.store.frameworks import common
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.tags import Tag
from corkserve.exceptions import InvalidArgument, MissingDependencyException, NotFound
from corkserve.runners.hardware import allowed_gpus
from corkserve.runners.libraries import TORCH_TENSOR, is_instance

OPTIONS = ("kwargs", "partial_kwargs")
_PIPELINE_CLASS, _PRETRAINED_CLASS = "pipeline.v2.pkl", "pretrained.v2.pkl"
# The default signatures are those of these that a model, a tokenizer or a processor has.
_METHODS = (
    *("__call__", "forward", "generate", "preprocess"),
    *("tokenize", "encode", "pad", "decode", "batch_decode"),
)
# Many repositories have their weights in each of these forms too.
_OTHER_WEIGHTS = ("*.bin", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.ot", "*.tflite", "*/*")


def save_model(
    name: Tag | str,
    pretrained_or_pipeline: Any = None,
    pipeline: Any = None,  # BentoML's earlier name for the same.
    task_name: str | None = None,
    task_definition: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Model:
    """Save a pipeline, a model, a tokenizer or a processor. No default signature is batchable.

    Keywords other than those of every `save_model` go to `save_pretrained`.
    """
    transformers, options = common.require("transformers"), _take_save_options(keywords)
    model = pretrained_or_pipeline if pipeline is None else pipeline
    if not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"Expected a pipeline or a pretrained object, not a {type(model).__name__}."
        )
    cls, methods, class_file, recorded = type(model), [*_METHODS], _PRETRAINED_CLASS, {}
    # A class from a repository's own code cannot be imported, but its code is saved with it.
    if cls.__module__.startswith("transformers_modules.") and getattr(cls, "_auto_class", None):
        cls = getattr(transformers, cls._auto_class)
    if isinstance(model, transformers.Pipeline):
        methods, class_file = ["__call__"], _PIPELINE_CLASS
        loaders = (task_definition or {}).get("pt") or ()
        loaders = loaders if isinstance(loaders, tuple | list) else [loaders]
        names = [getattr(each, "__name__", each) for each in loaders]
        # A pipeline that was made from its class has no task.
        recorded = {"task": task_name or model.task or cls.__name__, "pt": names}
    with common.saving(
        "transformers", name, options, transformers, model, *methods, **recorded
    ) as saved:
        model.save_pretrained(saved.path, **keywords)
        pickles.write(cls, saved.path_of(class_file))
    return saved


def import_model(
    name: Tag | str,
    model_name_or_path: str | os.PathLike[str],
    *,
    revision: str = "main",
    clone_repository: bool = False,
    sync_with_hub_version: bool = False,
    **keywords: Any,
) -> Model:
    """Copy a model from a folder or the Hugging Face Hub, without loading it.

    If `name` is a copy of the same source already, that is returned.
    """
    transformers, options = common.require("transformers"), _take_save_options(keywords)
    tag, folder = Tag.from_taglike(name), Path(model_name_or_path)
    if folder.is_dir():  # Training again in the same folder makes another source.
        revision = str(max((path.stat().st_mtime_ns for path in folder.iterdir()), default=0))
    source = f"{model_name_or_path}@{revision}"
    with contextlib.suppress(NotFound):
        if (earlier := get(tag)).info.options.get("source") == source:
            return earlier
        if earlier.info.module.startswith("bentoml."):  # BentoML records no source.
            return earlier
    if not folder.is_dir():
        folder = _download(str(model_name_or_path), revision, clone_repository, keywords)
        tag = Tag(tag.name, folder.name) if sync_with_hub_version else tag
    cls = _model_class(transformers, folder)
    # A class such as `AutoModel` has none of the methods of what it loads.
    methods = cls if hasattr(cls, "forward") else transformers.PreTrainedModel
    with common.saving(
        "transformers", tag, options, transformers, methods, *_METHODS, source=source
    ) as saved:
        folders.copy_into(Path(saved.path), folder)
        pickles.write(cls, saved.path_of(_PRETRAINED_CLASS))
    return saved


def _take_save_options(keywords: dict[str, Any]) -> common.SaveOptions:
    names = common.SaveOptions.__optional_keys__ & keywords.keys()
    return cast(common.SaveOptions, {name: keywords.pop(name) for name in names})


def _download(repository: str, revision: str, is_whole: bool, keywords: dict[str, Any]) -> Path:
    download = common.require("huggingface_hub").snapshot_download
    # The others are for loading, such as `trust_remote_code`, and nothing is loaded.
    known = inspect.signature(download).parameters
    keywords = {name: value for name, value in keywords.items() if name in known}
    keywords["revision"] = revision
    skipped = None if is_whole else list(_OTHER_WEIGHTS)
    folder = Path(download(repository, **{"ignore_patterns": skipped, **keywords}))
    if not is_whole and not any(folder.glob("*.safetensors")):
        download(repository, **{**keywords, "allow_patterns": "pytorch_model*.bin"})
    return folder


def _model_class(transformers: Any, folder: Path) -> Any:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"{folder} is not a Transformers model: {error}.") from None
    own_code = [name for name in config.get("auto_map", ()) if name.startswith("AutoModel")]
    names = (*own_code, *(config.get("architectures") or ()), "AutoModel")
    return next(getattr(transformers, name) for name in names if hasattr(transformers, name))


def get(tag_like: common.ModelLike) -> Model:
    return common.find("transformers", tag_like)


def load_model(bento_model: common.ModelLike, *args: Any, **kwargs: Any) -> Any:
    """What was saved. The arguments go to `from_pretrained` or to `transformers.pipeline`."""
    saved, transformers = get(bento_model), common.require("transformers")
    recorded = saved.info.options
    kwargs = (recorded.get("kwargs") or {}) | kwargs
    if cls := _saved_class(saved, _PRETRAINED_CLASS):
        return cls.from_pretrained(saved.path, *args, **kwargs)
    if cls := _saved_class(saved, _PIPELINE_CLASS):  # BentoML's first format has none.
        kwargs = {"pipeline_class": cls} | kwargs
        registry = common.require("transformers.pipelines").PIPELINE_REGISTRY
        try:
            registry.check_task(recorded["task"])
        except KeyError:
            loaders = tuple(getattr(transformers, name) for name in recorded["pt"])
            registry.register_pipeline(recorded["task"], cls, pt_model=loaders)
    return transformers.pipeline(recorded["task"], saved.path, *args, **kwargs)


class _Unpickler(pickles.Unpickler):
    """Finds the library's classes by their public names, since releases move them."""

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("transformers."):
            return super().find_class(module, name)
        try:
            return super().find_class(module, name)
        except (ModuleNotFoundError, AttributeError):
            return getattr(common.require("transformers"), name)


def _saved_class(saved: Model, file_name: str) -> Any:
    if not os.path.exists(saved.path_of(file_name)):
        return None
    with open(saved.path_of(file_name), "rb") as file:
        try:
            return _Unpickler(file).load()
        except AttributeError as error:
            version = saved.info.context.framework_versions.get("transformers")
            raise MissingDependencyException(
                f"{saved.tag} needs a class that is not here ({error}). Run `pip install "
                f"transformers=={version}`, which it was saved with."
            ) from None


class TransformersRunnable(common.ModelRunnable):
    """Runs what was saved, a model without gradients, on the GPU if the worker has one."""

    SUPPORTED_RESOURCES = ("nvidia.com/gpu", "cpu")

    def __init__(self) -> None:
        device = "cuda" if allowed_gpus(os.environ) else "cpu"
        self._task = self.saved.info.options.get("task")
        given = self.saved.info.options.get("kwargs") or {}
        is_placed = bool(given.keys() & {"device", "device_map"})
        placing = {"device": device} if self._task and not is_placed else {}
        self.model = load_model(self.saved, **placing)
        self._is_module = is_instance(self.model, ("torch.nn", "Module"))
        if self._is_module and not is_placed:
            self.model.to(device)

    def _invoke(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_module:
            with common.require("torch").inference_mode():
                placed = {name: self._place(value) for name, value in kwargs.items()}
                return super()._invoke(method, tuple(map(self._place, args)), placed)
        result = super()._invoke(method, args, kwargs)
        is_batch = self._task and self.saved.info.signatures[method].batchable
        if is_batch and args and isinstance(args[0], list) and len(args[0]) == 1:
            # Some pipelines answer a list of one as they would answer its item.
            return result if isinstance(result, list) and self._task != "fill-mask" else [result]
        return result

    def _place(self, value: Any) -> Any:
        return value.to(self.model.device) if is_instance(value, TORCH_TENSOR) else value


to_runnable = TransformersRunnable.for_model
