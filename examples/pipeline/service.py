"""Two stages behind a sync endpoint that takes one review at a time. Both stages still batch."""

import re
import zlib

import numpy as np
import pydantic

import corkserve

SLOTS = 4096
PRAISE = "good great excellent love loved perfect fast sturdy reliable recommend"
BLAME = "bad awful terrible hate hated broken slow flimsy useless refund"


def bag_of_words(text: str) -> np.ndarray:
    slots = [zlib.crc32(word.encode()) % SLOTS for word in re.findall(r"\w+", text.lower())]
    return np.bincount(slots, minlength=SLOTS).astype("float32")


class Verdict(pydantic.BaseModel):
    is_positive: bool
    probability: float


@corkserve.service
class Featurizer:
    @corkserve.api(batchable=True, max_batch_size=64)
    def features(self, texts: list[str]) -> np.ndarray:
        return np.stack([bag_of_words(text) for text in texts])


@corkserve.service
class Scorer:
    """A linear model whose weights are two word lists. Put a trained one in its place."""

    def __init__(self) -> None:
        self.weights = bag_of_words(PRAISE) - bag_of_words(BLAME)

    @corkserve.api(batchable=True, max_batch_size=64)
    def score(self, features: np.ndarray) -> np.ndarray:
        return (1 + np.tanh(features @ self.weights / 2)) / 2


# Each call to `review` waits for both stages on a thread of its own. With the default of one
# thread the stages would never see two reviews at once. "auto" gives enough to fill their batches.
@corkserve.service(threads="auto")
class Reviews:
    featurizer = corkserve.depends(Featurizer)
    scorer = corkserve.depends(Scorer)

    @corkserve.api
    def review(self, text: str) -> Verdict:
        """Says whether a product review is positive."""
        probability = self.scorer.score(self.featurizer.features([text]))[0]
        return Verdict(is_positive=probability > 0.5, probability=probability)
