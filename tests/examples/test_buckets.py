import numpy as np

from tests.support.examples import alone_and_batched, serve_merging

ROWS = [1, 3, 2, 7, 20, 1]


def test_any_row_count_is_served_by_a_model_that_takes_three_shapes():
    random = np.random.default_rng(0)
    bodies = [{"features": random.normal(size=(rows, 16)).tolist()} for rows in ROWS]
    with serve_merging("buckets") as server:
        alone, batched = alone_and_batched(server, "/score", bodies)
        server.wait_for_metric("bentoml_service_adaptive_batch_size_sum", 2 * sum(ROWS))
        assert server.metric("corkserve_padded_rows_total") > 0
        assert "Traceback" not in server.log
    assert [np.shape(answer) for answer in batched] == [(rows, 3) for rows in ROWS]
    np.testing.assert_allclose(np.concatenate(batched), np.concatenate(alone), atol=1e-5)
