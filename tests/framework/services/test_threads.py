"""Slots, and calls to a service's own methods."""

import asyncio
import threading

import pytest

import corkserve


def test_sync_methods_run_one_at_a_time_by_default(start, latch):
    entered = []

    @corkserve.service
    class Serial:
        @corkserve.api
        def first(self) -> None:
            latch.hold()

        @corkserve.api
        def second(self) -> None:
            entered.append("second")

        @corkserve.api
        async def free(self) -> str:
            return "async"

        @corkserve.api
        async def through_self(self) -> None:
            await self.to_async.second()

        @corkserve.api
        async def through_a_thread(self) -> None:
            await asyncio.to_thread(self.second)

    client = start(Serial)
    replies = [client.post_later("/first")]
    latch.wait_for_entry()
    replies += map(client.post_later, ["/second", "/through_self", "/through_a_thread"])
    client.wait_for_queue(3, "second")
    assert client.post("/free").text == "async" and not entered
    latch.open()
    assert [each.result().status_code for each in replies] == [200] * 4


def test_threads_is_how_many_run_at_once(start, latch):
    @corkserve.service(threads=3)
    class Three:
        @corkserve.api
        def work(self) -> int:
            latch.hold()
            return threading.get_ident()

    client = start(Three)
    replies = [client.post_later("/work") for _ in range(4)]
    for _ in range(3):
        latch.wait_for_entry()
    client.wait_for_queue(1, "work")
    latch.open()
    assert len({each.result().json() for each in replies}) == 3


@pytest.mark.parametrize(("threads", "warns"), [(None, True), ("auto", False), (8, False)])
def test_start_up_warns_when_a_serial_endpoint_starves_a_batch(start, caplog, threads, warns):
    @corkserve.service
    class Model:
        @corkserve.api(batchable=True)
        def predict(self, rows: list[int]) -> list[int]:
            return rows

    @corkserve.service(threads=threads)
    class Front:
        model = corkserve.depends(Model)

        @corkserve.api
        def one(self, x: int) -> int:
            return self.model.predict([x])[0]

    assert start(Front).post("/one", json={"x": 7}).json() == 7
    assert ('Set threads="auto" on Front' in caplog.text) == warns


@pytest.mark.parametrize("path", ["/one", "/one_async"])
def test_calls_to_an_own_batchable_method_share_a_batch(start, latch, path):
    batches = []

    @corkserve.service(threads="auto")
    class Own:
        @corkserve.api(batchable=True)
        def double(self, rows: list[int]) -> list[int]:
            batches.append(sorted(rows))
            latch.hold()
            return [2 * row for row in rows]

        @corkserve.api
        def one(self, x: int) -> int:
            return self.double([x])[0]

        @corkserve.api
        async def one_async(self, x: int) -> int:
            return (await self.to_async.double([x]))[0]

    client = start(Own)
    replies = [client.post_later(path, {"x": 0})]
    latch.wait_for_entry()
    replies += [client.post_later(path, {"x": x}) for x in range(1, 6)]
    replies.append(client.post_later("/double", {"rows": [6]}))
    client.wait_for_queue(6, "double")
    latch.open()
    assert [each.result().json() for each in replies] == [0, 2, 4, 6, 8, 10, [12]]
    assert batches == [[0], [1, 2, 3, 4, 5, 6]]


@corkserve.service(traffic={"timeout": 10})
class Nested:
    @corkserve.api(batchable=True)
    def rows(self, rows: list[int]) -> list[int]:
        return self.rows([row - 1 for row in rows]) if min(rows) > 0 else rows

    @corkserve.api(batchable=True)
    def outer_rows(self, rows: list[int]) -> list[int]:
        return self.rows(rows)

    @corkserve.api
    def plain(self) -> int:
        return self.rows([3])[0]

    @corkserve.api
    async def coroutine(self) -> int:
        return await self.to_async.plain()

    @corkserve.api
    def stream(self):
        yield self.plain()

    @corkserve.api
    def call(self, how: str) -> int:
        calls = {
            "batchable": lambda: self.outer_rows([2])[0],
            "local": lambda: self.rows.local([2])[0],
            "plain": self.plain,
            "sync, async, sync": self.to_sync.coroutine,
            "stream": lambda: next(iter(self.stream())),
            "own loop": lambda: asyncio.run(self.to_async.plain()),
        }
        return calls[how]()

    @corkserve.api
    async def blocking(self) -> int:
        return self.rows([1])[0] + self.to_sync.coroutine()


@pytest.mark.parametrize(
    "how", ["batchable", "local", "plain", "sync, async, sync", "stream", "own loop"]
)
def test_own_calls_are_reentrant_with_one_thread_and_work_without_a_server(start, how):
    client = start(Nested)
    replies = [client.post_later("/call", {"how": how}) for _ in range(4)]
    assert [each.result().json() for each in replies] == [0] * 4
    assert Nested().call(how) == 0


def test_a_blocking_call_from_a_coroutine_does_not_wait_for_its_own_loop(start):
    assert start(Nested).post("/blocking").json() == 0
