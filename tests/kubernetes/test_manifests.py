"""What `corkserve kubernetes` prints. test_control_plane.py asks Kubernetes what it thinks."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corkserve.kubernetes.names import release_name, runner_names
from tests.kubernetes.printing import AWKWARD, environment, printed, printed_source, run
from tests.support.serving import ROOT

SERVICE_NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
LONG = "x" * 80
PLAIN = """
    import corkserve

    @corkserve.service
    class Echo:
        @corkserve.api
        def echo(self, text: str) -> str:
            return text
"""


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return printed_source(AWKWARD, tmp_path_factory.mktemp("awkward"), env={"REGION": "hidden"})


@given(st.text(), st.sets(st.text() | st.text("aA_-. 1", max_size=3) | st.text("ab", min_size=70)))
def test_any_names_become_different_names_of_services(service, runners):
    release = release_name(None, service)
    names = [release, *runner_names(release, runners).values()]
    assert all(SERVICE_NAME.fullmatch(name) for name in names)
    assert len(set(names)) == len(runners) + 1
    # So no name of another release can be one of these.
    assert {name.partition("--")[0] for name in names} == {release_name(release, "")}


def test_ordinary_names_stay_readable():
    assert release_name(None, "HTTPGateway") == "http-gateway"
    assert release_name(None, "3d_pose") == "corkserve-3d-pose"
    assert runner_names("a", ["TextModel", "resnet_v1"]) == {
        "TextModel": "a--text-model",
        "resnet_v1": "a--resnet-v1",
    }


def test_callers_are_told_the_headless_service_of_each_runner_that_they_need(awkward):
    def links(name):
        found = (re.fullmatch("--depends=(.*)=(.*)", a) for a in awkward.container(name)["args"])
        return dict(each.groups() for each in found if each)

    parts = ["text_model", "TextModel", f"{LONG}1", f"{LONG}2", "模型"]
    hosts = {runner: awkward.name_of(runner) for runner in ["Y", *parts]}
    assert links("y") == {runner: f"tcp://{host}:3000" for runner, host in hosts.items()}
    assert set(links(hosts["Y"])) == set(parts)
    assert links(hosts["TextModel"]) == {}
    services = awkward.all("Service")
    assert {n for n, s in services.items() if "clusterIP" in s["spec"]} == set(hosts.values())
    assert services["y"]["spec"]["ports"] == [{"name": "http", "port": 80, "targetPort": 3000}]


def test_resources_follow_the_settings(awkward):
    def resources(runner):
        return awkward.container(awkward.name_of(runner))["resources"]

    limits = {"memory": "2304Mi", "nvidia.com/gpu": "2"}  # 2Gi, and 256Mi for the server.
    assert resources("text_model") == {"requests": {"cpu": "1500m", **limits}, "limits": limits}
    assert resources("TextModel")["limits"] == {"memory": "543Mi", "nvidia.com/gpu": "1"}
    assert resources(f"{LONG}1") == {"requests": {"cpu": "3"}}
    assert resources("模型") == {"requests": {"cpu": "1"}}
    assert "text_model gets any 2, not [2, 5]" in awkward.stderr
    assert "TextModel asks for 0.5 of a GPU" in awkward.stderr
    overrides = json.loads(awkward.container("y")["env"][0]["value"])
    assert overrides["runners.text_model.resources.gpu"] == 2  # A pod has no device 5.
    shared = {"name": "shm", "mountPath": "/dev/shm"}
    assert awkward.container(awkward.name_of("TextModel"))["volumeMounts"] == [shared]
    tolerant = {name for name in awkward.all("Deployment") if "tolerations" in awkward.pod(name)}
    assert tolerant == {awkward.name_of("text_model"), awkward.name_of("TextModel")}


def test_autoscalers_count_pods_and_own_the_replicas(awkward):
    def autoscaler(runner):
        return awkward.spec("HorizontalPodAutoscaler", awkward.name_of(runner))

    bounded, plain = autoscaler("text_model"), autoscaler("TextModel")
    assert (bounded["minReplicas"], bounded["maxReplicas"]) == (2, 4)  # 3 to 9 workers, in twos.
    assert "at most 8 and not 9" in awkward.stderr
    assert bounded["behavior"]["scaleDown"]["stabilizationWindowSeconds"] == 3600
    assert (plain["minReplicas"], plain["maxReplicas"]) == (1, 4)
    assert plain["behavior"]["scaleDown"]["stabilizationWindowSeconds"] == 60
    assert plain["metrics"][0]["pods"]["target"]["averageValue"] == "700m"
    assert autoscaler("Y")["metrics"][0]["type"] == "ContainerResource"  # It is only async.
    assert not any("replicas" in each["spec"] for each in awkward.all("Deployment").values())


@pytest.mark.parametrize(
    ("options", "kinds"),
    [("", ["Pods", "ContainerResource"]), ("runners.traffic.concurrency=8", ["Pods"])],
)
def test_calls_that_the_load_leaves_out_are_followed_by_cpu_use(tmp_path, options, kinds):
    source = f"""{PLAIN}
        @corkserve.api
        async def wait(self) -> int: ...
    """
    env = {"BENTOML_CONFIG_OPTIONS": f"runners.resources.gpu=1 {options}"}
    result = printed_source(source, tmp_path, env=env)
    metrics = result.spec("HorizontalPodAutoscaler", "echo--echo")["metrics"]
    assert [each["type"] for each in metrics] == kinds
    assert ("set its traffic.concurrency" in result.stderr) == (not options)


def test_sequences_are_followed_by_their_load_alone(tmp_path):
    source = f"""{PLAIN}
        @corkserve.api(max_sequences=4)
        async def generate(self):
            yield "a"
    """
    metrics = printed_source(source, tmp_path).spec("HorizontalPodAutoscaler", "echo--echo")
    assert [each["type"] for each in metrics["metrics"]] == ["Pods"]


def test_required_variables_come_from_the_secret_and_reach_only_their_pods(awkward):
    def secret_variables(name):
        return {each["name"] for each in awkward.container(name)["env"] if "valueFrom" in each}

    everywhere = {"CORKSERVE_RUNNER_TOKEN", "REGION"}
    assert secret_variables("y") == secret_variables(awkward.name_of(f"{LONG}2")) == everywhere
    assert secret_variables(awkward.name_of("TextModel")) == everywhere | {"HF_TOKEN"}
    assert "hidden" not in awkward.text + awkward.stderr
    assert set(re.findall(r"--from-literal=(\w+)", awkward.stderr)) == everywhere | {"HF_TOKEN"}


def test_stdout_holds_only_the_manifests(tmp_path):
    noisy = """
    import atexit, os, subprocess
    print("by print")
    os.write(1, b"by descriptor\\n")
    subprocess.run(["echo", "by child"])
    atexit.register(print, "by exit")
    """
    result = printed_source(noisy + PLAIN, tmp_path)
    assert "by " not in result.text and len(result.objects) == 8
    assert len(re.findall("^by ", result.stderr, re.MULTILINE)) == 4


CONFIGURED = """
    import corkserve

    @corkserve.service(workers=3, resources={"cpu": 2}, threads="${THREADS}")
    class Inner:
        @corkserve.api(batchable=True, max_batch_size=8, strategy="fixed_window",
                       strategy_options={"max_wait_ms": 5})
        def a(self, rows: list[int]) -> list[int]: ...

        @corkserve.api(batchable=True, buckets=[2, 4])
        def b(self, rows: list[int]) -> list[int]: ...

    @corkserve.service(resources={"cpu": 1})
    class Outer:
        inner = corkserve.depends(Inner)

        @corkserve.api
        def c(self) -> int: ...
