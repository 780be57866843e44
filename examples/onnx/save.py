"""Trains an iris classifier, and saves it to the model store as an ONNX graph."""

import numpy as np
import onnx.parser
from onnx.numpy_helper import from_array
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import corkserve

iris = load_iris()
fitted = LogisticRegression(max_iter=1000).fit(iris.data, iris.target)

# Any exporter's graph will do, if its batch axis is dynamic: here, N.
model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    iris (float[N, 4] flowers) => (float[N, 3] probabilities) {
        scores = Gemm<transB = 1>(flowers, weights, biases)
        probabilities = Softmax(scores)
    }
""")
for name, values in {"weights": fitted.coef_, "biases": fitted.intercept_}.items():
    model.graph.initializer.append(from_array(values.astype(np.float32), name))

saved = corkserve.onnx.save_model(
    "iris",
    model,
    signatures={"run": {"batchable": True, "batch_dim": 0}},
    metadata={"species": iris.target_names},
)
print(f"Saved {saved.tag} in {saved.path}")
