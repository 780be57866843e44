"""MLflow's models, of any library, through their `python_function` flavour."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from typing_extensions import Unpack

from corkserve.adapters.store.frameworks import common
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.tags import Tag
from corkserve.exceptions import InvalidArgument

OPTIONS = ("partial_kwargs",)
_FOLDER = "mlflow_model"


def import_model(
    name: Tag | str, model_uri: str | os.PathLike[str], **options: Unpack[common.SaveOptions]
) -> Model:
    """Copy a model from a folder or an MLflow URI. Its one signature is `predict`."""
    mlflow, uri = common.require("mlflow"), os.fspath(model_uri)
    loaded = SimpleNamespace(predict=lambda: None)  # What `load_model` will give has only this.
    with common.saving("mlflow", name, options, mlflow, loaded, "predict") as saved:
        download = Path(saved.path_of("download"))
        download.mkdir()
        # Depending on the URI, the model is `download` itself or a folder in it.
        folder = Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(download)))
        if not (folder / "MLmodel").is_file():
            raise InvalidArgument(f"{uri} is not an MLflow model. Give the folder with MLmodel.")
        if "python_function" not in mlflow.models.Model.load(str(folder)).flavors:
            raise InvalidArgument(f"{uri} cannot be served: it has no python_function flavor.")
        folder.rename(saved.path_of(_FOLDER))
        shutil.rmtree(download, ignore_errors=True)
    return saved


def get(tag_like: common.ModelLike) -> Model:
    return common.find("mlflow", tag_like)


def load_model(bento_model: common.ModelLike) -> Any:
    """An `mlflow.pyfunc.PyFuncModel`."""
    return common.require("mlflow").pyfunc.load_model(get(bento_model).path_of(_FOLDER))


to_runnable = common.ModelRunnable.for_model
