import asyncio

import pytest

import corkserve as bentoml
from corkserve import exceptions
from corkserve.io import JSON, Multipart, Text


class Words(bentoml.Runnable):
    def __init__(self, glue="-"):
        self.glue = glue

    @bentoml.Runnable.method(batchable=True)
    def join(self, left, right, *, upper=False):
        joined = [a + self.glue + b for a, b in zip(left, right, strict=True)]
        return [word.upper() for word in joined] if upper else joined

    @bentoml.Runnable.method
    async def __call__(self, first, /, second=2, *more, **named):
        return first, second, more, named

    @bentoml.Runnable.method()
    def spell(self, word):
        yield from word


@pytest.fixture
def runner():
    runner = bentoml.Runner(Words, runnable_init_params={"glue": "+"})
    runner.init_local(quiet=True)
    return runner


def test_a_local_runner_is_called_in_every_way(runner):
    async def calls():
        joined = await runner.join.async_run(right=["b"], left=["a"], upper=True)
        return joined, await runner.async_run(1), [c async for c in runner.spell.async_stream("ab")]

    assert asyncio.run(calls()) == (["A+B"], (1, 2, (), {}), ["a", "b"])
    assert runner.run(*range(12), z=1) == (0, 1, tuple(range(2, 12)), {"z": 1})
    assert list(runner.spell.run("ab")) == ["a", "b"]
    with pytest.raises(TypeError, match="two values for 'left'"):
        runner.join.run(["a"], left=["a"])


def test_a_runner_says_when_it_is_not_running(runner):
    with pytest.raises(exceptions.StateException, match="already"):
        runner.init_local()
    runner.destroy()
    with pytest.raises(exceptions.StateException, match="init_local"):
        runner.run(1)
    with pytest.raises(AttributeError, match="join, __call__, spell"):
        runner.predict  # noqa: B018


def test_a_subclass_has_its_parents_methods_and_does_not_change_them():
    class More(Words):
        pass

    More.add_method(lambda self, word: self.join([word], [word])[0], "twice")
    runner = bentoml.Runner(More)
    runner.init_local(quiet=True)
    assert (runner.name, runner.twice.run("a")) == ("more", "a-a")
    assert not hasattr(bentoml.Runner(Words), "twice")


def test_a_methods_own_limits_beat_the_runners():
    limits = {"max_batch_size": 8, "max_latency_ms": 50}
    runner = bentoml.Runner(Words, **limits, method_configs={"join": {"max_batch_size": 4}})
    declared = bentoml.Service("s", runners=[runner]).__corkserve__.application().declared()[1]
    assert declared.methods["join"] == {"max_batch_size": 4, "max_latency_ms": 50}
    assert (declared.kind, list(declared.batchable)) == ("runner", ["join"])


def add(function, input=None, output=None):
    bentoml.Service("s").api(input or JSON(), output or JSON())(function)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: bentoml.Runner(Words()), "subclass of Runnable"),
        (lambda: bentoml.Runner(bentoml.Runnable), "no methods"),
        (lambda: bentoml.Runner(Words, name="a b"), "runner's name"),
        (lambda: bentoml.Runner(Words, method_configs={"jion": {}}), "'jion'"),
        (lambda: bentoml.Runner(Words, scheduling_strategy=object), "not part of corkserve"),
        (lambda: bentoml.legacy.GrpcServer("s"), "not supported"),
        (lambda: bentoml.Runnable.method(True), "by keyword"),
        (lambda: bentoml.Service("s", runners=[Words]), "to_runner"),
        (lambda: add(json_only, JSON), "brackets"),
        (lambda: add(Words.join.function), "optionally `ctx`"),
        (lambda: add(json_only, Multipart(a=Text())), "must take a and"),
        (lambda: add(Words.spell.function), "output must be Text"),
    ],
)
def test_mistakes_are_named_when_they_are_written(mistake, message):
    with pytest.raises(exceptions.CorkserveException, match=message):
        mistake()


def json_only(body):
    return body
