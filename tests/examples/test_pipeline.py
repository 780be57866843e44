from tests.support.examples import serve_merging
from tests.support.signals import suspend

REVIEWS = {"Sturdy and fast. I love it!": True, "Broken on arrival, useless.": False, "": False}


def test_reviews_that_come_one_by_one_are_batched_and_keep_their_answers():
    texts = list(REVIEWS) * 4
    with serve_merging("pipeline") as server:
        alone = [server.post("/review", {"text": text}).json() for text in texts]
        featurizer = server.children()["Featurizer:1"]
        suspend(featurizer)
        try:
            replies = [server.post_later("/review", {"text": text}) for text in texts]
            in_progress = "bentoml_service_request_in_progress"
            server.wait_for_metric(in_progress, len(texts), endpoint="/review")
        finally:
            featurizer.resume()
        assert [reply.result().json() for reply in replies] == alone
        batches = server.metric("corkserve_batch_requests_count", runner_name="Featurizer")
        assert batches < 2 * len(texts) and "WARNING" not in server.log
    assert [verdict["is_positive"] for verdict in alone] == [REVIEWS[text] for text in texts]
