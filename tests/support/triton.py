"""Writes Triton model repositories."""

import textwrap

import numpy as np

ONE_FLOAT = """
    input { name: "x" data_type: TYPE_FP32 dims: [1] }
    output { name: "y" data_type: TYPE_FP32 dims: [1] }
"""
DOUBLER = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
            return [pb.InferenceResponse([pb.Tensor("y", 2 * x)]) for x in xs]
"""


def write_model(folder, config, files=None):
    """`files` maps paths to text or bytes. The default is a Python model that doubles."""
    files = {"1/model.py": DOUBLER} if files is None else files
    for name, content in (
        {} if config is None else {"config.pbtxt": config}
    ).items() | files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = textwrap.dedent(content).encode() if isinstance(content, str) else content
        (folder / name).write_bytes(data)
    return folder


def graph(text):
    import onnx.parser

    header = '<ir_version: 8, opset_import: ["" : 17]>'
    return onnx.parser.parse_model(f"{header} {text}").SerializeToString()


def column(*values):
    return np.array(values, np.float32).reshape(-1, 1)
