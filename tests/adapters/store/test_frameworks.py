import importlib
import io
import subprocess
import sys

import numpy as np
import onnx.parser
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import corkserve
from corkserve import exceptions
from corkserve.adapters.store import pickles

pytestmark = pytest.mark.usefixtures("home")
BATCHED = {"batchable": True, "batch_dim": (0, 0)}


def local(model):
    runner = model.to_runner()
    runner.init_local(quiet=True)
    return runner


def graph(rows="N"):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        both (float[{rows}, 2] a, float[{rows}, 2] b)
        => (float[{rows}, 2] sum, float[{rows}, 2] gap) {{
            sum = Add(a, b)
            gap = Sub(a, b)
        }}""")


@pytest.mark.slow
def test_a_torch_runner_evaluates_without_gradients_and_takes_arrays():
    class Net(torch.nn.Module):  # Not importable, as in a training script.
        def forward(self, rows, scale=1.0):
            assert not self.training and torch.is_inference_mode_enabled()
            return rows * scale

    corkserve.pytorch.save_model("net", Net(), signatures={"__call__": BATCHED})
    assert type(corkserve.pytorch.load_model("net")).__name__ == "Net"
    model = corkserve.pytorch.get("net").with_options(partial_kwargs={"__call__": {"scale": 2}})
    runner = local(model)
    for rows in (np.array([[1, 2]]), pd.DataFrame([[1, 2]]), torch.tensor([[1.0, 2.0]])):
        torch.testing.assert_close(runner.run(rows), torch.tensor([[2.0, 4.0]]))
    assert runner.run(rows=torch.tensor([7]), scale=1).dtype == torch.int64
    assert corkserve.pytorch.get("net").info.options == {}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_keeps_weights_and_extra_files():
    layer, rows = torch.nn.Linear(2, 3), torch.ones(4, 2)
    traced = torch.jit.trace(layer, rows)
    saved = corkserve.torchscript.save_model("traced", traced, _extra_files={"note": "hi"})
    extra = {"note": ""}
    corkserve.torchscript.load_model(saved.tag, _extra_files=extra)
    assert extra == {"note": b"hi"}
    torch.testing.assert_close(local(saved).run(rows.numpy()), layer(rows).detach())
    with pytest.raises(TypeError, match=r"corkserve\.torchscript"):
        corkserve.pytorch.save_model("traced", traced)


def test_an_onnx_runner_casts_its_inputs_and_takes_them_by_name():
    saved = corkserve.onnx.save_model("both", graph(), signatures={"run": BATCHED})
    assert isinstance(corkserve.onnx.load_model("both"), onnxruntime.InferenceSession)
    runner = local(saved)
    total, gap = runner.run.run([[5, 6]], b=torch.ones(1, 2, dtype=torch.float64))
    assert (total.tolist(), gap.tolist(), gap.dtype) == ([[6, 7]], [[4, 5]], np.float32)
    with pytest.raises(TypeError, match="takes these inputs: a, b"):
        runner.run.run([[1, 2]], a=[[1, 2]])
    with pytest.raises(exceptions.InvalidArgument, match="'a' must be a tensor"):
        runner.run.run([["x", "y"]], [[1, 2]])


def test_an_onnx_scalar_has_rank_0_however_it_is_given():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        pick (float[] x, int64 i) => (float[2] y) {
            row = Gather(x, i)
            y = Softmax<axis = 0>(row)
        }""")
    run, x = local(corkserve.onnx.save_model("pick", model)).run.run, [[1, 2], [3, 4]]
    for index in (1, [1], np.array(1), torch.tensor([1])):
        assert run(x, index).tolist() == pytest.approx([0.269, 0.731], abs=1e-3)
    with pytest.raises(exceptions.InvalidArgument, match=r"'i' must be .* with one value"):
        run(x, [0, 1])


