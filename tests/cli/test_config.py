import json
import os
import subprocess
import sys

import pytest

SERVICE = """
import corkserve

print("imported")


@corkserve.service(workers=2)
class Embedder:
    def __init__(self):
        raise AssertionError("the model must not be loaded")

    @corkserve.api(batchable=True, max_batch_size=8, max_latency_ms=200)
    def embed(self, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]
"""
BATCHING = "services.Embedder.methods.embed.batching"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "service.py").write_text(SERVICE)

    def config(file, *arguments, **variables):
        (tmp_path / "c.yaml").write_text(file, encoding="utf-8")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("BENTOML_", "CORKSERVE_"))
        }
        return subprocess.run(
            [sys.executable, "-m", "corkserve", "config", *arguments],
            cwd=tmp_path,
            env=inherited | {"BENTOML_CONFIG": "c.yaml"} | variables,
            capture_output=True,
            encoding="utf-8",
            timeout=60,
        )

    return config


def test_json_gives_each_value_with_its_source(config):
    result = config(
        "services.Embedder.batching:\n  max_batch_size: 16\n  max_queue_size: 5",
        *("service:Embedder", "--working-dir", "app", "--json"),
        BENTOML_CONFIG_OPTIONS="runners.batching.max_batch_size=32",
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    values = {key: (each["value"], each["source"]) for key, each in report["values"].items()}
    assert values[f"{BATCHING}.max_batch_size"] == (32, "BENTOML_CONFIG_OPTIONS")
    assert values[f"{BATCHING}.max_queue_size"] == (5, "c.yaml:3")
    assert values[f"{BATCHING}.max_latency_ms"] == (200, "code")
    assert values[f"{BATCHING}.strategy"] == ("adaptive", "default")
    assert values["services.Embedder.workers"] == (2, "code")
    (notice,) = report["notices"]
    assert "is 32, not 8" in notice


def test_table_without_a_target(config):
    result = config(
        "api_server.ssl: {certfile: café.pem, keyfile_password: hunter2}\n"
        "services.Embedder.workers: 3\n"
        "api_server.grpc.port: 1"
    )
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["api_server.ssl.certfile", '"café.pem"', "c.yaml:1"] in rows
    assert ["runners.batching.max_batch_size", "100", "default"] in rows
    assert ["services.Embedder.workers", "3", "c.yaml:2"] in rows
    assert "hunter2" not in result.stdout + result.stderr
    assert "no effect: api_server.grpc" in result.stderr


def test_a_mistake_is_one_message_and_exit_1(config):
    result = config("runners:\n  batching:\n    max_batchsize: 8")
    assert (result.returncode, result.stdout) == (1, "")
    assert "c.yaml:3: unknown key runners.batching.max_batchsize" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_key_file_is_checked_where_the_server_would_look(config, tmp_path):
    missing = config("api_server.api_keys_file: keys.yaml")
    assert missing.returncode == 1 and "cannot read" in missing.stderr
    (tmp_path / "app/service.py").write_text(SERVICE.replace("workers=2", "api_keys_file='k'"))
    (tmp_path / "app/k").write_text("ada: short")
    bad = config("", "app")
    assert bad.returncode == 1 and "k:1: a key has fewer" in bad.stderr
    (tmp_path / "app/k").write_text("ada: 0123456789abcdef")
    assert config("", "app").returncode == 0


@pytest.mark.parametrize("flags", [("--arg", "size=2"), ("--arg-file", "c.yaml")])
def test_arguments_need_a_target(config, flags):
    done = config("{}", *flags)
    assert done.returncode == 2 and "need a TARGET" in done.stderr
