"""The keys, the defaults and the settings say the same thing."""

import subprocess
import sys
from pathlib import Path

import corkserve.configuration
from corkserve.configuration import keys
from corkserve.configuration.resolve import Declared

ROOT = Path(__file__).parents[2]
DEFAULTS = ROOT / "default_configuration.yaml"
ALL_KEYS = {f"api_server.{key}" for key in keys.SERVER_KEYS} | {
    f"runners.{key}" for key in keys.RUNNER_KEYS | keys.BATCHING_KEYS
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


def test_every_key_reaches_the_settings(load):
    base = {
        "api_server.http.cors.access_control_allow_origins": "a",
        "api_server.ssl.certfile": "a",
    }
    groups = {
        "metrics.duration.": {"min": 0.5, "max": 50, "factor": 4},
        "batching.buckets.": {"limit": 30},
    }

    def settings(values):
        options = " ".join(f"{key}={value}" for key, value in values.items())
        return load(options=options, declared=[Declared("r", {}, {"m": {}}, "runner")]).settings

    others = ["2", "3", "0.5", "linear", "otlp", "grpc", "gzip", "json", "a=b"]
    for key in sorted(ALL_KEYS):
        before = dict(base)
        for group, members in groups.items():
            if group in key and not key.endswith("duration.buckets"):
                before |= {f"{key.rpartition('.')[0]}.{k}": v for k, v in members.items()}
        kind = keys.SECTIONS[key.partition(".")[0]].keys[key.partition(".")[2]]
        candidates = ["true", "false"] if kind.expected == "true or false" else others
        if key.endswith("manual_buckets"):
            candidates = ["[100]"]
        unchanged = settings(before)
        valid = (value for value in candidates if is_valid(kind, value))
        assert any(settings(before | {key: value}) != unchanged for value in valid), key


def is_valid(kind, value):
    try:
        kind.convert(value)
    except ValueError:
        return False
    return True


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
