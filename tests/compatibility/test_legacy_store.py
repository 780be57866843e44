"""A store that real BentoML wrote is read, served from, and left as it was."""

import os
import subprocess
import textwrap

import numpy as np
import pytest

import corkserve
from benchmarks.peers import python_of
from tests.support.serving import serve_source

pytestmark = pytest.mark.full

SAVE = """
    import pathlib, bentoml, onnx.parser, torch
    from bentoml.exceptions import BadInput
    from sklearn.linear_model import LinearRegression

    def batched(method):
        return {method: {"batchable": True, "batch_dim": (0, 0)}}

    class Double(torch.nn.Module):
        def forward(self, rows):
            return 2 * rows

    def double(rows):
        if not len(rows):
            raise BadInput(bentoml.Tag("no", "rows").name)
        return 2 * rows

    graph = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
        double_it (float[N, 1] x) => (float[N, 1] y) { y = Add(x, x) }''')
    line = LinearRegression().fit([[0], [1]], [[0], [2]])
    traced = torch.jit.trace(Double(), torch.ones(1, 1))
    bentoml.pytorch.save_model("pytorch", Double(), signatures=batched("__call__"))
    bentoml.torchscript.save_model("torchscript", traced, signatures=batched("__call__"))
    bentoml.onnx.save_model("onnx", graph, signatures=batched("run"))
    bentoml.sklearn.save_model("sklearn", line, signatures=batched("predict"))
    bentoml.picklable_model.save_model("picklable_model", double, signatures=batched("__call__"))
    for version in ("z", "a"):
        with bentoml.models.create(
            f"files:{version}",
            labels={"stage": "prod"},
            metadata={"score": 0.5},
            custom_objects={"parent": bentoml.Tag("other", "v1")},
        ) as model:
            pathlib.Path(model.path_of("note.txt")).write_text(version)
"""
SERVICE = """
    import corkserve as bentoml
    from corkserve.io import JSON

    names = ["pytorch", "torchscript", "onnx", "sklearn", "picklable_model"]
    runners = {name: getattr(bentoml, name).get(f"{name}:latest").to_runner() for name in names}
    svc = bentoml.Service("all", runners=list(runners.values()))

    @svc.api(bentoml.io.NumpyNdarray(), JSON())
    def double(rows):
        return {name: each.runner_methods[0].run(rows) for name, each in runners.items()}
"""


def snapshot(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


@pytest.fixture(scope="module")
def their_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("bentoml")
    env = os.environ | {"BENTOML_HOME": str(home), "BENTOML_DO_NOT_TRACK": "True"}
    subprocess.run([python_of("bentoml"), "-c", textwrap.dedent(SAVE)], env=env, check=True)
    return home


@pytest.fixture(autouse=True)
def unchanged(their_home, monkeypatch):
    monkeypatch.setenv("BENTOML_HOME", str(their_home))
    monkeypatch.delenv("CORKSERVE_HOME", raising=False)
    before = snapshot(their_home / "models")
    yield
    assert snapshot(their_home / "models") == before


def test_files_and_what_was_said_of_them():
    model = corkserve.models.get("files:latest")
    assert (model.tag.version, model.info.labels, model.info.metadata) == (
        "a",
        {"stage": "prod"},
        {"score": 0.5},
    )
    assert model.custom_objects == {"parent": corkserve.Tag("other", "v1")}
    assert os.listdir(model.path).count("note.txt") == 1
    assert len(corkserve.models.list()) == 7


def test_a_pickled_function_that_uses_bentoml_uses_corkserve():
    with pytest.raises(corkserve.exceptions.BadInput, match="no"):
        corkserve.picklable_model.load_model("picklable_model")([])


def test_saving_and_deleting_leave_it_alone():
    ours = corkserve.picklable_model.save_model("files", abs)
    assert corkserve.models.get("files") == ours
    corkserve.models.delete("files")
    with pytest.raises(corkserve.exceptions.CorkserveException, match="never changes"):
        corkserve.models.delete("files")


def test_every_library_is_served_with_its_saved_signature(their_home, tmp_path):
    with serve_source(SERVICE, tmp_path, env={"BENTOML_HOME": str(their_home)}) as server:
        results = server.post("/double", [[1], [3]]).json()
        assert len(results) == 5
        for name, rows in results.items():
            np.testing.assert_allclose(rows, [[2], [6]])
            server.wait_for_metric("bentoml_runner_adaptive_batch_size_count", 1, runner_name=name)
