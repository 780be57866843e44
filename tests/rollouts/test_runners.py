"""Rollouts of runners, whose models are found when the module is imported."""

import shutil

import pytest

from corkserve import picklable_model
from tests.support.rollouts import Operator, environment
from tests.support.serving import serve_source, wait_until

pytestmark = pytest.mark.full

SOURCE = """
    import corkserve as bentoml
    from corkserve.io import JSON

    saved = bentoml.picklable_model.get("m:latest")
    runner = saved.to_runner()
    svc = bentoml.Service("front", runners=[runner])

    @svc.api(input=JSON(), output=JSON())
    async def ask(_):
        return [saved.tag.version, await runner.async_run()]
"""


def test_a_runner_and_its_caller_move_together(tmp_path, monkeypatch):
    def save(version, **options):
        def model():
            return version

        model.explain = model
        return picklable_model.save_model(f"m:{version}", model, **options)

    def ask():
        return server.post("/ask", {}).json()

    monkeypatch.setenv("CORKSERVE_HOME", str(tmp_path))
    first = save("a")
    with serve_source(SOURCE, tmp_path, env=environment(tmp_path, "runners.workers=1")) as server:
        operator = Operator(server)
        save("wider", signatures={"__call__": {}, "explain": {}})
        assert "gained or lost methods: explain" in operator.run("start", "m", exit_code=1)

        second = save("b")
        operator.run("start", "m", "--share", "50")
        wait_until(lambda: ask() == ["b", "b"])
        assert {tuple(ask()) for _ in range(20)} == {("a", "a"), ("b", "b")}
        models = [each["models"] for each in server.get("/status.json").json()["workers"]]
        assert sorted(models) == [[], [], ["m:a"], ["m:b"]]  # The API function loads none.
        operator.run("promote")
        operator.wait_for_end()

        shutil.rmtree(first.path)  # A new API server imports the module, and must not need it.
        server.children()["api:1"].kill()
        server.wait_for_log("api:1 is ready again")
        assert ask() == ["b", "b"]

        third = save("c")
        operator.run("start", "m", "--share", "100")
        shutil.rmtree(third.path)
        server.children()["m:1@3"].kill()
        operator.wait_for_end()
        assert ask() == [second.tag.version] * 2
        assert "It failed to load" in operator.run("status")