"""
CONFIGURATION = """
api_server:
  auth_token: ${TOKEN}
  admin_token: hush-admin
  timeout_graceful_shutdown: 100
  tracing: {otlp: {http: {headers: {x-key: hush-header}}}, excluded_urls: ["^/a$", "$$", "$${b}"]}
  logging.access.skip_paths: ["/$(NVIDIA_VISIBLE_DEVICES)", "/$(CORKSERVE_RUNNER_TOKEN)"]
  metrics.duration: {min: 0.1, max: 10, factor: 10}
runners:
  metrics.namespace: only_runners
  batching: {max_batch_size: 16, max_latency_ms: "${LATENCY:-70}"}
services:
  Outer: {traffic.timeout: 7}
  inner:
    workers: null
    methods:
      a: {target_latency_ms: 3, buckets: {limit: 2}}
      b: {buckets: null}
"""
PRINT_SETTINGS = """
import dataclasses, json, pathlib
from corkserve.configuration.resolve import resolve
from corkserve.framework.startup.targets import load_target
settings = resolve(load_target(".", pathlib.Path()).declared()).settings
print(json.dumps(dataclasses.asdict(settings)))
"""


def test_pods_get_the_settings_that_are_in_force_and_no_secret_is_printed(tmp_path):
    def settings(env):
        command = [sys.executable, "-c", PRINT_SETTINGS]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))

    (tmp_path / "settings.yaml").write_text(CONFIGURATION)
    here = {
        "BENTOML_CONFIG": "settings.yaml",
        "BENTOML_CONFIG_OVERRIDES": '{"services": {"Inner": {"batch_timeout_s": 11}}}',
        "CORKSERVE_CONFIG_OPTIONS": "runners.batch_timeout_s=12",
        "BENTOML_API_WORKERS": "2",
        "CORKSERVE_RUNNER_TOKEN": "hush-runner-token",
        "TOKEN": "hush-token",
        "THREADS": "4",
    }
    result = printed_source(CONFIGURED, tmp_path, env=here)
    assert "hush" not in result.text + result.stderr
    secret = {
        "CORKSERVE_RUNNER_TOKEN": "hush-runner-token",
        "API_SERVER_AUTH_TOKEN": "hush-token",
        "API_SERVER_ADMIN_TOKEN": "hush-admin",
        "API_SERVER_TRACING_OTLP_HTTP_HEADERS": "x-key=hush-header",
        "THREADS": "4",
    }
    container = result.container("outer--inner")
    expected = settings(here)
    assert expected["runners"]["Inner"]["methods"]["a"]["buckets"] == [4, 8]
    expected["server"]["shutdown_delay_s"] = 10
    assert settings(environment(container, {"outer-secrets": secret})) == expected
    assert result.pod("outer--inner")["terminationGracePeriodSeconds"] > 10 + 100 + 3 * 5
    assert result.container("outer")["resources"] == {"requests": {"cpu": "2", "memory": "512Mi"}}


def test_a_legacy_runner_gets_the_workers_and_devices_that_it_would_use(tmp_path):
    source = """
        import corkserve as bentoml
        from corkserve.io import JSON

        def runner(name, resources, has_threads):
            class Model(bentoml.Runnable):
                SUPPORTED_RESOURCES, SUPPORTS_CPU_MULTI_THREADING = resources, has_threads

                @bentoml.Runnable.method(batchable=True)
                def run(self, rows): ...
            return bentoml.Runner(Model, name=name)

        both = ("nvidia.com/gpu", "cpu")
        runners = [runner("gpu", both, True), runner("idle", both, True)]
        svc = bentoml.Service("gpu", runners=[*runners, runner("cpu", ("cpu",), False)])

        @svc.api(input=JSON(), output=JSON())
        def ask(body): ...
    """
    options = (
        "runners.gpu.resources.gpu=2 runners.cpu.resources.gpu=1 "
        "runners.workers_per_resource=2 runners.max_workers=12"
    )
    result = printed_source(source, tmp_path, env={"BENTOML_CONFIG_OPTIONS": options})
    requests = {n: result.container(n)["resources"]["requests"] for n in result.all("Deployment")}
    assert requests["gpu--gpu"] == {"cpu": "4", "nvidia.com/gpu": "2"}
    assert requests["gpu--cpu"] == requests["gpu--gpu-api"] == {"cpu": "1"}
    assert result.spec("HorizontalPodAutoscaler", "gpu--gpu")["maxReplicas"] == 3
    assert result.spec("HorizontalPodAutoscaler", "gpu--cpu")["maxReplicas"] == 6
    assert "idle can use a GPU, and gets none" in result.stderr


def test_a_triton_model_for_a_gpu_asks_for_one_though_this_machine_shows_none(tmp_path):
    model = shutil.copytree(ROOT / "examples/triton/models/word_count", tmp_path / "models/words")
    text = (model / "config.pbtxt").read_text()
    text = re.sub(r"(?m)^(name|instance_group)\b.*", "", text)
    (model / "config.pbtxt").write_text(f"{text}\ninstance_group [{{ kind: KIND_GPU }}]")
    result = printed(tmp_path, "models")
    limits = [
        result.container(name)["resources"].get("limits") for name in result.all("Deployment")
    ]
    assert limits == [None, {"nvidia.com/gpu": "1"}]
    assert "picks the devices" not in result.stderr


def test_client_certificates_and_no_metrics_change_the_probes_and_the_scaling(tmp_path):
    options = (
        "api_server.ssl.certfile=c.pem api_server.ssl.ca_certs=a.pem api_server.ssl.cert_reqs=2 "
        "api_server.metrics.enabled=false api_server.http.host=::"
    )
    result = printed_source(PLAIN, tmp_path, env={"BENTOML_CONFIG_OPTIONS": options})
    assert "tcpSocket" in result.container("echo")["livenessProbe"]
    assert "--host=::" in result.container("echo--echo")["args"]
    assert "ca.crt" in result.secret_commands[1]
    assert "prometheus.io" not in result.text and "load_ratio" not in result.text


def test_a_path_is_made_relative_to_the_images_folder(tmp_path):
    result = printed(tmp_path, f"{ROOT}/examples/pipeline/service.py:Scorer", "--working-dir", ROOT)
    assert result.container("scorer")["args"][1] == "examples/pipeline/service.py:Scorer"
    assert str(ROOT) not in result.text


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([ROOT / "examples/pipeline"], "", "Give --working-dir the folder that is copied there"),
        (["--name", "My_App"], "", "Try my-app."),
        (["--name", "reviews--scorer"], "", "Try reviews-scorer."),
        (["--image", "two words"], "", "--image must be an image's name"),
        ([], "runners.workers=cpu_count", "Set its resources.cpu"),
        (["--working-dir", "inferless"], "", "give `inferless --working-dir"),
    ],
)
def test_a_mistake_prints_its_fix_and_no_manifest(tmp_path, arguments, options, message):
    shutil.copytree(ROOT / "examples/inferless", tmp_path / "inferless")
    (tmp_path / "service.py").write_text(PLAIN.replace("\n    ", "\n"))
    done = run(tmp_path, *arguments, env={"BENTOML_CONFIG_OPTIONS": options})
    assert done.returncode != 0 and done.stdout == ""
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_lone_pod_with_a_memory_limit_gets_a_notice(awkward):
    (notice,) = [line for line in awkward.stderr.splitlines() if "whole container" in line]
    assert "TextModel may have one pod" in notice and notice.endswith("min_workers to 2.")


def test_only_the_api_server_gets_the_grpc_port(tmp_path):
    out = printed_source(PLAIN, tmp_path, env={"BENTOML_CONFIG_OPTIONS": "api_server.grpc_port=90"})
    assert out.spec("Service", "echo")["ports"][1] == {
        "name": "grpc",
        "port": 90,
        "targetPort": 8001,
    }
    api, runner = out.container("echo"), out.container(out.name_of("Echo"))
    assert "--grpc-port=8001" in api["args"] and api["ports"][1]["containerPort"] == 8001
    assert "grpc" not in json.dumps(runner)


def test_tasks_with_no_shared_store_get_a_notice(tmp_path):
    out = printed_source(PLAIN.replace("corkserve.api", "corkserve.task"), tmp_path)
    assert "Set api_server.tasks.url to a PostgreSQL database" in out.stderr
