"""XGBoost's boosters and scikit-learn estimators."""

from __future__ import annotations

from typing import Any

from typing_extensions import Unpack

from corkserve.adapters.store.frameworks import common
from corkserve.adapters.store.model import Model
from corkserve.adapters.store.tags import Tag

OPTIONS = ("partial_kwargs",)
_FILE = "saved_model.ubj"


def save_model(name: Tag | str, model: Any, **options: Unpack[common.SaveOptions]) -> Model:
    """Save a `Booster` or an estimator. The default signature is `predict`, not batchable."""
    xgboost = common.require("xgboost")
    if not isinstance(model, xgboost.Booster | xgboost.XGBModel):
        raise TypeError(f"Expected an XGBoost Booster or estimator, not a {type(model).__name__}.")
    recorded: dict[str, Any] = {"model_class": common.class_name(xgboost, model)}
    if isinstance(model, xgboost.XGBModel):
        recorded["missing"] = model.missing  # It changes predictions, but is not in the file.
    with common.saving("xgboost", name, options, xgboost, model, "predict", **recorded) as saved:
        model.save_model(saved.path_of(_FILE))
    return saved


def get(tag_like: common.ModelLike) -> Model:
    return common.find("xgboost", tag_like)


def load_model(bento_model: common.ModelLike) -> Any:
    """A `Booster` or an estimator, whichever was saved."""
    saved = get(bento_model)
    recorded = saved.info.options
    model = getattr(common.require("xgboost"), recorded.get("model_class") or "Booster")()
    model.load_model(saved.path_of(_FILE))
    if "missing" in recorded:
        model.missing = recorded["missing"]
    return model


class XGBoostRunnable(common.ModelRunnable):
    """Runs a saved model. A `Booster` gets its rows as a `DMatrix`."""

    def __init__(self) -> None:
        super().__init__()
        self._xgboost = common.require("xgboost")

    def _invoke(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and method == "predict" and isinstance(self.model, self._xgboost.Booster):
            args = (self._xgboost.DMatrix(args[0]), *args[1:])
        return super()._invoke(method, args, kwargs)


to_runnable = XGBoostRunnable.for_model
