"""`monitor`: its files, its rows in batches, and its other destinations."""

import asyncio
import json
import multiprocessing
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from starlette.testclient import TestClient

import corkserve
from corkserve.configuration.bundled import Bundled
from corkserve.configuration.resolve import Declared, resolve
from corkserve.exceptions import ConfigurationError, StateException
from corkserve.framework.monitors import registry
from corkserve.kubernetes.overrides import Overrides
from corkserve.monitoring import MonitorBase
from tests.bundles.projects import inside
from tests.support.collector import Collector
from tests.support.differential import both
from tests.support.gate import Gate
from tests.support.serving import serve_source, wait_until


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_of_process", {})


def read(pattern="monitoring/m/data/*"):
    files = sorted(Path().glob(pattern))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def record(*arguments, **columns):
    with corkserve.monitor("m", *arguments) as monitor:
        for name, values in columns.items():
            monitor.log_batch(values, name, "feature", "numerical")


def test_values_are_plain_json_as_they_were_when_logged_and_none_is_lost():
    buffer = np.array([[1.5, np.nan], [2, 3]], "float32")
    with corkserve.monitor("m") as monitor:
        monitor.log_batch(buffer, "x", "feature", "numerical_sequence")
        monitor.log("a\n\ud800é", "timestamp", "target", "categorical")
        buffer[:] = 0
    first, second = read()
    assert (first["x"], second["x"], second["timestamp_"]) == ([1.5, None], [2, 3], None)
    assert first["timestamp_"] == "a\n\ud800é" and first["request_id"] is None
    assert datetime.fromisoformat(first["timestamp"]) <= datetime.now()


def test_a_batch_of_one_that_has_lost_its_axis_is_one_row():
    record(x=np.array([[2.5]]).squeeze(), y=3)
    assert [(row["x"], row["y"]) for row in read()] == [(2.5, 3)]


def test_the_schema_is_written_once_and_again_for_a_new_column():
    for name in "aaba":
        record(**{name: [1]})
    schemas = read("monitoring/m/schema/schema.0.log")
    assert [[column["name"] for column in each["columns"]] for each in schemas] == [
        ["a"],
        ["a", "b"],
    ]


def test_a_block_that_raises_leaves_nothing_for_the_next():
    with pytest.raises(KeyError), corkserve.monitor("m") as monitor:
        monitor.log(1, "x", "feature", "numerical")
        raise KeyError
    with pytest.raises(StateException, match="Log inside"):
        monitor.log(1, "x", "feature", "numerical")
    record(x=[2])
    assert [row["x"] for row in read()] == [2]


def test_tasks_and_nested_blocks_have_their_own_records():
    async def log(n):
        with corkserve.monitor("m") as monitor:
            monitor.log(n, "x", "feature", "numerical")
            await asyncio.sleep(0)
            record(x=[-n], y=[-n])
            monitor.log(n, "y", "feature", "numerical")

    async def log_all():
        await asyncio.gather(log(1), log(2))

    asyncio.run(log_all())
    assert sorted((row["x"], row["y"]) for row in read()) == [(n, n) for n in (-2, -1, 1, 2)]


def write_many(writer):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda n: record(x=[f"{writer} {n} {'.' * 9000}"] * 2), range(40)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_that_share_a_file_rotate_it_once_and_mix_no_lines():
    record(x=["old"])
    os.utime("monitoring/m/data/data.0.log", (0, datetime(2020, 1, 2, 12).timestamp()))
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(write_many, range(3))
    assert [row["x"] for row in read("monitoring/m/data/data.0.log.2020-01-02")] == ["old"]
    rows = [row["x"] for row in read("monitoring/m/data/data.0.log")]
    assert rows[::2] == rows[1::2] and len(set(rows)) == 120


