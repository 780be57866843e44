"""Where a rollout cannot work, the command says why and what to do instead."""

import dataclasses
import socket

import pytest

import corkserve
from corkserve.configuration.bundled import BUNDLE_VARIABLE, Bundled
from corkserve.framework.rollouts import why_no_rollouts
from corkserve.framework.startup.layout import arrange
from tests.support.rollouts import Operator, environment, save
from tests.support.serving import ROOT, serve, serve_source


@corkserve.service
class Echo:
    @corkserve.api
    def echo(self, text: str) -> str:
        return text


def test_only_source_on_one_host_with_an_admin_token_has_them(tmp_path, monkeypatch):
    def why(**fields):
        deployment = arrange(application, {}, tmp_path).deployment
        return why_no_rollouts(application, dataclasses.replace(deployment, **fields))

    application = Echo.__corkserve__.application()
    assert "admin_token" in why()
    monkeypatch.setenv("BENTOML_CONFIG_OPTIONS", "api_server.admin_token=secret")
    assert why() is None
    assert "on Ray" in why(is_on_ray=True)
    assert "runner servers" in why(hosted="Echo") and "runner servers" in why(remotes={"Echo": ()})
    monkeypatch.setenv(BUNDLE_VARIABLE, Bundled("echo").as_variable()[BUNDLE_VARIABLE])
    assert "runs a bundle" in why()


@pytest.mark.full
def test_a_triton_model_shows_its_version_and_has_no_rollouts(tmp_path):
    with serve("word_count", ROOT / "examples/triton/models", env=environment(tmp_path)) as server:
        assert server.get("/status.json").json()["workers"][0]["models"] == ["word_count:1"]
        assert "--model-control-mode" in Operator(server).run("start", "word_count", exit_code=1)


@pytest.mark.full
def test_a_command_on_a_fixed_port_cannot_run_twice(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    source = f"""
        import sys
        import corkserve

        @corkserve.service(http={{"proxy_port": {port}}}, endpoints={{"livez": "/"}})
        class Files:
            stored = corkserve.models.BentoModel("m")

            def __command__(self):
                return [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "$PORT"]
    """
    save(tmp_path, "m:a")
    with serve_source(source, tmp_path, env=environment(tmp_path)) as server:
        save(tmp_path, "m:b")
        assert "Set http.proxy_port to 0" in Operator(server).run("start", "m", exit_code=1)
        assert server.get("/service.py").is_success
