"""Serves a saved ONNX model. ONNX Runtime is loaded only in the runner's worker.

python examples/onnx/save.py
corkserve serve examples/onnx
curl localhost:3000/classify -d '[[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]]'
"""

import numpy as np

import corkserve as bentoml
from corkserve.io import JSON, NumpyNdarray

model = bentoml.onnx.get("iris:latest")
runner = model.to_runner()
svc = bentoml.Service("iris_classifier", runners=[runner])

flowers = NumpyNdarray(dtype="float32", enforce_dtype=True, shape=(-1, 4), enforce_shape=True)


@svc.api(input=flowers, output=JSON())
async def classify(rows: np.ndarray) -> list[str]:
    """Each row has a flower's sepal length and width, and its petal length and width, in cm."""
    probabilities = await runner.run.async_run(rows)
    return [model.info.metadata["species"][best] for best in probabilities.argmax(axis=1)]
