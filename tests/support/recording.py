"""A service on threads whose model calls are recorded, and whose queue the test fills first."""

import contextlib
import copy
import inspect
import threading
from queue import SimpleQueue

import corkserve
from tests.support.threaded import PATIENCE_S, on_threads


class Recorded:
    """`model` is served as `run`. `block` is a sibling method that keeps the worker's one slot."""

    def __init__(self):
        self.calls = []  # The arguments of each model call.
        self.caller = None
        self._blocked = SimpleQueue()

    def send(self, rows, *, options=None, **urgency):
        return self.caller.send("run", {"rows": rows, **(options or {})}, **urgency)

    def together(self, *requests):
        """Queues the requests before any can run, and returns their replies."""
        with self.busy():
            return [self.send(rows) for rows in requests]

    @contextlib.contextmanager
    def busy(self):
        reply = self.caller.send("block", {})
        release = self._blocked.get(timeout=PATIENCE_S)
        try:
            yield
            self.caller.sync()
        finally:
            release.set()
        reply.result()

    @property
    def batches(self):
        return [call["rows"] for call in self.calls]

    def block(self):
        self._blocked.put(release := threading.Event())
        release.wait(PATIENCE_S)


@contextlib.contextmanager
def recorded(model=lambda rows: rows, settings=None, members=None, **options):
    """`model` takes `rows` first. `options` are those of `@api`, and `settings` of `@service`."""
    record = Recorded()

    def run(_, **arguments):
        record.calls.append(copy.deepcopy(arguments))
        return model(**arguments)

    run.__signature__ = _as_method(model)
    run.__annotations__ = model.__annotations__
    members = {
        **(members or {}),
        "run": corkserve.api(batchable=True, **options)(run),
        "block": corkserve.api(lambda _: record.block()),
    }
    with on_threads(corkserve.service(**settings or {})(type("Model", (), members))) as caller:
        record.caller = caller
        yield record


def _as_method(function):
    signature = inspect.signature(function)
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return signature.replace(parameters=[this, *signature.parameters.values()])
