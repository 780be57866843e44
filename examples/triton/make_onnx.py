"""Writes the image classifier's graph. It names the colour that covers most of an RGB image."""

import itertools
from pathlib import Path

import numpy as np
import onnx.parser
from onnx.numpy_helper import from_array

# Each patch of 8 by 8 pixels votes for the corner of the colour cube that its mean is nearest to.
model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    colours (float[N, 3, 224, 224] image) => (float[N, 8] probabilities) {
        nearness = Conv<strides = [8, 8]>(image, weights, biases)
        votes = Softmax<axis = 1>(nearness)
        shares = GlobalAveragePool(votes)
        probabilities = Flatten(shares)
    }
""")
corners = np.array(list(itertools.product((0, 1), repeat=3)))  # In the order of labels.txt.
sharpness = 10
weights = np.tile(2 * corners[:, :, None, None] / 64, (1, 1, 8, 8))
for name, values in {"weights": weights, "biases": -corners.sum(axis=1)}.items():
    model.graph.initializer.append(from_array((sharpness * values).astype(np.float32), name))

path = Path(__file__).parent / "models" / "colours" / "1" / "model.onnx"
path.parent.mkdir(exist_ok=True)
onnx.save(model, path)
print(f"Wrote {path}")