def test_a_full_disk_loses_the_record_with_one_warning_and_leaves_no_half_line(caplog):
    record(x=[1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        for _ in range(2):
            record(x=["." * (1 << 24)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    record(x=[2])
    assert [row["x"] for row in read()] == [1, 2]
    assert caplog.messages == ["The monitor m loses records to OSError."]


def test_in_a_batch_each_row_is_recorded_once_with_its_own_requests_id(tmp_path):
    source = """
        import corkserve
        from tests.support.gate import hold

        @corkserve.service(monitoring={"options": {"log_path": "records"}})
        class Model:
            @corkserve.api(batchable=True, max_batch_size=8, buckets=[8], warmup={"rows": [7]})
            def predict(self, rows: list[int]) -> list[int]:
                with corkserve.monitor("m") as monitor:
                    monitor.log_batch(rows, "x", "feature", "numerical")
                if 0 in rows:
                    hold()
                if -1 in rows:
                    raise ValueError
                return rows
    """
    with Gate() as gate, serve_source(source, tmp_path, env=gate.env) as server:
        sent = [[0], [1, 2], [3], [4, 5], [-1]]
        replies = [server.post_later("/predict", {"rows": sent[0]})]
        held = gate.next()
        for count, rows in enumerate(sent[1:], 1):
            replies.append(server.post_later("/predict", {"rows": rows}))
            server.wait_for_metric("corkserve_queued_requests", count)
        held.release()
        ids = [each.result().headers["x-bentoml-request-id"] for each in replies]
        assert server.stop() == 0
    wanted = [(x, own) for rows, own in zip(sent, ids, strict=True) for x in rows]
    found = [(row["x"], row["request_id"]) for row in read("records/m/data/data.1.log")]
    assert sorted(found) == sorted(wanted)


class Keeper(MonitorBase):
    def __init__(self, name, kept, **options):
        self.name, self.kept = name, kept  # It does not call the base's, as BentoML allows.

    def export_schema(self, columns_schema):
        self.kept.append(columns_schema["x"])

    def export_data(self, datas):
        self.kept.append(list(datas["x"]))


def test_a_class_of_ones_own_gets_the_schema_and_the_columns(monkeypatch):
    monkeypatch.setenv("BENTOML_CONFIG_OPTIONS", f"monitoring.type={__name__}.Keeper")
    record(None, {"kept": (kept := [])}, x=[1, 2])
    assert kept == [{"name": "x", "role": "feature", "type": "numerical"}, [1, 2]]


def test_a_bundles_records_are_kept_outside_it(tmp_path, monkeypatch):
    (folder := tmp_path / "bundle").mkdir()
    monkeypatch.setenv("CORKSERVE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv(*Bundled("spam", "v1", str(folder)).as_variable().popitem())
    with inside(folder):
        record(x=[1])
    assert [row["x"] for row in read("home/corkserve-records/spam/monitoring/m/data/*")] == [1]
    assert list(folder.iterdir()) == []


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("BENTOML_CONFIG_OPTIONS", "monitoring.enabled=false")
    record(x=[1])
    assert not Path("monitoring").exists()


@pytest.mark.full
def test_a_logging_configuration_gives_each_monitor_its_own_file(tmp_path):
    (tmp_path / "log.yaml").write_text(
        """
        version: 1
        loggers:
          bentoml_monitor_data:
            level: INFO
            handlers: [file]
        handlers:
          file:
            class: logging.FileHandler
            filename: '{data_filename}'
        """
    )
    source = """
        import corkserve

        @corkserve.service(monitoring={"options": {"log_config_file": "log.yaml"}})
        class Model:
            @corkserve.api
            def predict(self) -> None:
                for name in "aba":
                    with corkserve.monitor(name) as monitor:
                        monitor.log(name, "x", "feature", "categorical")
                        monitor.log_table([], {})
    """
    with serve_source(source, tmp_path) as server:
        assert server.post("/predict", {}).status_code == 200
    assert "The monitor b does not record log_table" in server.log
    files = [Path(f"monitoring/{name}/data/data.1.log").read_text() for name in "ab"]
    assert [(text.count("'x': 'a'"), text.count("'x': 'b'")) for text in files] == [(2, 0), (0, 1)]


@pytest.mark.full
def test_otlp_sends_each_row_before_the_worker_ends(tmp_path):
    source = """
        import corkserve

        @corkserve.service
        class Model:
            @corkserve.api
            def predict(self) -> None:
                with corkserve.monitor("m") as monitor:
                    monitor.log_batch([1, 2], "x", "feature", "numerical")
    """
    collector = Collector()
    options = {"endpoint": f"{collector.url}/v1/logs", "headers": "x-team=a"}
    settings = json.dumps({"monitoring": {"type": "otlp", "options": options}})
    with serve_source(source, tmp_path, env={"BENTOML_CONFIG_OVERRIDES": settings}) as server:
        own = server.post("/predict", {}).headers["x-bentoml-request-id"]
        assert server.stop() == 0
    collector.close()
    rows = [{a.key: a.value for a in each.body.kvlist_value.values} for each in collector.logs]
    assert [(row["x"].int_value, row["request_id"].string_value) for row in rows] == [
        (1, own),
        (2, own),
    ]
    assert "numerical" in str(rows[0]["bento_meta"]) and collector.headers["x-team"] == "a"


@pytest.mark.parametrize(
    ("monitoring", "problem"),
    [
        ({"type": "no_such.Monitor"}, "Use default, otlp or module.Class"),
        ({"type": "builtins.dict"}, "no subclass of MonitorBase"),
        ({"options": {"log_config_file": "missing.yaml"}}, "missing.yaml cannot be used"),
        ({"options": {"log_config_file": os.devnull}}, "with `version: 1`"),
    ],
)
def test_a_mistake_in_the_settings_stops_the_start(monitoring, problem):
    @corkserve.service(monitoring=monitoring)
    class Model:
        @corkserve.api
        def predict(self) -> None: ...

    with pytest.raises(ConfigurationError, match=problem), TestClient(Model.to_asgi()):
        pass


def test_secret_options_reach_the_monitor_but_no_output():
    declared = [Declared("Model", {}, {}, "service")]
    options = {"api_key": "hunter2", "tags": {"team": "a"}}
    environ = {"BENTOML_CONFIG_OVERRIDES": json.dumps({"monitoring": {"options": options}})}
    resolved = resolve(declared, environ=environ)
    assert resolved.settings.runners["Model"].monitoring.options.items() >= options.items()
    overrides = Overrides(resolved, declared)
    assert "hunter2" not in str(resolved.values) + overrides.as_json()
    environ = {"BENTOML_CONFIG_OVERRIDES": overrides.as_json(), overrides.secrets[0]: "hunter2"}
    in_pod = resolve(declared, environ=environ).settings.runners["Model"].monitoring
    assert in_pod == resolved.settings.runners["Model"].monitoring


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_files_are_those_that_bentoml_writes(tmp_path):
    source = """
        import bentoml

        @bentoml.service(monitoring={"options": {"log_path": "records"}})
        class Model:
            @bentoml.api
            def predict(self, rows: list[float]) -> int:
                with bentoml.monitor("m") as monitor:
                    monitor.log_batch(rows, "x", "feature", "numerical")
                    monitor.log_batch(["a", "é"], "timestamp", "prediction", "categorical")
                return len(rows)
    """
    with both(source, tmp_path, "service:Model") as pair:
        pair.agree("POST", "/predict", json={"rows": [0.5, 2]})
        wait_until(lambda: len(read("*_side/records/m/data/data.1.log")) == 4)
    theirs, ours = read("*_side/records/m/schema/schema.1.log")
    assert theirs == ours
    own_to_each = dict.fromkeys(("timestamp", "request_id", "trace_id"))
    rows = read("*_side/records/m/data/data.1.log")
    assert list(rows[0]) == list(rows[2])
    assert [row | own_to_each for row in rows[:2]] == [row | own_to_each for row in rows[2:]]
