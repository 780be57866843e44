import json

import corkserve
from tests.support.examples import serve_merging
from tests.support.signals import suspend

PROMPTS = [
    {"text": "The capital of France is", "max_new_tokens": 2},
    {"text": "Once upon a time, in a village at the foot of a mountain,", "max_new_tokens": 12},
    {"text": "", "max_new_tokens": 3},
    {"text": "One, two, three, four, five, six, seven,", "max_new_tokens": 4},
]


def test_batched_streams_are_the_unbatched_ones():
    env = {"OMP_NUM_THREADS": "1"}  # Many short steps, which are slow if their threads must queue.
    with (
        serve_merging("streaming", env=env) as server,
        corkserve.SyncHTTPClient(server.url) as client,
    ):
        alone = [list(client.write(**prompt)) for prompt in PROMPTS]
        steps = list(client.generate(PROMPTS))  # One request is certain to be one batch.

        worker = server.children()["Writer:1"]
        suspend(worker)
        try:
            replies = [server.post_later("/generate", {"prompts": [each]}) for each in PROMPTS]
            in_progress = "bentoml_service_request_in_progress"
            server.wait_for_metric(in_progress, len(PROMPTS), endpoint="/generate")
        finally:
            worker.resume()
        texts = [reply.result().text for reply in replies]
        requests = "corkserve_batch_requests"
        assert server.metric(f"{requests}_sum") > server.metric(f"{requests}_count")

    assert [len(pieces) for pieces in alone] == [each["max_new_tokens"] for each in PROMPTS]
    assert "".join(alone[3]).startswith(" eight,")
    rows = zip(*steps, strict=True)
    assert [[piece for piece in row if piece is not None] for row in rows] == alone
    assert texts == ["".join(json.dumps([piece]) for piece in pieces) for pieces in alone]
