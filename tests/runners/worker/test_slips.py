"""Slips in a user's code that must not reach another caller, or stop the worker."""

import asyncio
import functools
import sys
from collections.abc import AsyncGenerator, Generator

import numpy as np
import pytest

import corkserve
from corkserve.exceptions import ConfigurationError, DeadlineExceeded, Overloaded, RowCountError
from tests.support.recording import recorded
from tests.support.threaded import on_threads


@pytest.mark.parametrize("kind", [DeadlineExceeded, Overloaded, RowCountError])
def test_one_of_our_errors_raised_by_the_model_is_isolated_like_any_other(kind):
    def model(rows):
        if "secret" in rows:
            raise kind(f"cannot look up {rows}")
        return rows

    with recorded(model) as service:
        alice, bob = service.together(["secret"], ["b"])
        assert bob.result() == ["b"]
        assert (type(alice.error()), str(alice.error())) == (kind, "cannot look up ['secret']")


def test_a_downstream_refusal_reaches_the_whole_batch_without_its_text():
    @corkserve.service
    class Store:
        @corkserve.api
        def find(self, keys: list[str]) -> list[str]:
            raise Overloaded(f"no room for {keys}", retry_after_s=3)

    def model(rows):
        return corkserve.get_current_service().store.find(rows)

    with recorded(model, members={"store": corkserve.depends(Store)}) as service:
        for reply in service.together(["secret"], ["b"]):
            assert (reply.error().retry_after_s, reply.error().reason) == (3, "downstream")
            assert "secret" not in str(reply.error())
    assert service.batches == [["secret", "b"]]


def test_under_a_list_hint_a_square_tuple_is_rows_and_a_dict_is_refused():
    def words(rows) -> list[list[str]]:
        return tuple(row.split() for row in rows)

    def scores(rows) -> list[list[float]]:
        return {row: [0.1, 0.9] for row in rows}

    with recorded(words) as service:
        replies = service.together(["a1 a2"], ["b1 b2"])
        assert [reply.result() for reply in replies] == [[["a1", "a2"]], [["b1", "b2"]]]
    with recorded(scores) as service:
        for reply in service.together(["alice"], ["bob"]):
            assert "its hint says list, but it returned a dict" in str(reply.error())


def test_splitting_a_request_whose_option_looks_like_rows_warns_once(caplog):
    with recorded(lambda rows, docs: rows, max_batch_size=2) as service:
        for _ in range(2):
            service.send(["a", "b", "c"], options={"docs": ["x", "y", "z"]}).result()
    assert caplog.text.count("annotate it corkserve.Batched") == 1


def test_sys_exit_in_a_child_task_fails_one_call():
    @corkserve.service
    class Service:
        @corkserve.api
        async def run(self, leave: bool) -> str:
            async def child():
                return sys.exit(2) if leave else "fine"

            return (await asyncio.gather(child()))[0]

    with on_threads(Service) as caller:
        assert "SystemExit" in str(caller.send("run", {"leave": True}).error())
        assert caller.call("run", leave=False) == "fine"


def test_likely_mistakes_get_a_notice():
    @corkserve.service
    class Service:
        @corkserve.api(batchable=True)
        def masked(self, ids: np.ndarray, mask: np.ndarray, labels: list[str]) -> np.ndarray: ...

        @corkserve.api(max_batch_size=8)
        def forgot(self, rows: list[str]) -> list[str]: ...

    mask, forgot = Service.__corkserve__.application().notices
    assert "`mask` of Service.masked is an option" in mask
    assert "max_batch_size does nothing. Add batchable=True" in forgot


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"name": "other"}, ["name does nothing. A method goes by its function's name"]),
        ({"strategy": "fixed_window"}, ["strategy does nothing. Add batchable=True"]),
        ({"batch_dim": 1}, ["batch_dim does nothing. Add batchable=True"]),
        ({"name": "run", "batch_dim": 0, "max_queue_size": 4, "retry_on_crash": True}, []),
    ],
)
def test_an_argument_that_does_nothing_gets_a_notice(options, said):
    @corkserve.service
    class Service:
        @corkserve.api(**options)
        def run(self, rows: list[str]) -> list[str]: ...

    for words, notice in zip(said, Service.__corkserve__.application().notices, strict=True):
        assert words in notice


def test_a_decorator_that_hides_the_api_and_a_missing_self_are_errors():
    def timed(function):
        return functools.wraps(function, updated=())(lambda *args: function(*args))

    @corkserve.service
    class Service:
        @timed
        @corkserve.api
        def run(self) -> int: ...

    with pytest.raises(ConfigurationError, match="another decorator above @api"):
        Service.__corkserve__.application()
    with pytest.raises(ConfigurationError, match="needs `self`"):

        @corkserve.api
        def forgot(text: str, count: int = 1) -> str: ...


def test_a_function_that_returns_a_generator_streams():
    from starlette.testclient import TestClient

    async def letters():
        yield "c"
        yield "d"

    @corkserve.service
    class Service:
        @corkserve.api
        def plain(self) -> Generator[str, None, None]:
            return (letter for letter in "ab")

        @corkserve.api
        async def awaited(self) -> AsyncGenerator[str, None]:
            return letters()

    with TestClient(Service.to_asgi()) as client:
        assert client.post("/plain").text + client.post("/awaited").text == "abcd"
