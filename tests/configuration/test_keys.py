"""The keys, the defaults and the settings say the same thing."""

import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import corkserve.configuration
from corkserve.configuration import schema, value_types
from corkserve.configuration.resolve import Declared
from corkserve.configuration.settings import BatchingSettings
from corkserve.dispatcher import BatchPolicy
from corkserve.framework.services.keywords import ApiKeywords
from corkserve.runners.deployment import batch_policy

ROOT = Path(__file__).parents[2]
DEFAULTS = ROOT / "default_configuration.yaml"
ALL_KEYS = {f"api_server.{key}" for key in schema.SERVER.keys} | {
    f"runners.{key}" for key in schema.RUNNER.keys | schema.BATCHING.keys
}


def test_the_root_file_is_the_packaged_file():
    assert DEFAULTS.read_text() == (
        Path(corkserve.configuration.__file__).with_name(DEFAULTS.name).read_text()
    )


def test_a_copy_of_the_defaults_changes_nothing(load):
    declared = [
        Declared("Front", {"workers": 2}, {"a": {"max_batch_size": 8}}, "service"),
        Declared("Back", {}, {"b": {"buckets": {"limit": 2}}}, "service"),
        Declared("old", {}, {"c": {"target_latency_ms": 5}}, "runner"),
    ]
    copy = load(DEFAULTS.read_text(), declared=declared)
    assert (copy.settings, copy.notices) == (load(declared=declared).settings, [])


@pytest.mark.slow
def test_every_key_reaches_the_settings(load):
    base = {
        "api_server.http.cors.access_control_allow_origins": "a",
        "api_server.ssl.certfile": "a",
    }
    groups = {
        "metrics.duration.": {"min": 0.5, "max": 50, "factor": 4},
        "batching.buckets.": {"limit": 30},
    }

    runner = Declared("r", {}, {"m": {}, "g": {}}, "runner", {"m"}, generators={"g"})

    def settings(values):
        options = " ".join(f"{key}={value}" for key, value in values.items())
        return load(options=options, declared=[runner]).settings

    others = ["2", "3", "0.5", "linear", "otlp", "grpc", "gzip", "json", "a=0123456789abcdef"]
    for key in sorted(ALL_KEYS):
        before = dict(base)
        for group, members in groups.items():
            if group in key and not key.endswith("duration.buckets"):
                before |= {f"{key.rpartition('.')[0]}.{k}": v for k, v in members.items()}
        kind = schema.SECTIONS[key.partition(".")[0]].keys[key.partition(".")[2]]
        candidates = ["true", "false"] if kind.expected == "true or false" else others
        if key.endswith("manual_buckets"):
            candidates = ["[100]"]
        if kind.expected.startswith(value_types.URL_PATH.expected):
            candidates = ["/ping"]
        unchanged = settings(before)
        valid = (value for value in candidates if is_valid(kind, value))
        assert any(settings(before | {key: value}) != unchanged for value in valid), key


def is_valid(kind, value):
    try:
        kind.convert(value)
    except ValueError:
        return False
    return True


BATCHING_FIELDS = {each.name for each in dataclasses.fields(BatchingSettings)}


def test_the_signature_of_api_has_every_batching_setting():
    keywords = set(ApiKeywords.__annotations__)
    assert BATCHING_FIELDS - keywords == {"enabled"}
    corkserve.api(**dict.fromkeys(keywords))(lambda self, rows: rows)  # Each keyword is accepted.


def policy(load, **settings):
    """The dispatcher's policy for a method with these arguments of `@api`."""

    @corkserve.service
    class Model:
        @corkserve.api(batchable=True, **settings)
        def predict(self, rows: list[int]) -> list[int]:
            return rows

    application = Model.__corkserve__.application()
    resolved = load(declared=application.declared()).settings.runners["Model"]
    return batch_policy(Model.predict.describe("/predict"), resolved, threads=1)


def test_every_batching_setting_reaches_the_dispatcher(load):
    given = {
        "max_batch_size": 8,
        "max_latency_ms": 70,
        "split_requests": False,
        "max_queue_size": 5,
        "max_batch_cost": 90,
        "buckets": (2, 8),
        "isolate_failures": False,
        "strategy": "fixed_window",
        "strategy_options": {"max_wait_ms": 3},
    }
    overlap = {"max_concurrent_batches": 3}
    others = BATCHING_FIELDS - given.keys() - overlap.keys()
    assert others == {"enabled", "retry_on_crash", "max_sequences"}  # Not for its batches.
    assert policy(load, **given, **overlap) == BatchPolicy(**given, concurrency=3)


def test_the_default_settings_are_the_defaults_of_the_dispatcher(load):
    assert policy(load) == BatchPolicy(max_batch_size=100, max_latency_ms=60_000)


@pytest.mark.parametrize(("written", "bound"), [(100.5, 100), (0.5, 1), ("1e3", 1000), (7.0, 7)])
def test_the_dispatcher_takes_any_max_batch_cost_that_is_accepted(load, written, bound):
    assert policy(load, max_batch_cost=written).max_batch_cost == bound


def test_settings_can_be_pickled_and_do_not_show_secrets(load):
    secrets = [key for key, value_type in schema.SERVER.keys.items() if value_type.secret]
    settings = load(
        options=" ".join(f"api_server.{key}=a=hunter2-0123456789" for key in secrets)
    ).settings
    assert settings.server.auth_token == "a=hunter2-0123456789"
    assert "hunter2" not in repr(settings)
    assert pickle.loads(pickle.dumps(settings)) == settings


def test_workers_can_read_settings_without_yaml_or_pydantic():
    # The package's own __init__ is replaced, so that only these modules' imports are seen.
    script = f"""
import sys, types
sys.modules["corkserve"] = package = types.ModuleType("corkserve")
package.__path__ = [{str(ROOT / "corkserve")!r}]
import corkserve.configuration.declared
import corkserve.configuration.environment
import corkserve.configuration.settings
print(sorted({{"yaml", "pydantic"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
