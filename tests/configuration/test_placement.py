import pytest


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("runners.batching.max_batchsize", "runners.batching.max_batch_size"),
        ("runners.batching.max-batch-size", "runners.batching.max_batch_size"),
        ("runners.batching.max_latency", "runners.batching.max_latency_ms"),
        ("runners.bacthing.max_batch_size", "runners.batching.max_batch_size"),
        ("runners.trafic.timeout", "runners.traffic.timeout"),
        ("runners.max_batch_size", "runners.batching.max_batch_size"),
        ("runners.embedder.max_batch_size", "runners.embedder.batching.max_batch_size"),
        ("services.Embedder.wokers", "services.Embedder.workers"),
        ("services.Other.wokers", "services.Other.workers"),
        (
            "services.Embedder.methods.embed.bukets",
            "services.Embedder.methods.embed.batching.buckets",
        ),
        ("api_server.http.Port", "api_server.http.port"),
        ("api_server.batching.max_batch_size", "runners.batching.max_batch_size"),
        ("apiserver.http.port", "api_server.http.port"),
        ("runers.workers", "runners.workers"),
        ("batching.enabled", "runners.batching.enabled"),
        ("runners.http.port", "api_server.http.port"),
    ],
)
def test_unknown_key_suggests_the_nearest(error, written, meant):
    assert error(f"{written}: 1") == f"c.yaml:1: unknown key {written}. Did you mean {meant}?"


def test_the_line_is_the_typos(error):
    file = """
        api_server:
          backlog: 1
          htp:
            # the port
            port: 1
        """
    assert error(file).startswith("c.yaml:3: unknown key api_server.htp.port.")


def test_with_nothing_near_the_choices_are_listed(error):
    assert error("api_server.http.zzz: 1").endswith(
        "keys at that level are cors, host, port, response."
    )
    assert error("zzz: 1").endswith("are api_server, runners, services.")


def test_unknown_arguments_in_code(error):
    assert error(code={"trafic": {"timeout": 1}}) == (
        "code of Embedder: unknown key trafic.timeout. Did you mean traffic.timeout?"
    )
    assert error(method={"max_batch": 1}).startswith(
        "code of Embedder.embed: unknown key max_batch."
    )


@pytest.mark.parametrize("key", ["runners", "runners.batching", "services.Embedder"])
def test_a_value_where_a_section_belongs(error, key):
    assert error(f"{key}: true").startswith(f"c.yaml:1: {key} is a section")


def test_a_section_where_a_value_belongs(error):
    assert "api_server.backlog must be a whole number" in error("api_server.backlog: {size: 1}")
