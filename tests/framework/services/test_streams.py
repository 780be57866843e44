"""Generators as streamed responses, through real processes."""

import httpx
import pytest

from tests.support.serving import serve_source, wait_until

SOURCE = """
import asyncio, collections, itertools
import corkserve
from corkserve.exceptions import InvalidArgument
from tests.support.gate import hold

@corkserve.service
class Source:
    @corkserve.api
    def endless(self):
        try:
            yield from itertools.repeat("x" * 65536)
        finally:
            hold("closed downstream")

@corkserve.service
class Streams:
    source = corkserve.depends(Source)
    made = collections.Counter()

    @corkserve.api
    def sync(self, items: list, fail: bool = False):
        for item in items:
            yield hold() if item == "wait" else item
        if fail:
            raise InvalidArgument("no more")

    @corkserve.api
    async def not_sync(self, items: list, fail: bool = False):
        for item in items:
            yield await asyncio.to_thread(hold) if item == "wait" else item
        if fail:
            raise InvalidArgument("no more")

    @corkserve.api
    def endless_sync(self):
        try:
            while True:
                self.made["/endless_sync"] += 1
                yield "x" * 65536
        finally:
            hold("closed")

    @corkserve.api
    async def endless_async(self):
        try:
            while True:
                self.made["/endless_async"] += 1
                yield "x" * 65536
        finally:
            hold("closed")

    @corkserve.api
    def relay(self):
        yield from self.source.endless()

    @corkserve.api
    def progress(self, path: str) -> int:
        return self.made[path]

    @corkserve.api(batchable=True)
    def count(self, lengths: list[int]):
        hold(sorted(lengths))
        for step in range(max(lengths)):
            if step == 3:
                hold("third step")
            yield [f"{n}:{step}" if step < n else corkserve.END_OF_STREAM for n in lengths]

    @corkserve.api(batchable=True)
    def columns(self, lengths: list[int]):
        for step in range(max(lengths) + 2):
            tokens = [step if step != n else corkserve.END_OF_STREAM for n in lengths]
            yield {"lengths": lengths, "inner": (tokens, None)}

    @corkserve.api
    def headed(self, ctx: corkserve.Context):
        ctx.response.status_code = 201
        ctx.response.headers["x-said"] = ctx.request.headers["x-say"]
        yield "a"
"""
BOTH = pytest.mark.parametrize("path", ["/sync", "/not_sync"])


@pytest.fixture(scope="module")
def server(gate, tmp_path_factory):
    with serve_source(SOURCE, tmp_path_factory.mktemp("streams"), env=gate.env) as server:
        yield server


@BOTH
def test_text_goes_raw_and_the_rest_as_json(server, path):
    reply = server.post(path, {"items": ["é", {"a": 1}, 2]})
    assert reply.text == 'é{"a":1}2'
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert server.post(path, {"items": []}).status_code == 200


@BOTH
def test_an_item_arrives_before_the_next_is_made(server, gate, path):
    with server.http.stream("POST", path, json={"items": ["first", "wait"]}) as reply:
        chunks = reply.iter_text()
        assert next(chunks) == "first"
        gate.next().release("second")
        assert list(chunks) == ["second"]


@BOTH
def test_an_error_before_the_first_item_sets_the_status(server, path):
    reply = server.post(path, {"items": [], "fail": True})
    assert (reply.status_code, reply.json()) == (400, [{"error": "no more"}])


@BOTH
def test_a_later_error_breaks_the_stream_off(server, path):
    with server.http.stream("POST", path, json={"items": ["a"], "fail": True}) as reply:
        chunks = reply.iter_text()
        assert (reply.status_code, next(chunks)) == (200, "a")
        with pytest.raises(httpx.RemoteProtocolError):
            next(chunks)


@pytest.mark.parametrize("path", ["/endless_sync", "/endless_async"])
def test_a_stream_waits_for_its_reader_without_a_slot_and_ends_when_it_leaves(server, gate, path):
    with server.http.stream("POST", path):
        counts = []

        def has_stalled():
            counts.append(server.post("/progress", {"path": path}).json())
            return counts[-5:] == [counts[-1]] * 5

        wait_until(has_stalled)
        assert counts[-1] < 1000  # What the sockets' buffers hold, and the window.
    assert gate.let_through() == ["closed"]


def test_leaving_ends_the_stream_of_a_dependency(server, gate):
    with server.http.stream("POST", "/relay") as reply:
        assert next(reply.iter_bytes())
    assert gate.let_through() == ["closed downstream"]


def test_batched_callers_get_their_own_chunks_and_the_short_one_ends_first(server, gate):
    first = server.post_later("/count", {"lengths": [1]})
    assert gate.next().value == [1]
    short, long = (server.post_later("/count", {"lengths": [n]}) for n in (2, 20))
    server.wait_for_metric("corkserve_queued_requests", 2, method_name="count")
    gate.release_all()
    assert first.result().text == '["1:0"]'
    assert gate.let_through() == [[2, 20]]
    third_step = gate.next()
    assert short.result().text == '["2:0"]["2:1"]' and not long.done()
    third_step.release()
    assert long.result().text == "".join(f'["20:{step}"]' for step in range(20))


def test_a_row_that_has_ended_is_null_until_its_request_ends(server, gate):
    reply = server.post_later("/count", {"lengths": [1, 2]})
    gate.let_through()
    assert reply.result().text == '["1:0","2:0"][null,"2:1"]'


def test_a_row_can_end_in_a_list_inside_a_dict_or_a_tuple(server):
    assert server.post("/columns", {"lengths": [1, 2]}).text == (
        '{"lengths":[1,2],"inner":[[0,0],null]}{"lengths":[null,2],"inner":[[null,1],null]}'
    )


def test_a_stream_can_set_its_status_and_headers(server):
    reply = server.post("/headed", headers={"x-say": "hello"})
    assert (reply.status_code, reply.headers["x-said"], reply.text) == (201, "hello", "a")
