"""ResNet-18 as an ONNX graph. Its weights are random, which does not change what it costs."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def graph():
    rng = np.random.default_rng(0)
    nodes, weights = [], []

    def add(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(*shape):
        values = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return weights[-1].name

    def conv(x, before, after, size, stride):
        kernel = weight(after, before, size, size)
        return add("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4)

    x, before = add("Relu", conv("rows", 3, 64, 7, 2)), 64
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for after in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = after // before
        shortcut = conv(x, before, after, 1, stride) if stride > 1 else x
        x = conv(add("Relu", conv(x, before, after, 3, stride)), after, after, 3, 1)
        x, before = add("Relu", add("Add", x, shortcut)), after
    add("Gemm", add("Flatten", add("GlobalAveragePool", x)), weight(1000, 512), transB=1)
    nodes[-1].output[0] = "answers"
    rows = helper.make_tensor_value_info("rows", TensorProto.FLOAT, ["N", 3, 224, 224])
    answers = helper.make_tensor_value_info("answers", TensorProto.FLOAT, ["N", 1000])
    whole = helper.make_graph(nodes, "resnet18", [rows], [answers], weights)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(whole, ir_version=8, opset_imports=opsets).SerializeToString()
