"""A service in the style of BentoML 1.1: a Runnable that batches two arguments.

corkserve serve examples/runnable
curl localhost:3000/rank -d '{"query": "cork", "texts": ["a fork", "corks", "bottle"]}'
"""

import zlib

import numpy as np
import pydantic

import corkserve as bentoml
from corkserve.io import JSON


class Similarity(bentoml.Runnable):
    SUPPORTED_RESOURCES = ("cpu",)
    SUPPORTS_CPU_MULTI_THREADING = True

    def __init__(self, width: int):
        self.width = width

    @bentoml.Runnable.method(batchable=True)
    def score(self, left: list[str], right: list[str]) -> list[float]:
        """The cosine similarity of each pair. A batch holds the pairs of many requests."""
        return (self.embed(left) * self.embed(right)).sum(axis=1).tolist()

    def embed(self, texts: list[str]) -> np.ndarray:
        """Counts of each text's three-letter runs, hashed into a vector of length 1."""
        counts = np.zeros((len(texts), self.width))
        for row, text in enumerate(texts):
            padded = f"  {text.lower()} ".encode(errors="replace")
            for start in range(len(padded) - 2):
                counts[row, zlib.crc32(padded[start : start + 3]) % self.width] += 1
        return counts / np.linalg.norm(counts, axis=1, keepdims=True)


class Question(pydantic.BaseModel):
    query: str
    texts: list[str] = pydantic.Field(min_length=1)


similarity = bentoml.Runner(
    Similarity, runnable_init_params={"width": 1024}, max_batch_size=256, max_latency_ms=2000
)
svc = bentoml.Service("ranker", runners=[similarity])


@svc.api(input=JSON.from_sample(Question(query="cork", texts=["corks", "bottle"])), output=JSON())
def rank(question: Question) -> list[dict[str, object]]:
    """The texts, with the one most like the query first."""
    scores = similarity.score.run([question.query] * len(question.texts), question.texts)
    ranked = sorted(zip(scores, question.texts, strict=True), reverse=True)
    return [{"text": text, "score": round(score, 3)} for score, text in ranked]
