import runpy
import shutil

import numpy as np
import pytest
from tritonclient.http import InferRequestedOutput
from tritonclient.utils import InferenceServerException

from tests.support.serving import ROOT, serve
from tests.support.v2 import as_inputs, connect

COLOURS = ["black", "blue", "green", "cyan", "red", "magenta", "yellow", "white"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = shutil.copytree(ROOT / "examples" / "triton", tmp_path_factory.mktemp("e") / "triton")
    runpy.run_path(str(folder / "make_onnx.py"))
    with serve("models", folder) as server:
        yield server


def images(count):
    """Noisy pictures of each colour in turn."""
    channels = np.array([[i >> 2 & 1, i >> 1 & 1, i & 1] for i in range(count)])
    noise = np.random.default_rng(0).normal(0, 0.3, (count, 3, 224, 224))
    return (channels[:, :, None, None] + noise).astype(np.float32)


def top_labels(result):
    return [each.decode().split(":")[2] for each in result.as_numpy("probabilities").ravel()]


def test_the_classifier_names_each_callers_colour(server):
    client = connect(server, concurrency=8)
    top = [InferRequestedOutput("probabilities", class_count=1)]
    calls = [
        client.async_infer("colours", as_inputs({"image": i[None]}), outputs=top) for i in images(8)
    ]
    assert [top_labels(call.get_result()) for call in calls] == [[name] for name in COLOURS]
    assert (
        top_labels(client.infer("colours", as_inputs({"image": images(16)}), outputs=top))
        == COLOURS * 2
    )
    config = client.get_model_config("colours")
    assert config["dynamic_batching"]["preferred_batch_size"] == [1, 8]
    assert client.get_model_metadata("colours")["inputs"][0]["shape"] == [-1, 3, 224, 224]


@pytest.mark.parametrize("is_binary", [True, False])
def test_the_python_model_counts_words(server, is_binary):
    client = connect(server)
    text = np.array([["a naïve cork floats"], [""]], object)

    def count(**more):
        return client.infer("word_count", as_inputs({"text": text, **more}, is_binary))

    assert count().as_numpy("count").tolist() == [[4], [0]]
    assert count().as_numpy("longest").tolist() == [[b"floats"], [b""]]
    assert count(min_length=np.int32([[5], [1]])).as_numpy("count").tolist() == [[2], [0]]
    with pytest.raises(InferenceServerException, match=r"\[400\] min_length must be at least 1"):
        count(min_length=np.int32([[0], [1]]))
