"""XGBoost and LightGBM. tests/compatibility/test_model_libraries.py has the heavier libraries."""

import numpy as np
import pandas as pd
import pytest

import corkserve
from corkserve.exceptions import ConfigurationError
from tests.compatibility import trained_models as trained

pytestmark = [pytest.mark.usefixtures("home"), pytest.mark.slow]


def test_an_xgboost_estimator_keeps_its_kind_and_its_mark_for_missing_values():
    import xgboost

    class Mine(xgboost.XGBRegressor):
        pass

    rows = np.array([[0.0], [1], [5], [9]] * 5)
    model = Mine(n_estimators=3, missing=5).fit(rows, [0, 0, 100, 0] * 5)
    loaded = corkserve.xgboost.save_model("trees", model).load_model()
    assert type(loaded) is xgboost.XGBRegressor
    assert loaded.predict(rows).tolist() == model.predict(rows).tolist()


def test_an_xgboost_boosters_runner_takes_frames_and_keywords():
    import xgboost

    frame = pd.DataFrame(trained.FEATURES, columns=["a", "b", "c"])
    booster = xgboost.train({}, xgboost.DMatrix(frame, trained.TARGETS), 3)
    runner = corkserve.xgboost.save_model("trees", booster).to_runner()
    runner.init_local(quiet=True)
    expected = booster.predict(xgboost.DMatrix(frame), pred_leaf=True)
    assert runner.predict.run(frame, pred_leaf=True).tolist() == expected.tolist()


def test_a_lightgbm_estimator_is_saved_as_its_booster():
    import lightgbm

    model = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1)
    model.fit(trained.FEATURES, trained.CLASSES)
    loaded = corkserve.lightgbm.save_model("trees", model).load_model()
    assert loaded.predict(trained.ROWS) == pytest.approx(model.predict_proba(trained.ROWS)[:, 1])
    with pytest.raises(ConfigurationError, match=r"'predict_proba'.* no such method"):
        corkserve.lightgbm.save_model("trees", model, signatures={"predict_proba": {}})


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_the_wrong_kind_of_model_is_refused(library):
    with pytest.raises(TypeError, match="not a dict"):
        getattr(corkserve, library).save_model("m", {})
