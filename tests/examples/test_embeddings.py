import numpy as np

from tests.support.examples import alone_and_batched, serve_merging

TEXTS = [
    ["A cat sleeps on the sofa."],
    ["The kitten is napping on the couch."],
    ["Interest rates rose again in March."],
    ["", "Short.", "A text that is far longer than the model can read. " * 40],
]


def test_batched_embeddings_are_the_unbatched_ones_and_carry_meaning():
    with serve_merging("embeddings") as server:
        answers = alone_and_batched(server, "/embed", [{"texts": texts} for texts in TEXTS * 2])
    alone, batched = map(np.concatenate, answers)
    assert alone.shape == (12, 384)
    np.testing.assert_allclose(batched, alone, atol=1e-4)
    cat, kitten, rates = alone[:3]
    assert cat @ kitten > 0.5 > cat @ rates