def test_an_onnx_runner_that_cannot_use_its_gpu_names_the_extra(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # Simulated.
    model = corkserve.onnx.save_model("both", graph()).to_runnable()().model
    assert model.get_providers() == ["CPUExecutionProvider"]
    assert "`onnx-gpu` in place of `onnx`" in caplog.text


def test_onnx_options_reach_the_session():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    saved = corkserve.onnx.save_model("both", graph())
    session = saved.with_options(session_options=options).to_runnable()().model
    assert session.get_session_options().intra_op_num_threads == 3
    with pytest.raises(exceptions.ConfigurationError, match="no provider 'Cuda'"):
        local(saved.with_options(providers=["Cuda"]))
    with pytest.raises(exceptions.ConfigurationError, match="no option 'provider'"):
        saved.with_options(provider=[])


def test_an_onnx_graph_of_one_fixed_row_cannot_be_batchable():
    with pytest.raises(exceptions.ConfigurationError, match="'a' is fixed at 1"):
        corkserve.onnx.save_model("both", graph(1), signatures={"run": BATCHED})
    assert corkserve.models.list() == []


def test_sklearn_predicts_by_default():
    line = make_pipeline(FunctionTransformer(lambda x: np.negative(x)), LinearRegression())
    saved = corkserve.sklearn.save_model("line", line.fit([[0], [1]], [1, 3]))
    assert local(saved).predict.run([[2]]) == pytest.approx([5])
    with pytest.raises(exceptions.NotFound, match=r"saved with corkserve\.sklearn"):
        corkserve.pytorch.get("line")
    with pytest.raises(exceptions.ConfigurationError, match="no such method"):
        corkserve.sklearn.save_model("line", LinearRegression(), signatures={"predict_proba": {}})


@pytest.mark.parametrize("framework", ["pytorch", "torchscript", "onnx", "sklearn"])
def test_the_wrong_kind_of_model_is_refused(framework):
    with pytest.raises(TypeError, match="not a dict"):
        getattr(corkserve, framework).save_model("m", {})


def test_external_modules_travel_with_the_model(tmp_path, monkeypatch):
    (tmp_path / "helpers_of_mine.py").write_text("def triple(x): return 3 * x")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        module = importlib.import_module("helpers_of_mine")
        corkserve.picklable_model.save_model("f", module.triple, external_modules=[module])
        del sys.modules["helpers_of_mine"]
    assert local(corkserve.picklable_model.get("f")).run(2) == 6


def test_a_model_of_another_library_offers_its_files():
    with corkserve.models.create("trees", module="bentoml.fastai") as model:
        pass
    with pytest.raises(exceptions.UnsupportedFeature, match=r"bentoml\.fastai.*\.path"):
        model.to_runner()


def test_a_pickle_that_names_bentoml_gets_corkserve_or_a_clear_error():
    assert pickles.load(io.BytesIO(b"cbentoml.exceptions\nBadInput\n.")) is exceptions.BadInput
    with pytest.raises(exceptions.UnsupportedFeature, match=r"bentoml\.bentos\.Bento"):
        pickles.load(io.BytesIO(b"cbentoml.bentos\nBento\n."))


def test_making_a_runner_imports_no_library_and_reads_no_weights(home):
    corkserve.pytorch.save_model("a", torch.nn.Linear(1, 1))
    corkserve.onnx.save_model("b", graph())
    corkserve.sklearn.save_model("c", LinearRegression())
    for weights in home.rglob("saved_model.*"):
        weights.unlink()
    code = (
        "import corkserve as c, sys; from corkserve.io import Image, PandasDataFrame;"
        "runners = [c.pytorch.get('a').to_runner(), c.onnx.get('b').to_runner(),"
        "           c.sklearn.get('c').to_runner()];"
        "service = c.Service('s', runners=runners);"
        "service.api(Image(), PandasDataFrame(), name='f')(lambda image: 0);"
        "service.__corkserve__.application(); print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"torch", "onnx", "onnxruntime", "sklearn", "numpy", "pandas", "PIL"}
