import ssl

import pytest


class MyStrategy:
    pass


def strategy(settings):
    return settings.strategy, settings.strategy_options


def test_target_latency_shorthand(batching):
    assert strategy(batching("runner.batching.target_latency_ms: 0")) == (
        "target_latency",
        {"target_latency_ms": 0},
    )
    named = batching(method={"target_latency_ms": 5, "strategy": MyStrategy})
    assert strategy(named) == (MyStrategy, {"target_latency_ms": 5})


def test_limits_under_strategy_options(batching):
    result = batching("runners.batching.strategy_options: {max_batch_size: 7, max_latency: 90}")
    assert (result.max_batch_size, result.max_latency_ms, result.strategy_options) == (7, 90, {})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("strategy=adaptive", ("adaptive", {})),
        ("target_latency_ms=9", ("target_latency", {"target_latency_ms": 9})),
        ("strategy=fixed_window", ("fixed_window", {"max_wait_ms": 5})),
        ("strategy_options.max_wait_ms=null", ("fixed_window", {})),
        (
            "strategy_options.preferred_batch_sizes=[2, 4]",
            ("fixed_window", {"max_wait_ms": 5, "preferred_batch_sizes": (2, 4)}),
        ),
    ],
)
def test_options_stay_with_their_strategy(batching, options, expected):
    code = {"strategy": "fixed_window", "strategy_options": {"max_wait_ms": 5}}
    assert strategy(batching(method=code, options=f"runners.batching.{options}")) == expected


def test_options_written_without_a_strategy_wait_for_one(batching):
    result = batching(
        "runners.batching.strategy_options.max_wait_ms: 5", method={"strategy": "fixed_window"}
    )
    assert strategy(result) == ("fixed_window", {"max_wait_ms": 5})


def test_a_custom_strategy_gets_its_options_typed(batching):
    result = batching(
        """
        runners:
          batching:
            strategy: mine:Strategy
            strategy_options:
              decay: 1e-3
              label: "5"
              eager: yes
              depth: ${DEPTH:-2}
              weights: {1: 0.5, a.b: [x, 2]}
        """
    )
    assert result.strategy_options == {
        "decay": 0.001,
        "label": "5",
        "eager": True,
        "depth": 2,
        "weights": {1: 0.5, "a.b": ["x", 2]},
    }


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("[6, 2]", (2, 6, 24)),
        ("'2, 6'", (2, 6, 24)),
        ("${BUCKETS}", (1, 4, 24)),
        ("{strategy: Exponential, limit: '8'}", (1, 3, 6, 12, 24)),
        ("{strategy: linear, limit: 3, step: 5, min: 15}", (19, 24)),
        ("{manual_buckets: [24, 2]}", (2, 24)),
        ("[]", ()),
    ],
)
def test_buckets(load, written, expected):
    resolved = load(
        f"runners:\n  batching:\n    max_batch_size: 24\n    buckets: {written}", BUCKETS="[1, 4]"
    )
    assert resolved.settings.runners["Embedder"].methods["embed"].buckets == expected
    shown = resolved.values["services.Embedder.methods.embed.batching.buckets"]
    assert (shown.value, shown.source) == (list(expected), "c.yaml:4")


def test_a_bucket_list_and_a_bucket_rule_replace_each_other(batching):
    rule, listed = {"buckets": {"limit": 2}}, {"buckets": [10]}
    assert batching(method=rule, options="runners.batching.buckets=[10]").buckets == (10, 100)
    assert batching(method=listed, options="runners.batching.buckets.limit=2").buckets == (50, 100)
    assert batching(method=rule, options="runners.batching.buckets.step=4").buckets == (25, 100)
    assert batching(method=rule, options="runners.batching.buckets=null").buckets == ()


def test_a_bucket_above_the_maximum_names_both_sources(error):
    message = error("runners.batching.max_batch_size: 4", method={"buckets": [8]})
    assert message.startswith("code: Embedder.embed:")
    assert "max_batch_size" in message and "c.yaml:1" in message


def test_duration_buckets(load):
    def buckets(file, **layers):
        resolved = load(f"api_server.metrics.duration: {file}", **layers)
        return resolved.settings.server.metrics.duration_buckets_s

    assert buckets("{buckets: [1, 0.1, 1, inf]}") == (0.1, 1)
    rule = "{min: 0.1, max: 1, factor: 3, buckets: [7]}"
    assert buckets(rule) == (0.1, 0.3, 0.9, 1)
    assert buckets(rule, options="api_server.metrics.duration.buckets=[2]") == (2,)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("metrics.duration: {min: 1, max: 2}", "min, max and factor"),
        ("metrics.duration: {min: 2, max: 1, factor: 2}", "must be below max"),
        ("metrics.duration: {min: 1, max: 9, factor: 1.000001}", "Raise factor"),
        ("http.cors.enabled: true", "access_control_allow_origins"),
        ("ssl.enabled: true", "ssl.certfile"),
        ("ssl.keyfile: key.pem", "ssl.certfile"),
    ],
)
def test_keys_that_need_each_other(error, file, words):
    message = error(f"api_server.{file}")
    assert message.startswith("c.yaml:1: ") and words in message


def test_a_certificate_turns_tls_on_unless_it_is_turned_off(load):
    flags = {"ssl.certfile": ("cert.pem", "--ssl-certfile")}
    resolved = load(flags=flags)
    assert resolved.settings.server.ssl.enabled
    assert resolved.values["api_server.ssl.enabled"].source == "--ssl-certfile"
    assert not load("api_server.ssl.enabled: false", flags=flags).settings.server.ssl.enabled
    assert not load().settings.server.ssl.enabled


def test_tls_paths_from_outside_the_code_survive_a_change_of_folder(load, tmp_path):
    tls = load(
        "api_server.ssl.certfile: c.pem", code={"ssl": {"keyfile": "k.pem"}}
    ).settings.server.ssl
    assert (tls.certfile, tls.keyfile) == (str(tmp_path.resolve() / "c.pem"), "k.pem")


def test_default_ciphers_are_modern(load):
    settings = load().settings.server.ssl
    context = ssl.SSLContext(settings.version)
    context.set_ciphers(settings.ciphers)
    assert {cipher["aead"] for cipher in context.get_ciphers()} == {True}


def test_the_password_is_never_shown(load, error):
    resolved = load(
        "services.Embedder.ssl.keyfile_password: 0451",
        code={"ssl": {"keyfile_password": "hunter2"}},
    )
    assert resolved.settings.server.ssl.keyfile_password == "0451"
    assert resolved.notices
    assert "0451" not in repr(resolved) and "hunter2" not in repr(resolved)
    assert "hunter2" not in error("api_server.ssl.keyfile_password: [hunter2]")
    assert "hunter2" not in error('api_server.ssl.keyfile_password: "hunter2')


def test_more_workers_at_least_than_at_most(error):
    text = error("runners.min_workers: 3\nrunners.max_workers: 2")
    assert text.startswith(
        "c.yaml:1: min_workers of Embedder is 3, but max_workers is 2 (c.yaml:2)"
    )
