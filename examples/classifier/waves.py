"""Synthetic signals, to train the classifier on and to ask it about."""

import numpy as np

KINDS = ("sine", "square", "sawtooth", "noise")
SAMPLES = 64


def random_waves(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy signals of random frequency and phase, and each one's place in `KINDS`."""
    random = np.random.default_rng(seed)
    cycles = random.uniform(2, 5, (count, 1)) * np.arange(SAMPLES) / SAMPLES
    cycles += random.random((count, 1))
    sine = np.sin(2 * np.pi * cycles)
    shapes = np.stack([sine, np.sign(sine), cycles % 1 * 2 - 1, random.uniform(-1, 1, sine.shape)])
    kinds = np.arange(count) % len(KINDS)
    signals = shapes[kinds, np.arange(count)] + random.normal(0, 0.05, sine.shape)
    return signals.astype("float32"), kinds
