import contextlib
import os

from corkserve import picklable_model
from corkserve.configuration.environment import SERVER_FOLDER_VARIABLE
from tests.support.collector import Collector, attributes
from tests.support.serving import serve_source, wait_until

SOURCE = """
    import corkserve as bentoml

    runner = bentoml.picklable_model.get("m:latest").to_runner()
    Model = bentoml.runner_service(runner, workers=1)

    @bentoml.service
    class Front:
        model = bentoml.depends(Model)
        eager = bentoml.models.get("m")
        lazy = bentoml.models.BentoModel("m:latest")

        @bentoml.api
        def versions(self) -> dict:
            version, pid = self.model.__call__()
            return {
                "runner": version,
                "pid": pid,
                "attributes": [self.eager.tag.version, self.lazy.tag.version],
                "asked_now": bentoml.models.get("m").tag.version,
            }
"""


def save(version):
    picklable_model.save_model(f"m:{version}", lambda: (version, os.getpid()))


def test_latest_is_one_version_for_as_long_as_a_server_runs(home, tmp_path):
    save("one")
    collector = Collector()
    env = {"CORKSERVE_HOME": str(home), "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    env["OTEL_TRACES_SAMPLER"] = "always_on"
    with contextlib.closing(collector), serve_source(SOURCE, tmp_path, env=env) as server:
        save("two")
        before = server.post("/versions").json()
        server.children()["m:1"].kill()
        wait_until(lambda: server.post("/versions").json().get("pid") not in (None, before["pid"]))
        after = server.post("/versions").json()
        workers = server.get("/status.json").json()["workers"]
        assert [each["models"] for each in workers] == [["m:one"], ["m:one"]]
        assert server.metric("corkserve_model_info", model="m", version="one") == 2
        server.wait_for_log(r"m:1.*Loaded m:one\.", count=2)
        assert server.stop() == 0  # Which sends the last spans.
    models = {span.name: attributes(span).get("corkserve.models") for span in collector.spans}
    assert models["Front.versions"] == models["m.__call__"] == "m:one"
    for seen in (before, after):
        assert (seen["runner"], seen["attributes"]) == ("one", ["one", "one"])
        assert seen["asked_now"] == "two"


def test_a_save_at_start_up_moves_the_pin(home, tmp_path, monkeypatch):
    save("one")
    monkeypatch.setenv(SERVER_FOLDER_VARIABLE, str(tmp_path))
    assert picklable_model.get("m").tag.version == "one"
    save("two")
    assert picklable_model.get("m").tag.version == "two"
