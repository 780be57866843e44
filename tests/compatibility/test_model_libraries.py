"""Models of each library predict as they did before saving, whether BentoML or we saved them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import corkserve
from benchmarks.peers import python_of
from corkserve import exceptions
from tests.compatibility import trained_models as trained
from tests.compatibility.test_legacy_store import snapshot
from tests.support.serving import ROOT, serve_source

pytestmark = pytest.mark.full

SETTINGS = {"KERAS_BACKEND": "torch", "MLFLOW_DISABLE_TELEMETRY": "true"}
BATCHABLE = [
    *("xgboost_booster", "lightgbm_classifier", "catboost_classifier", "mlflow_sklearn"),
    "keras_custom_layer",
]
SERVICE = f"""
    import bentoml
    import bentoml.transformers
    from bentoml.io import JSON, NumpyNdarray

    runners = {{
        kind: getattr(bentoml, kind.partition("_")[0]).get(kind).to_runner() for kind in {BATCHABLE}
    }}
    texts = bentoml.transformers.get("transformers_pipeline:latest").to_runner()
    svc = bentoml.Service("all", runners=[*runners.values(), texts])

    @svc.api(NumpyNdarray(), JSON())
    async def predict(rows):
        return {{k: await each.runner_methods[0].async_run(rows) for k, each in runners.items()}}

    @svc.api(JSON(), JSON())
    async def classify(given):
        return await texts.async_run(given)
"""


def run_in(peer, home, *args):
    """Run Python where BentoML, TensorFlow and transformers 4 are."""
    # BentoML asks for the version of `xgboost`, and does not know the build for CPUs by its name.
    (home / "xgboost-3.dist-info").mkdir(exist_ok=True)
    (home / "xgboost-3.dist-info" / "METADATA").write_text("Name: xgboost\nVersion: 3\n")
    env = os.environ | SETTINGS | {"KERAS_BACKEND": "tensorflow", "BENTOML_DO_NOT_TRACK": "True"}
    env |= {"BENTOML_HOME": str(home), "PYTHONPATH": f"{ROOT}:{home}"}
    env["USE_TF"] = "0"  # transformers 4 cannot use Keras 3.
    env.pop("CORKSERVE_HOME", None)
    subprocess.run([python_of(peer), *args], env=env, cwd=home, check=True)


@pytest.fixture(scope="module")
def saved_by_bentoml(tmp_path_factory):
    home = tmp_path_factory.mktemp("bentoml")
    run_in("bentoml-libraries", home, trained.__file__, *trained.KINDS)
    return home


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("BENTOML_HOME", raising=False)
    for name, value in {**SETTINGS, "CORKSERVE_HOME": str(tmp_path / "home")}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def theirs(saved_by_bentoml, monkeypatch):
    monkeypatch.setenv("BENTOML_HOME", str(saved_by_bentoml))
    before = snapshot(saved_by_bentoml / "models")
    yield saved_by_bentoml
    assert snapshot(saved_by_bentoml / "models") == before


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def local(model):
    runner = model.to_runner()
    runner.init_local(quiet=True)
    return runner


@pytest.mark.parametrize("kind", trained.KINDS)
def test_what_we_saved_predicts_the_same(kind):
    expected = trained.KINDS[kind][0](corkserve, kind)
    assert_close(trained.predictions(corkserve, kind), expected)


@pytest.mark.timeout(900)  # The first one installs TensorFlow.
@pytest.mark.parametrize("kind", trained.KINDS)
def test_what_bentoml_saved_predicts_the_same_where_it_lies(kind, theirs):
    assert_close(trained.predictions(corkserve, kind), np.load(theirs / f"{kind}.npy"))


@pytest.mark.parametrize("kind", trained.KINDS)
def test_what_bentoml_exported_predicts_the_same(kind, saved_by_bentoml):
    corkserve.models.import_model(saved_by_bentoml / f"{kind}.bentomodel")
    assert_close(trained.predictions(corkserve, kind), np.load(saved_by_bentoml / f"{kind}.npy"))


def test_callers_get_their_own_rows_from_every_library(theirs, tmp_path):
    with serve_source(SERVICE, tmp_path, env={**SETTINGS, "BENTOML_HOME": str(theirs)}) as server:
        rows = [server.post_later("/predict", [row]) for row in trained.ROWS.tolist()]
        texts = [server.post_later("/classify", [text]) for text in trained.TEXTS]
        for kind in BATCHABLE:
            found = np.concatenate([reply.result().json()[kind] for reply in rows])
            assert_close(found, np.load(theirs / f"{kind}.npy"))
        scores = [reply.result().json()[0]["score"] for reply in texts]
        assert_close(scores, np.load(theirs / "transformers_pipeline.npy"))
        # Enough to travel through shared memory.
        many = server.post("/predict", np.tile(trained.ROWS, (500, 1)).tolist()).json()
        for kind in BATCHABLE:
            assert_close(many[kind][-8:], np.load(theirs / f"{kind}.npy"))


BESIDE_BENTOML = """
import sys, numpy as np, corkserve
from tests.compatibility import trained_models as trained

