"""A small torch classifier, with its settings in configuration.yaml."""

from typing import Annotated

import numpy as np
import pydantic
from waves import KINDS, SAMPLES

import corkserve
from corkserve.validators import DType, Shape


class Verdict(pydantic.BaseModel):
    kind: str
    confidence: float


@corkserve.service
class Classifier:
    def __init__(self) -> None:
        import model  # Here, so that only the workers spend time and memory on torch.

        self.network = model.train()

    @corkserve.api(batchable=True)
    def classify(
        self, signals: Annotated[np.ndarray, Shape((-1, SAMPLES)), DType("float32")]
    ) -> list[Verdict]:
        """Says whether each signal is a sine, a square wave, a sawtooth or noise."""
        return [
            Verdict(kind=KINDS[kind], confidence=confidence)
            for kind, confidence in self.network.predict(signals)
        ]
