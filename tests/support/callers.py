"""Callers who keep a server busy, and check that each answer is their own."""

import collections
import itertools
import threading

from tests.support.serving import wait_until

_MOST_REQUESTS = 200_000


class Callers:
    """For a route that takes `rows`, and answers each with "<the row> <who served it>"."""

    def __init__(self, server, count=8, path="/run"):
        self.served_by = collections.Counter()
        self.faults = []  # Every wrong answer, error and request that got no reply.
        self._server, self._path = server, path
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._is_over = threading.Event()
        self._threads = [threading.Thread(target=self._call, daemon=True) for _ in range(count)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        for thread in self._threads:
            thread.join()

    def wait_for(self, *servers, answers=20):
        """Until each of them has given that many more."""
        wanted = {name: self.served_by[name] + answers for name in servers}
        wait_until(
            lambda: self.faults or all(self.served_by[name] >= n for name, n in wanted.items()),
            f"{servers} have answered",
        )
        assert self.faults == []

    def _call(self):
        while not self._is_over.wait(0.005) and (number := next(self._numbers)) < _MOST_REQUESTS:
            rows = [f"{number}.{row}" for row in range(1 + number % 3)]
            try:
                reply = self._server.post(self._path, {"rows": rows})
                assert reply.status_code == 200, reply.text
                answers = [answer.split(" ") for answer in reply.json()]
                assert [row for row, _ in answers] == rows
            except Exception as error:
                self.faults.append(f"{rows}: {error!r}")
            else:
                with self._lock:
                    self.served_by[answers[0][1]] += 1