for kind in sys.argv[1:]:
    found = trained.predictions(corkserve, kind)
    np.testing.assert_allclose(found, np.load(f"{kind}.npy"), atol=1e-5)
    expected = trained.KINDS[kind][0](corkserve, kind)
    assert corkserve.models.get(kind).info.module.startswith("corkserve.")
    np.testing.assert_allclose(trained.predictions(corkserve, kind), expected, atol=1e-5)
corkserve.keras.load_model("keras_custom_layer", "/device:CPU:0")
"""


def test_keras_on_tensorflow_and_transformers_4(saved_by_bentoml, tmp_path):
    home = Path(shutil.copytree(saved_by_bentoml, tmp_path / "copy"))
    kinds = ["keras_custom_layer", "transformers_custom_pipeline", "transformers_tokenizer"]
    run_in("bentoml-libraries", home, "-c", BESIDE_BENTOML, *kinds)


@pytest.mark.timeout(900)
def test_a_model_of_keras_2_loads_with_keras_2_and_says_so_with_3(tmp_path):
    run_in("bentoml-keras2", tmp_path, trained.__file__, "keras_custom_layer")
    run_in("bentoml-keras2", tmp_path, "-c", BESIDE_BENTOML, "keras_custom_layer")
    model = corkserve.models.import_model(tmp_path / "keras_custom_layer.bentomodel")
    with pytest.raises(exceptions.MissingDependencyException, match=r"Keras 2.*tensorflow<2\.16"):
        model.load_model()


def test_a_keras_runner_takes_several_inputs_and_prints_nothing(capsys):
    import keras

    a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
    model = keras.Model([a, b], [a + b, keras.layers.Lambda(lambda x: 2 * x, (1,))(b)])
    corkserve.keras.save_model("pair", model, signatures={"predict": {}, "__call__": {}})
    runner = local(corkserve.keras.get("pair"))
    for result in (
        runner.predict.run([[1]], pd.DataFrame([[2]])),
        runner.predict.run({"a": [[1]], "b": [[2]]}),
        runner.run(np.array([[1.0]]), np.array([[2.0]])),
    ):
        assert isinstance(result, tuple) and [each.tolist() for each in result] == [[[3]], [[4]]]
    assert capsys.readouterr().out == ""
    assert corkserve.keras.load_model("pair", device_name="/device:CPU:0").name == model.name


def test_a_batchable_keras_model_keeps_its_own_predict():
    import keras

    class Rounded(keras.Sequential):
        def predict(self, rows):
            return super().predict(rows, verbose=0).round()

    model = Rounded([keras.Input((1,)), keras.layers.Identity()])
    options = {"custom_objects": {"Rounded": Rounded}, **trained.batched()}
    saved = corkserve.keras.save_model("rounded", model, **options)
    assert local(saved).predict.run([[1.2]]).tolist() == [[1]]


def test_keras_with_no_back_end_names_the_choices():
    code = "import corkserve; corkserve.keras.save_model('m', None)"
    env = os.environ | {"KERAS_BACKEND": "tensorflow"}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "`pip install tensorflow`, or set KERAS_BACKEND" in result.stderr


def test_a_catboost_runner_takes_categories(monkeypatch):
    import catboost

    monkeypatch.setenv("BENTOML_NUM_THREAD", "1")
    frame = pd.DataFrame({"colour": ["red", "white"] * 5, "year": range(10)})
    model = catboost.CatBoostRegressor(
        5, cat_features=["colour"], silent=True, allow_writing_files=False
    ).fit(frame, [0, 1] * 5)
    runner = local(corkserve.catboost.save_model("wine", model))
    assert_close(runner.predict.run(frame), model.predict(frame))
    assert type(corkserve.catboost.load_model("wine")) is catboost.CatBoostRegressor


def test_mlflow_imports_from_a_run_and_from_the_registry(tmp_path, monkeypatch):
    import mlflow

    class Scale(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return 2 * model_input

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    with mlflow.start_run() as run:
        mlflow.pyfunc.log_model(
            name="m", python_model=Scale(), pip_requirements=[], registered_model_name="scale"
        )
    for uri in (f"runs:/{run.info.run_id}/m", "models:/scale/1"):
        saved = corkserve.mlflow.import_model("scale", uri)
        assert sorted(os.listdir(saved.path)) == ["mlflow_model", "model.yaml"]
        assert local(saved).predict.run(np.array([2])).tolist() == [4]


def test_mlflow_refuses_what_it_could_not_serve(tmp_path):
    (folder := tmp_path / "model").mkdir()
    with pytest.raises(exceptions.InvalidArgument, match="not an MLflow model"):
        corkserve.mlflow.import_model("m", folder)
    (folder / "MLmodel").write_text("flavors: {other: {}}")
    with pytest.raises(exceptions.InvalidArgument, match="no python_function"):
        corkserve.mlflow.import_model("m", folder)
    with pytest.raises(exceptions.ConfigurationError, match="no such method"):
        corkserve.mlflow.import_model("m", folder, signatures={"predict_proba": {}})
    assert corkserve.models.list() == []


def test_a_pipelines_row_is_the_same_alone_and_in_a_batch():
    import transformers

    model, tokenizer = trained.bert("BertForMaskedLM"), trained.tokenizer()
    pipeline = transformers.pipeline("fill-mask", model, tokenizer=tokenizer)
    saved = corkserve.transformers.save_model(
        "mask", pipeline=pipeline, **trained.batched("__call__")
    )
    runner = local(saved.with_options(kwargs={"top_k": 2}))
    both = runner.run(["good [MASK]", "[MASK] wine"])
    assert runner.run(["good [MASK]"]) == both[:1] and len(both[0]) == 2


def test_a_class_that_transformers_dropped_names_the_release_that_has_it(saved_by_bentoml):
    model = corkserve.models.import_model(saved_by_bentoml / "transformers_pipeline.bentomodel")
    dropped = b"ctransformers.pipelines.text2text_generation\nSummarizationPipeline\n."
    Path(model.path_of("pipeline.v2.pkl")).write_bytes(dropped)
    with pytest.raises(exceptions.MissingDependencyException, match=r"Summariz.*transformers==4"):
        model.load_model()


def test_a_folder_is_imported_again_only_if_it_has_changed(tmp_path):
    folder = tmp_path / "trained"
    trained.bert().save_pretrained(folder)
    first = corkserve.transformers.import_model("bert", folder)
    assert corkserve.transformers.import_model("bert", folder) == first
    trained.bert().save_pretrained(folder)
    assert corkserve.transformers.import_model("bert", folder) != first
    (folder / "config.json").unlink()
    with pytest.raises(exceptions.InvalidArgument, match="not a Transformers model"):
        corkserve.transformers.import_model("other", folder)


OWN_CODE = """
import transformers

