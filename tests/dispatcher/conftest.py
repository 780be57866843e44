import math

import pytest

from corkserve.dispatcher import BatchPolicy, CorkDispatcher, Request


class Worker:
    """A dispatcher, a virtual clock, and a model that takes `model_s(rows, longest)`."""

    def __init__(self, model_s=lambda rows, longest: 0.020 + 0.001 * rows, **policy):
        policy = {"max_batch_size": 32, "max_latency_ms": 60_000, **policy}
        self.dispatcher = CorkDispatcher(BatchPolicy(**policy))
        self.model_s = model_s
        self.now_s = 0.0
        self.refusals = []
        self.wake_at_s = None

    def submit(self, rows=1, within_s=math.inf, ahead_s=0.0, **fields):
        request = Request(rows, self.now_s, self.now_s + within_s, **fields)
        refusal = self.dispatcher.submit(request, self.now_s, ahead_s)
        if refusal:
            self.refusals.append(refusal)
        return request

    def submit_many(self, count, **fields):
        return [self.submit(**fields) for _ in range(count)]

    def decide(self, can_run=True):
        batch, refusals, self.wake_at_s = self.dispatcher.decide(self.now_s, can_run)
        self.refusals += refusals
        return batch

    def finish(self, batch, elapsed_s=None):
        if elapsed_s is None:
            lengths = [n for r, start, stop in batch.pieces for n in (r.lengths or [])[start:stop]]
            elapsed_s = self.model_s(batch.padded_rows, max(lengths, default=0))
        self.now_s += elapsed_s
        self.dispatcher.finish(batch, self.now_s, elapsed_s)

    def drain(self, raises=lambda batch: None):
        """Run until nothing waits. `raises(batch)` gives the model's error, if any."""
        batches, self.failed = [], []
        while (batch := self.decide()) or self.wake_at_s is not None:
            if batch is None:
                self.now_s = self.wake_at_s
                continue
            batches.append(batch)
            error = raises(batch)
            if error:
                self.now_s += 0.001
                self.failed += self.dispatcher.fail(batch, self.now_s, 0.001, error is MemoryError)
            else:
                self.finish(batch)
        return batches

    def sizes(self):
        return [batch.rows for batch in self.drain()]

    def train(self, sizes=(1, 8, 32) * 4, length=None):
        """Lone requests, far apart, so that only the cost is learned."""
        for rows in sizes:
            self.submit(rows, lengths=length and [length() for _ in range(rows)])
            self.drain()
            self.now_s += 10
        return self

    def occupy(self):
        """Start a batch and leave it running."""
        self.submit()
        return self.decide()

    def refused(self):
        return [refusal.request for refusal in self.refusals]


@pytest.fixture
def worker():
    return Worker
