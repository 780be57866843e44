"""The printed containers' commands and variables, run as processes on loopback."""

import contextlib
import json
import re
import shutil
import signal
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.kubernetes.printing import printed, printed_source, start
from tests.support.serving import ROOT, wait_until
from tests.support.tls import certificate

TOKEN = {"CORKSERVE_RUNNER_TOKEN": "a-token-for-these-tests"}
# A name with a dot, as in a Triton repository, must stay one name in the settings and the flags.
ON_A_GPU = """
    import os
    import corkserve

    @corkserve.service(name="resnet.v1", workers=2, resources={"gpu": 1}, envs=[{"name": "REGION"}])
    class Model:
        @corkserve.api(batchable=True)
        def region(self, rows: list[int]) -> list[str]:
            return [os.environ["REGION"] for _ in rows]

        @corkserve.api
        def other(self) -> int: ...
"""


@contextlib.contextmanager
def running(result, secrets, folder, mounts=None):
    """Every Deployment's container, by name. Only addresses and mounted paths are changed."""
    with contextlib.ExitStack() as stack:
        servers, moved = {}, dict(mounts or {})
        for name in reversed(result.all("Deployment")):  # Callers come first, and need the ports.
            text = json.dumps(result.container(name))
            for old, new in moved.items():
                text = text.replace(old, new)
            here = ("--host=127.0.0.1", "--port=0")
            servers[name] = stack.enter_context(start(json.loads(text), secrets, folder, *here))
            # With the signal that closes it, that makes two, which cut its delay short.
            stack.callback(servers[name].send_signal, signal.SIGTERM)
            moved[f"//{name}:3000"] = servers[name].url.partition(":")[2]
        for name, server in servers.items():
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                path = result.container(name)[probe]["httpGet"]["path"]
                wait_until(lambda s=server, p=path: s.get(p).is_success, f"{name} passes {probe}")
        yield servers


def test_the_pipeline_answers_from_four_containers():
    result = printed(ROOT, "examples/pipeline")
    with running(result, {"reviews-secrets": TOKEN}, ROOT) as servers:
        api = servers["reviews"]
        for text, is_positive in [("great and sturdy", True), ("flimsy, want a refund", False)]:
            assert api.post("/review", {"text": text}).json()["is_positive"] is is_positive
        assert set(api.children()) == {"api:1"}  # It runs no model itself.

        scaler = result.spec("HorizontalPodAutoscaler", "reviews--scorer")
        metric = scaler["metrics"][0]["pods"]["metric"]["name"]
        wait_until(lambda: servers["reviews--scorer"].metric(metric) > 0, "the load is exported")

        api.send_signal(signal.SIGTERM)  # Its proxies have yet to hear of it.
        wait_until(lambda: api.get("/readyz").status_code == 503, "it is leaving")
        reply = api.post("/review", {"text": "good"})
        assert (reply.json()["is_positive"], reply.headers["connection"]) == (True, "close")


def test_a_gpu_service_with_tls_and_secrets_is_printed_where_none_of_them_exist(tmp_path):
    options = "api_server.ssl.certfile=no.pem api_server.auth_token=here"
    result = printed_source(ON_A_GPU, tmp_path, env={"BENTOML_CONFIG_OPTIONS": options})
    assert result.container("resnet-v1--resnet-v1")["resources"]["limits"] == {
        "nvidia.com/gpu": "1"
    }

    # For a public name only, and from an authority that no pod knows.
    for file, name in zip(
        certificate(tmp_path, "api.example"), ("tls.crt", "tls.key"), strict=True
    ):
        file.rename(tmp_path / name)
    mounts = {result.container("resnet-v1")["volumeMounts"][0]["mountPath"]: str(tmp_path)}
    secret = TOKEN | {"REGION": "north", "API_SERVER_AUTH_TOKEN": "there"}
    with running(result, {"resnet-v1-secrets": secret}, tmp_path, mounts) as servers:
        api = servers["resnet-v1"]
        assert (
            api.url.startswith("https:") and api.post("/region", {"rows": [1]}).status_code == 401
        )
        reply = api.post("/region", {"rows": [1]}, headers={"authorization": "Bearer there"})
        assert reply.json() == ["north"]


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("promtool"), reason="install prometheus")
def test_the_adapters_rule_gives_each_pod_the_mean_load_of_its_workers(tmp_path):
    values = yaml.safe_load((ROOT / "deploy/kubernetes/prometheus-adapter.yaml").read_text())
    (rule,) = values["rules"]["custom"]
    metric = rule["seriesQuery"].partition("{")[0]
    result = printed_source(ON_A_GPU, tmp_path)
    with running(result, {"resnet-v1-secrets": TOKEN | {"REGION": "north"}}, tmp_path) as servers:
        text = servers["resnet-v1--resnet-v1"].get("/metrics").text
    (family,) = (each for each in text_string_to_metric_families(text) if each.name == metric)
    loads = {("1", "region"): 0.5, ("1", "other"): 0.25, ("2", "region"): 1.25, ("2", "other"): 0}

    series = []
    for pod, job, times in [("a", "one", 1), ("a", "two", 1), ("b", "one", 2), ("c", "one", 9)]:
        for sample in family.samples:
            labels = sample.labels | {"namespace": "ns", "pod": pod, "job": job}
            load = times * loads[labels["worker_index"], labels["method_name"]]
            written = ",".join(f'{name}="{value}"' for name, value in labels.items())
            series.append({"series": f"{metric}{{{written}}}", "values": str(load)})
    filled = {"Series": metric, "GroupBy": "pod", "LabelMatchers": 'namespace="ns",pod=~"a|b"'}
    query = re.sub(r"<<\.(\w+)>>", lambda found: filled[found[1]], rule["metricsQuery"])
    expected = [{"labels": '{pod="a"}', "value": 1}, {"labels": '{pod="b"}', "value": 2}]
    check = {"expr": query, "eval_time": "0m", "exp_samples": expected}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [case]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)
