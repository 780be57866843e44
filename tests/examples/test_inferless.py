from tests.support.examples import alone_and_batched, serve_merging
from tests.support.v2 import connect, infer

BODIES = [
    {"prompt": "The capital of France is", "max_new_tokens": 6},
    {"prompt": "Once upon a time, in a small village by the sea,", "max_new_tokens": 3},
    {"prompt": "One, two, three,", "max_new_tokens": 1},
    {"prompt": "", "max_new_tokens": 2},
]


def test_batched_continuations_are_the_unbatched_ones_on_both_routes():
    with serve_merging("inferless") as server, connect(server) as client:
        alone, batched = alone_and_batched(server, "/infer", BODIES)
        outputs = infer(client, "inferless", {key: [[value]] for key, value in BODIES[0].items()})
    assert batched == alone
    assert alone[2] == {"generated_text": " four"}
    assert outputs == {"generated_text": [[alone[0]["generated_text"]]]}
