"""bench and tune on models that were written for other servers."""

import json
import subprocess
import sys

import pytest

from tests.support.serving import PATIENCE_S, serve

TRITON = {
    "models/double/config.pbtxt": """
backend: "python"
max_batch_size: 4
input [{name: "x", data_type: TYPE_FP32, dims: [3]}]
output [{name: "y", data_type: TYPE_FP32, dims: [3]}]
dynamic_batching {preferred_batch_size: [4], max_queue_delay_microseconds: 1000}
""",
    "models/double/1/model.py": """
import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.01)
        arrays = [pb.get_input_tensor_by_name(each, "x").as_numpy() for each in requests]
        return [pb.InferenceResponse([pb.Tensor("y", 2 * array)]) for array in arrays]
""",
}
INFERLESS = {
    "double/input_schema.py": """
INPUT_SCHEMA = {"text": {"datatype": "STRING", "required": True, "shape": [1], "example": ["a"]}}
BATCH_SIZE = 4
BATCH_WINDOW = 1
""",
    "double/app.py": """
import time


class InferlessPythonModel:
    def initialize(self):
        pass

    def infer(self, inputs):
        time.sleep(0.01)
        return [{"twice": 2 * each["text"]} for each in inputs]
""",
}


@pytest.fixture(params=[TRITON, INFERLESS], ids=["triton", "inferless"])
def target(request, tmp_path):
    for name, text in request.param.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return name.partition("/")[0]


def json_of(folder, *arguments):
    command = [sys.executable, "-m", "corkserve", *arguments, "--json", "--duration=0.2"]
    result = subprocess.run(command, cwd=folder, capture_output=True, timeout=PATIENCE_S)
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


def test_bench_finds_the_model_and_makes_its_payload(target, tmp_path):
    with serve(target, tmp_path) as server:
        command = ["bench", server.url, "--concurrency=8", "--warmup=0"]
        found, named = json_of(tmp_path, *command), json_of(tmp_path, *command, "--model=double")
    assert named["url"].endswith("/v2/models/double/infer")
    for step in (*found["steps"], *named["steps"]):
        assert step["answered"] > 0 and step["errors"] == 0
        assert 1 < step["mean_batch_size"] <= 4


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "sizes"), [([], [1, 2, 4]), (["--max-batch-size=8"], [1, 2, 4, 8])]
)
def test_tune_keeps_to_the_declared_size_and_its_file_is_served(target, tmp_path, flags, sizes):
    found = json_of(tmp_path, "tune", target, "--latency-ms=2000", "--workers=1", *flags)
    assert [point["rows"] for point in found["curves"][0]["points"]] == sizes
    with serve(target, tmp_path, env={"BENTOML_CONFIG": "tuned.yaml"}) as server:
        server.wait_for_log(
            f"max_batch_size={found['settings']['max_batch_size']} max_latency_ms=2000"
        )
