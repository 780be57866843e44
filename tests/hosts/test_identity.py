"""A runner of the right name may still be the wrong one."""

from tests.support.triton import DOUBLER, ONE_FLOAT, write_model

REQUEST = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}


def test_another_version_of_a_triton_model_is_refused(servers):
    config = f'backend: "python" {ONE_FLOAT}'
    write_model(servers.folder / "old/m", config)
    write_model(servers.folder / "copy/m", config)
    write_model(servers.folder / "new/m", config, {"2/model.py": DOUBLER.replace("2 *", "3 *")})
    runner = servers.runner("a", runner="m", target="old")
    same = servers.api(runner.address, runner="m", target="copy")
    assert same.post("/v2/models/m/versions/1/infer", REQUEST).json()["outputs"][0]["data"] == [2]

    newer = servers.api(runner.address, runner="m", target="new", ready=False)
    newer.wait_for_log("has version '1' of the model, and this one wants '2'")
    assert newer.get("/readyz").status_code == 503


def test_a_part_of_another_service_is_refused_and_a_service_of_its_own_is_shared(servers):
    source = (servers.folder / "service.py").read_text()
    (servers.folder / "other.py").write_text(source.replace("class Front", "class Other"))
    part = servers.runner("part")
    api = servers.api(part.address, target="other.py", ready=False)
    api.wait_for_log("runs the 'Model' of 'Front', not of 'Other'")
    assert api.get("/readyz").status_code == 503

    shared = servers.runner("shared", target="service:Model")
    api = servers.api(shared.address, target="other.py", env={"SERVER_NAME": "top"})
    assert api.post("/run", {"rows": ["x"]}).json() == ["x shared+top"]
