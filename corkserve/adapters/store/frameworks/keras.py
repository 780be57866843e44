"""Keras's models, on whichever back end it is set to use."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from typing_extensions import Unpack

from corkserve.adapters.store.frameworks import common
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.tags import Tag
from corkserve.exceptions import MissingDependencyException

OPTIONS = ("partial_kwargs",)
_FILE = "saved_model.keras"


def save_model(
    name: Tag | str,
    model: Any,
    *,
    include_optimizer: bool = False,  # BentoML's. A .keras file always has the optimizer.
    **options: Unpack[common.SaveOptions],
) -> Model:
    """Save a model. The default signature is `predict`, not batchable."""
    keras = _keras()
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a keras.Model, not a {type(model).__name__}.")
    with common.saving("keras", name, options, keras, model, "predict") as saved:
        model.save(saved.path_of(_FILE))
    return saved


def get(tag_like: common.ModelLike) -> Model:
    return common.find("keras", tag_like)


def load_model(bento_model: common.ModelLike, device_name: str | None = None) -> Any:
    """`device_name` is such as "/device:GPU:0". The model's `custom_objects` go to Keras."""
    saved, keras = get(bento_model), _keras()
    path = saved.path_of(_FILE) if saved.info.module.startswith("corkserve.") else saved.path
    is_saved_model = os.path.exists(saved.path_of("saved_model.pb"))
    if is_saved_model and not keras.__version__.startswith("2."):
        raise MissingDependencyException(
            f"{saved.tag} was saved with Keras 2, whose format Keras {keras.__version__} cannot "
            "read. Run `pip install 'tensorflow<2.16'`, or save the model again."
        )
    # A store is trusted, so Lambda layers load. Older releases have neither rule nor keyword.
    options = {} if is_saved_model else {"safe_mode": False}
    with _on_device(keras, device_name):
        return keras.models.load_model(path, custom_objects=saved.custom_objects, **options)


def _keras() -> Any:
    try:
        return common.require("keras")
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        raise MissingDependencyException(
            "Keras needs a back end. Run `pip install tensorflow`, or set KERAS_BACKEND to torch "
            "or jax."
        ) from None


def _on_device(keras: Any, name: str | None) -> Any:
    if name is None:
        return contextlib.nullcontext()
    if keras.backend.backend() == "tensorflow":
        return common.require("tensorflow").device(name)
    return keras.device(name.removeprefix("/device:").lower())


class KerasRunnable(common.ModelRunnable):
    """Runs a saved model. Each argument is one of its inputs, and several outputs are a tuple."""

    SUPPORTED_RESOURCES = ("nvidia.com/gpu", "cpu")

    def __init__(self) -> None:
        super().__init__()
        self._has_own_predict = type(self.model).predict is not _keras().Model.predict

    def _invoke(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if method == "predict" and not self._has_own_predict:
            if self.saved.info.signatures[method].batchable and not kwargs:
                method = "predict_on_batch"  # `predict` would cut the batch up again.
            else:
                kwargs = {"verbose": 0} | kwargs
        inputs = tuple(map(_to_arrays, args))
        result = super()._invoke(method, inputs if len(inputs) < 2 else (inputs,), kwargs)
        if isinstance(result, list | tuple):
            return tuple(map(_to_arrays, result))
        return _to_arrays(result)


def _to_arrays(value: Any) -> Any:
    from corkserve.framework.codecs.tensors import as_numpy

    if isinstance(value, dict):
        return {name: _to_arrays(each) for name, each in value.items()}
    array = as_numpy(value)
    return array.astype(object) if array.dtype.kind == "U" else array  # As Keras takes text.


to_runnable = KerasRunnable.for_model
