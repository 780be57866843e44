import pytest

from corkserve.configuration.resolve import Declared

APPLICATION = [
    Declared("Front", {}, {"ask": {}}, "service", batchable=()),
    Declared("Embedder", {}, {"embed": {}, "info": {}}, "service", batchable={"embed"}),
]


def test_yaml_overrode_code(load):
    resolved = load("runners.embedder.batching.max_batch_size: 16", method={"max_batch_size": 8})
    assert resolved.notices == [
        "c.yaml:1 overrides the code of Embedder.embed: batching.max_batch_size is 16, not 8."
    ]


def test_traffic_is_mentioned_once_though_it_has_two_owners(load):
    assert len(load(BENTOML_TIMEOUT="9", code={"traffic": {"timeout": 5}}).notices) == 1


def test_code_overrode_global_yaml(load):
    (notice,) = load("runners.batching.max_batch_size: 16", method={"max_batch_size": 8}).notices
    assert "overrides c.yaml:1" in notice
    assert notice.endswith("set services.Embedder.methods.embed.batching.max_batch_size.")


def test_agreement_and_flags_need_no_notice(load):
    resolved = load(
        "services.Embedder.workers: 2",
        code={"workers": 2, "http": {"port": 1}},
        flags={"http.port": (2, "--port")},
    )
    assert resolved.notices == []


def test_bentoml_keys_with_no_effect_share_one_notice(load):
    resolved = load(
        """
        tracing: {zipkin: {endpoint: "${UNSET}"}}
        monitoring: {enabled: null}
        api_server: {grpc: {port: 1}, max_runner_connections: 16}
        runners: {logging: {access: {enabled: true}}}
        """,
        code={"resources": {"gpu_type": "nvidia-l4", "cpu": 1}},
    )
    assert resolved.notices == [
        "These BentoML settings are accepted but have no effect: resources.gpu_type, "
        "tracing.zipkin, "
        "api_server.grpc, api_server.max_runner_connections, runners.logging."
    ]


def test_old_spellings(load):
    resolved = load(
        """
        api_server:
          port: 81
          cors: {enabled: true, access_control_allow_origin: "*"}
        runners:
          embedder: {timeout: 5}
        """
    )
    server = resolved.settings.server
    assert (server.http.port, server.traffic.timeout_s) == (81, 5)
    assert server.http.cors.access_control_allow_origins == ("*",)
    assert (
        resolved.notices[0]
        == "c.yaml:2: api_server.port is an old spelling of api_server.http.port."
    )
    assert len(resolved.notices) == 4


@pytest.mark.parametrize(
    ("section", "keys", "reason"),
    [
        ("services.Embeder", "{workers: 2, threads: 2}", "Did you mean Embedder?"),
        ("runners.bert.v2", "{workers: 2}", "The names are: Front, Embedder."),
        ("services.Embedder.methods.embd", "{max_batch_size: 2}", "Did you mean embed?"),
        ("services.Embedder.methods.info", "{max_batch_size: 2}", "batchable=True."),
        ("services.Front.batching", "{max_batch_size: 2}", "batchable=True."),
        ("services.Embedder.http", "{port: 2}", "only Front answers HTTP requests."),
    ],
)
def test_sections_that_reach_nothing(load, section, keys, reason):
    resolved = load(f"{section}: {keys}", declared=APPLICATION)
    (notice,) = resolved.notices
    assert notice.startswith(f"c.yaml:1: {section} has no effect") and notice.endswith(reason)
    assert resolved.settings == load(declared=APPLICATION).settings


def test_an_empty_file(load):
    assert load("# nothing\n").notices == ["BENTOML_CONFIG names c.yaml, which holds no settings."]
