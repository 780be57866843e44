"""LightGBM's boosters."""

from __future__ import annotations

from typing import Any

from typing_extensions import Unpack

from corkserve.adapters.store.frameworks import common
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.tags import Tag

OPTIONS = ("partial_kwargs",)
_FILE = "saved_model.ubj"  # BentoML's name for it, though it is text.


def save_model(name: Tag | str, model: Any, **options: Unpack[common.SaveOptions]) -> Model:
    """Save a `Booster`, or an estimator's. The default signature is `predict`, not batchable."""
    lightgbm = common.require("lightgbm")
    booster = model.booster_ if isinstance(model, lightgbm.LGBMModel) else model
    if not isinstance(booster, lightgbm.Booster):
        raise TypeError(f"Expected a LightGBM Booster or estimator, not a {type(model).__name__}.")
    with common.saving("lightgbm", name, options, lightgbm, booster, "predict") as saved:
        booster.save_model(saved.path_of(_FILE))
    return saved


def get(tag_like: common.ModelLike) -> Model:
    return common.find("lightgbm", tag_like)


def load_model(bento_model: common.ModelLike) -> Any:
    """A `Booster`. That of a classifier predicts probabilities."""
    return common.require("lightgbm").Booster(model_file=get(bento_model).path_of(_FILE))


to_runnable = common.ModelRunnable.for_model