class Mine(transformers.BertModel):
    def forward(self, text):
        return text.upper()
"""
SAVE_OWN_CODE = """
import corkserve, transformers
model = transformers.AutoModel.from_pretrained("source", trust_remote_code=True)
corkserve.transformers.save_model("saved", model)
"""


def test_a_model_with_code_of_its_own_loads_in_another_process(tmp_path, monkeypatch):
    model = trained.bert("BertModel")
    model.config.auto_map = {"AutoModel": "mine.Mine"}
    model.save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "mine.py").write_text(OWN_CODE)
    env = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "theirs"), "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", SAVE_OWN_CODE], env=env, cwd=tmp_path, check=True)
    corkserve.transformers.import_model("imported", tmp_path / "source", trust_remote_code=True)
    shutil.rmtree(tmp_path / "source")
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "ours")
    )
    for name in ("saved", "imported"):
        saved = corkserve.transformers.get(name).with_options(kwargs={"trust_remote_code": True})
        assert local(saved).run("cork") == "CORK"


def test_a_model_is_imported_from_the_hub_once():
    source = "sentence-transformers/all-MiniLM-L6-v2"
    saved = corkserve.transformers.import_model("mini", source, sync_with_hub_version=True)
    files = [path for path in Path(saved.path).rglob("*") if path.is_file()]
    assert not any(path.is_symlink() for path in files)
    assert len(saved.tag.version) == 40
    assert corkserve.transformers.import_model("mini", source) == saved
    width = json.loads(Path(saved.path_of("config.json")).read_text())["hidden_size"]
    assert local(saved).run(trained.token_ids()).last_hidden_state.shape == (1, 4, width)


@pytest.mark.parametrize("library", ["catboost", "keras", "transformers"])
def test_the_wrong_kind_of_model_is_refused(library):
    with pytest.raises(TypeError, match="not a dict"):
        getattr(corkserve, library).save_model("m", {})
