"""A model that is exported for fixed shapes, and so takes no others. Its weights are random."""

from typing import Annotated

import numpy as np

import corkserve
from corkserve.validators import DType, Shape

BUCKETS = [1, 4, 8]
FEATURES = 16


@corkserve.service
class Exported:
    def __init__(self) -> None:
        import torch  # Here, so that only the workers spend time and memory on it.
        from torch import nn

        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(FEATURES, 256), nn.GELU(), nn.Linear(256, 3))
        network.eval().requires_grad_(False)
        self.programs = {
            rows: torch.export.export(network, (torch.zeros(rows, FEATURES),)).module()
            for rows in BUCKETS
        }

    # Three rows are padded to four, and twenty are cut into batches. Each bucket has run before
    # the server says that it is ready.
    @corkserve.api(
        batchable=True,
        max_batch_size=max(BUCKETS),
        buckets=BUCKETS,
        warmup={"features": np.zeros((1, FEATURES), "float32")},
    )
    def score(
        self, features: Annotated[np.ndarray, Shape((-1, FEATURES)), DType("float32")]
    ) -> np.ndarray:
        """Three scores for each row."""
        import torch

        return self.programs[len(features)](torch.from_numpy(features)).numpy()
