import runpy

from tests.support.serving import ROOT, serve


def test_the_saved_graph_names_flowers(tmp_path, monkeypatch):
    monkeypatch.setenv("CORKSERVE_HOME", str(tmp_path))
    runpy.run_path(ROOT / "examples/onnx/save.py")
    # A relative home is read from where the command is run, and not from the service's folder.
    with serve(str(ROOT / "examples/onnx"), tmp_path, env={"CORKSERVE_HOME": "."}) as server:
        flowers = [[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]]
        assert server.post("/classify", flowers).json() == ["setosa", "virginica"]
        assert server.post("/classify", [[1, 2]]).status_code == 400
