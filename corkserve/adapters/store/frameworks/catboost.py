"""CatBoost's models."""

from __future__ import annotations

from typing import Any

from typing_extensions import Unpack

from corkserve.adapters.store.frameworks import common
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.tags import Tag
from corkserve.configuration.environment import variable

OPTIONS = ("partial_kwargs",)
_FILE = "saved_model.cbm"


def save_model(name: Tag | str, model: Any, **options: Unpack[common.SaveOptions]) -> Model:
    """Save a model. The default signature is `predict`, not batchable."""
    catboost = common.require("catboost")
    if not isinstance(model, catboost.CatBoost):
        raise TypeError(f"Expected a CatBoost model, not a {type(model).__name__}.")
    recorded = {"training_class_name": common.class_name(catboost, model)}
    with common.saving("catboost", name, options, catboost, model, "predict", **recorded) as saved:
        model.save_model(saved.path_of(_FILE))
    return saved


def get(tag_like: common.ModelLike) -> Model:
    return common.find("catboost", tag_like)


def load_model(bento_model: common.ModelLike) -> Any:
    saved = get(bento_model)
    model = getattr(common.require("catboost"), saved.info.options["training_class_name"])()
    return model.load_model(saved.path_of(_FILE))


class CatBoostRunnable(common.ModelRunnable):
    """Runs a saved model on the worker's share of the CPUs. CatBoost would take them all."""

    def __init__(self) -> None:
        super().__init__()
        self._threads = {"thread_count": int(variable("NUM_THREAD") or -1)}

    def _invoke(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        threads = self._threads if method.startswith("predict") else {}
        return super()._invoke(method, args, threads | kwargs)


to_runnable = CatBoostRunnable.for_model
