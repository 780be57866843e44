"""A network that tells waveforms apart. It trains in about a second, so there is no download."""

import numpy as np
import torch
from torch import nn
from waves import KINDS, SAMPLES, random_waves


class Network(nn.Module):
    def __init__(self, width: int = 1024) -> None:
        super().__init__()
        # One row reads all these weights just as 64 rows do, which is why batching pays.
        self.layers = nn.Sequential(
            nn.Linear(2 * SAMPLES - 1, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, len(KINDS)),
        )

    def forward(self, signals: torch.Tensor) -> torch.Tensor:
        # Sorted values and sorted steps describe a shape whatever its phase.
        values, steps = signals.sort().values, signals.diff().sort().values
        return self.layers(torch.cat([values, steps], dim=1))

    def predict(self, signals: np.ndarray) -> list[tuple[int, float]]:
        """Each signal's likeliest kind, and its probability."""
        best = self(torch.from_numpy(signals)).softmax(dim=1).max(dim=1)
        return list(zip(best.indices.tolist(), best.values.tolist(), strict=True))


def train(steps: int = 40) -> Network:
    torch.manual_seed(0)
    network = Network()
    for step in range(steps):
        signals, kinds = map(torch.from_numpy, random_waves(64, seed=step))
        nn.functional.cross_entropy(network(signals), kinds).backward()
        with torch.no_grad():
            for weights in network.parameters():
                weights -= 2e-3 * (1 - step / steps) * weights.grad.sign()
        network.zero_grad()
    return network.eval().requires_grad_(False)
