"""Runs the examples through the command line, and compares batched with unbatched answers."""

from tests.support.serving import ROOT, serve
from tests.support.signals import suspend

_BATCHED = "corkserve_batch_requests"


def serve_example(name, **options):
    return serve(".", ROOT / "examples" / name, **options)


def serve_merging(name, env=None, options=""):
    """Whatever waits shares a batch. On a busy machine the default strategy may learn not to."""
    window = "runners.batching.strategy_options.max_wait_ms=20"
    options = f"runners.batching.strategy=fixed_window {window} {options}"
    return serve_example(name, env={**(env or {}), "BENTOML_CONFIG_OPTIONS": options})


def alone_and_batched(server, path, bodies):
    """What `serve_merging` answers to `bodies` when sent in turn, and when they share batches."""
    alone = [server.post(path, body) for body in bodies]
    shared_before = _shared(server)
    workers = [child for name, child in server.children().items() if not name.startswith("api:")]
    for worker in workers:
        suspend(worker)
    try:
        replies = [server.post_later(path, body) for body in bodies]
        server.wait_for_metric("bentoml_service_request_in_progress", len(bodies), endpoint=path)
    finally:
        for worker in workers:
            worker.resume()
    batched = [reply.result() for reply in replies]
    assert _shared(server) > shared_before, "no two requests shared a batch"
    return tuple([reply.raise_for_status().json() for reply in each] for each in (alone, batched))


def _shared(server):
    return server.metric(f"{_BATCHED}_sum") - server.metric(f"{_BATCHED}_count")
