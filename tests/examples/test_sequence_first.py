import numpy as np

from tests.support.examples import alone_and_batched, serve_merging

SHAPES = [(5, 2), (5, 3), (9, 1), (2, 2), (1, 1)]  # Steps and rows.


def test_sequences_of_unequal_length_get_their_unbatched_answers():
    random = np.random.default_rng(0)
    bodies = [{"sequences": random.normal(size=(*shape, 8)).tolist()} for shape in SHAPES]
    with serve_merging("sequence_first") as server:
        states = alone_and_batched(server, "/states", bodies)
        encodings = alone_and_batched(server, "/encode", bodies)
    for shape, alone, batched, *last_states in zip(SHAPES, *states, *encodings, strict=True):
        assert np.shape(batched) == (*shape, 32)
        np.testing.assert_allclose(batched, alone, atol=1e-5)
        np.testing.assert_allclose(last_states, [alone[-1]] * 2, atol=1e-5)
