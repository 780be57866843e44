"""Each finding, provoked on a real server. The models are simulated: they sleep.

A finding compares waits with the model's time, and a busy machine adds to both. So the queues are
made while the worker is held, and not by callers who must keep up with it.
"""

import json
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest
from click.testing import CliRunner

from corkserve.cli import main
from corkserve.cli.doctor_report import print_report
from corkserve.configuration.resolve import resolve
from corkserve.framework import snapshots
from corkserve.framework.startup import startup_report
from corkserve.framework.startup.layout import lay_out
from corkserve.framework.startup.targets import load_target
from corkserve.observability.findings import diagnose
from corkserve.observability.findings.composition import at_the_cap, no_gain
from corkserve.observability.findings.load import overload
from corkserve.observability.findings.overlap import could_overlap
from corkserve.observability.snapshot import Activity, Curve, GroupCurve, Recent, Snapshot
from tests.support import loading
from tests.support.loading import callers
from tests.support.serving import serve_source, wait_until
from tests.support.status import findings_of, snapshot_of

SOURCE = """
import asyncio, time
import numpy as np
import corkserve
from corkserve import api, service
from tests.support.gate import hold

def model(rows, fixed_s=0.03, row_s=0.0):
    time.sleep(fixed_s + row_s * len(rows))
    return rows

@service(traffic={"concurrency": 3, "max_concurrency": 4})
class Hinted:
    @api(batchable=True, max_batch_size=16)
    def run(self, rows: list[int]) -> list[int]:
        return rows

@service
class Serial:
    hinted = corkserve.depends(Hinted)

    @api
    def boom(self) -> None:
        raise ValueError

    @api
    def call(self, rows: list[int]) -> list[int]:
        return self._each(rows)

    def _each(self, rows):
        return [self.hinted.run([row])[0] for row in rows]

@service(logging={"access": {"enabled": False}}, admin_token="t")
class Clinic:
    @api
    def block(self) -> None:
        hold()

    @api(batchable=True)
    def healthy(self, rows: list[int]) -> list[int]:
        return model(rows, 0.05, 0.0002)

    @api
    def plain(self, rows: list[int]) -> list[int]:
        return model(rows, 0.015)

    @api(batchable=True)
    def off(self, rows: list[int]) -> list[int]:
        return rows

    @api(batchable=True)
    def untyped(self, rows):
        return rows

    @api(batchable=True)
    def optional(self, rows: list[int], k: int) -> list[int]:
        return model(rows, 0.015)

    @api(batchable=True)
    def shaped(self, rows: np.ndarray) -> np.ndarray:
        return model(rows, 0.015)

    @api(batchable=True)
    def lonely(self, rows: list[int]) -> list[int]:
        return model(rows, 0.02)

    @api(batchable=True, max_batch_size=2)
    def capped(self, rows: list[int]) -> list[int]:
        return model(rows)

    @api(batchable=True, max_batch_size=1)
    async def waiting(self, rows: list[int]) -> list[int]:
        return await asyncio.sleep(0.02, rows)

    @api(batchable=True, max_batch_size=1)
    def computing(self, rows: list[int]) -> list[int]:
        ends_s = time.thread_time() + 0.01
        while time.thread_time() < ends_s:
            pass
        return rows

    @api(batchable=True)
    def stepped(self, rows: list[int], steps: int, style: str) -> list[int]:
        return model(rows, 0.005 * steps)

    @api(batchable=True)
    def looped(self, rows: list[int]) -> list[int]:
        return model(rows, 0, 0.01)

    @api(batchable=True, max_batch_size=16, buckets=[16])
    def bucketed(self, rows: list[int]) -> list[int]:
        return model(rows)

    @api(batchable=True, pad_value=0)
    def padded(self, rows: np.ndarray) -> np.ndarray:
        return model(rows, 0.02)[:, 0]

    @api(batchable=True, max_batch_size=4)
    def split(self, rows: list[int]) -> list[int]:
        return rows

    @api(batchable=True, strategy="fixed_window", strategy_options={"max_wait_ms": 30})
    def windowed(self, rows: list[int]) -> list[int]:
        return rows

    @api(batchable=True, max_latency_ms=5)
    def slow(self, rows: list[int]) -> list[int]:
        return model(rows, 0.02)

    @api(batchable=True, max_batch_size=8)
    def hungry(self, rows: list[int]) -> list[int]:
        if len(rows) > 4:
            raise MemoryError
        return rows

    @api(batchable=True, max_batch_size=1, max_queue_size=1, max_latency_ms=50_000)
    def swamped(self, rows: list[int]) -> list[int]:
        hold()
        return rows

    @api(batchable=True)
    def broken(self, rows: list[int]) -> list[int]:
        if 0 in rows:
            raise corkserve.exceptions.InvalidArgument
        return rows

@service
class Front:
    serial = corkserve.depends(Serial)
    clinic = corkserve.depends(Clinic)

    @api
    async def call(self) -> None: ...

    @api
    def healthy(self) -> None:
        self.clinic.block()
"""
OFF = {"BENTOML_CONFIG_OPTIONS": "services.Clinic.methods.off.enabled=false"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("clinic")


@pytest.fixture(scope="module")
def server(folder, gate):
    with serve_source(SOURCE, folder, target="service.py:Clinic", env=OFF | gate.env) as server:
        server.gate = gate
        yield server


def activity_of(server, method):
    return next(
        each["activity"] for each in snapshot_of(server)["methods"] if each["method"] == method
    )


def together(server, method, bodies):
    """All the requests are in the queue before the first one runs."""
    replies = [server.post_later("/block", {})]
    held = server.gate.next()
    try:
        replies += [server.post_later(f"/{method}", body) for body in bodies]
        server.wait_for_metric("corkserve_queued_requests", len(bodies), method_name=method)
    finally:
        held.release()
    assert {reply.result().status_code for reply in replies} == {200}


def in_turn(server, method, bodies):
    for rows in bodies:
        assert server.post(f"/{method}", {"rows": rows}).status_code == 200


def test_a_healthy_method_has_no_findings(server):
    with callers(server, 6, "/healthy", {"rows": [1]}):
        wait_until(lambda: activity_of(server, "healthy")["recent"]["calls"] >= 25)
    assert findings_of(server, "healthy") == {}


def test_a_method_that_is_not_batchable_is_named_once_its_requests_wait(server):
    assert findings_of(server, "plain") == {}
    together(server, "plain", [{"rows": [1]}] * 30)
    assert list(findings_of(server, "plain")) == ["not_batchable"]


def test_batching_disabled(server):
    assert list(findings_of(server, "off")) == ["batching_disabled"]
    assert "Clinic.off: The method is batchable, but batching.enabled is false" in server.log


def test_a_type_that_cannot_be_batched(server):
    assert server.post("/untyped", {"rows": "private"}).status_code == 400
    evidence = findings_of(server, "untyped")["unbatchable_type"]["evidence"]
    assert "str" in evidence and "private" not in evidence


def test_options_that_fragment_batches(server):
    together(server, "optional", [{"rows": [1], "k": k} for k in range(15)])
    assert "options" in findings_of(server, "optional")["fragmented"]["title"]


def test_shapes_that_fragment_batches(server):
    together(server, "shaped", [{"rows": [[1] * n]} for n in range(1, 16)])
    assert "pad_value" in findings_of(server, "shaped")["fragmented"]["fix"]


def test_fifty_calls_in_turn_never_overlap(server):
    in_turn(server, "lonely", [[1]] * 50)
    assert list(findings_of(server, "lonely")) == ["never_overlap"]


def test_batches_at_the_cap(server):
    in_turn(server, "capped", [[1]] * 4)
    together(server, "capped", [{"rows": [1]}] * 60)
    assert findings_of(server, "capped")["at_the_cap"]["settings"] == {
        "services.Clinic.methods.capped.batching.max_batch_size": 4
    }
    change = {"method": "capped", "batching": {"max_batch_size": 16}}
    server.post("/corkserve/batching", change, headers={"authorization": "Bearer t"})
    assert findings_of(server, "capped") == {}  # The old calls' waits say nothing of the new size.


def test_a_method_that_mostly_waits(server):
    together(server, "waiting", [{"rows": [1]}] * 30)
    found = findings_of(server, "waiting")["could_overlap"]
    key = "services.Clinic.methods.waiting.batching.max_concurrent_batches"
    assert found["settings"] == {key: "auto"}


def test_a_method_that_computes_is_not_told_to_overlap(server):
    together(server, "computing", [{"rows": [1]}] * 30)
    assert "could_overlap" not in findings_of(server, "computing")


@pytest.mark.parametrize(
    ("host_s", "gpu_busy", "title"),
    [
        (0.1, None, "The method mostly waits"),
        (0.5, None, "The host and the device take turns"),
        (1.0, 0.6, "The host and the device take turns"),
        (0.9, None, None),
        (0.1, 0.95, None),
    ],
)
def test_overlap_is_advised_while_neither_host_nor_device_is_busy(host_s, gpu_busy, title):
    recent = Recent(calls=20, pressed_calls=20, pressed_model_s=1, pressed_host_s=host_s)
    found = could_overlap(described(), Activity(recent=recent, gpu_busy=gpu_busy))
    assert next((each.title for each in found), None) == title


@pytest.mark.parametrize(("calls", "is_shown"), [(2, False), (20, True)])
def test_doctor_tells_of_groups_costs_only_after_enough_calls(server, capsys, calls, is_shown):
    method = msgspec.json.decode(server.get("/status.json").content, type=Snapshot).methods[0]
    curves = [GroupCurve("no options", 0.48, 4.5, 0)]
    method.activity = Activity(recent=Recent(calls=calls), group_curves=curves)
    print_report(Snapshot("s", "1", [method]))
    assert ("48% of rows" in capsys.readouterr().out) == is_shown


def test_doctor_names_the_options_that_change_the_cost(server):
    def is_told():
        for steps in (1, 10) * 8:
            server.post("/stepped", {"rows": [1], "steps": steps, "style": "private"})
        curves = activity_of(server, "stepped")["group_curves"]
        return len({each["example"] for each in curves}) == 2

    wait_until(is_told)
    told = CliRunner().invoke(main, ["doctor", server.url]).output
    assert "a row (for example: steps=10, style=...)" in told and "private" not in told
    server.wait_for_metric("corkserve_group_rows_ratio", pytest.approx(1), method_name="stepped")


def test_a_model_whose_cost_is_purely_per_row(server):
    def is_found():  # On a busy machine, late wake-ups look like a fixed cost for a while.
        in_turn(server, "looped", [[1] * rows for rows in (1, 4, 2)] * 6)
        return "no_gain" in findings_of(server, "looped")

    wait_until(is_found)
    assert "cannot help" in findings_of(server, "looped")["no_gain"]["title"]


@pytest.mark.parametrize(("fixed_ms", "count"), [(0, 1), (4, 0)])
def test_a_few_stalls_neither_hide_nor_feign_a_cost_per_row(fixed_ms, count):
    timings = [(rows, fixed_ms + 4.0 * rows) for rows in (1, 15) * 10]
    timings += [(1, 9.0), (1, 12.0), (15, 400.0)]
    learned = Curve(1.1, 4.5, 0.15, [])
    activity = Activity(recent=Recent(calls=len(timings)), curve=learned, timings=timings)
    method = SimpleNamespace(is_batched=True, name="A.b", section="services.A", workers=1)
    assert len(list(no_gain(method, activity))) == count


def test_padding_from_buckets(server):
    in_turn(server, "bucketed", [[1, 2, 3]] * 10)
    assert list(findings_of(server, "bucketed")["bucket_waste"]["settings"].values()) == [[3, 16]]
    assert server.metric("corkserve_padded_rows_total", method_name="bucketed") == 130
    for buckets in ([3, 16], None):
        change = {"method": "bucketed", "batching": {"buckets": buckets}}
        server.post("/corkserve/batching", change, headers={"authorization": "Bearer t"})
        assert findings_of(server, "bucketed") == {}


def test_padding_from_lengths(server):
    for _ in range(10):
        together(server, "padded", [{"rows": [[1.0] * length]} for length in (1, 1, 100, 1, 1, 1)])
    assert "length_waste" in findings_of(server, "padded")
    added = server.metric("corkserve_padded_length_total", method_name="padded")
    assert added and added % 99 == 0


def test_requests_that_are_split(server):
    in_turn(server, "split", [[1] * 10] * 4)
    assert list(findings_of(server, "split")["requests_split"]["settings"].values()) == [10]
    assert server.metric("corkserve_queue_wait_seconds_count", method_name="split") == 4


def test_waiting_that_dominates(server):
    in_turn(server, "windowed", [[1]] * 10)
    assert list(findings_of(server, "windowed")["queue_dominates"]["settings"].values()) == [
        "adaptive"
    ]


def test_a_target_below_the_models_time(server):
    in_turn(server, "slow", [[1]] * 3)
    (target_ms,) = findings_of(server, "slow")["target_too_low"]["settings"].values()
    assert target_ms >= 40
    assert server.metric("corkserve_deadline_misses_total", method_name="slow") == 3


def test_a_lowered_memory_ceiling(server):
    in_turn(server, "hungry", [[1] * 8])
    assert list(findings_of(server, "hungry")["memory_ceiling"]["settings"].values()) == [4]


def test_overload_gives_workers_and_a_queue_bound(server, gate):
    running = server.post_later("/swamped", {"rows": [1]})
    held = gate.next()
    queued = server.post_later("/swamped", {"rows": [1]})
    server.wait_for_metric("corkserve_queued_requests", 1, method_name="swamped")
    assert {server.post("/swamped", {"rows": [1]}).status_code for _ in range(20)} == {503}
    held.release()
    gate.let_through()
    assert running.result().is_success and queued.result().is_success
    workers, bound = findings_of(server, "swamped")["overload"]["settings"].values()
    recent = activity_of(server, "swamped")["recent"]
    call_s = recent["model_s"] / recent["calls"]
    assert workers >= (recent["requests"] + recent["refused"]) / recent["seconds"] * call_s > 1
    assert bound == pytest.approx(workers / call_s * (50 - call_s), abs=1)


def test_a_method_that_blames_every_caller_is_named_until_one_succeeds(server):
    for _ in range(10):
        assert findings_of(server, "broken") == {}
        assert server.post("/broken", {"rows": [0]}).status_code == 400
    assert "last 10 calls" in findings_of(server, "broken")["calls_fail"]["evidence"]
    in_turn(server, "broken", [[1]])
    assert findings_of(server, "broken") == {}


def described(**fields):
    known = {"workers": 1, "calls_at_once": 1, "timeout_s": 60, "max_latency_ms": 1000}
    return SimpleNamespace(name="A.b", section="services.A", key=str, **known | fields)


@pytest.mark.parametrize(("queue", "settings"), [(1, {"max_queue_size": 90}), (None, {})])
def test_refusals_by_idle_workers_ask_for_room_to_wait_and_not_for_workers(queue, settings):
    recent = Recent(seconds=60, calls=20, requests=200, refused=100, model_s=2)
    method = described(batching={"max_queue_size": queue})
    (found,) = overload(method, Activity(recent=recent))
    assert (found.id, found.settings) == ("bursts_refused", settings)


def diagnosis(target, folder, **activities):
    application = load_target(target, folder)
    snapshot = snapshots.describe(application, lay_out(application, {}, folder).deployment)
    snapshot.methods = [each for each in snapshot.methods if each.method in activities]
    for method in snapshot.methods:
        method.activity = activities[method.method]
    return diagnose(snapshot)


@pytest.fixture
def ward(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / f"{tmp_path.name}.py").write_text(SOURCE)
    return lambda name, **activities: diagnosis(
        f"{tmp_path.name}.py:{name}", tmp_path, **activities
    )


def impatient(p99_ms, refused):
    recent = Recent(seconds=2, calls=100, requests=200, rows=200, full_calls=100, refused=refused)
    recent.overlapping_calls = recent.pressed_calls = 100
    recent.model_s = recent.pressed_model_s = 2
    recent.wait_s, recent.latency_s = 156, 160
    timings, curve = [(2, 20.0)] * 100, Curve(20, 0, 0, [])
    known = {"recent": recent, "curve": curve, "timings": timings, "latency_ms": {"p99": p99_ms}}
    return Activity(workers=1, patience_s=1.0, **known)


@pytest.mark.parametrize(("refused", "workers"), [(0, 2), (200, 3)])
def test_an_overload_with_callers_who_hang_up_is_one_warning(ward, refused, workers):
    warning, *notes = ward("Clinic", capped=impatient(800, refused))
    assert warning.id == "callers_hang_up" and "after about 1,000 ms" in warning.evidence
    assert warning.settings == {
        "services.Clinic.workers": workers,
        "services.Clinic.methods.capped.batching.max_latency_ms": 800,
    }
    assert [(each.id, each.severity) for each in notes] == [
        ("could_overlap", "note"),
        ("at_the_cap", "note"),
    ]


def test_patience_is_no_finding_once_waits_are_short(ward):
    assert "callers_hang_up" not in {each.id for each in ward("Clinic", capped=impatient(30, 0))}


def test_a_caller_that_its_code_does_not_show_is_found_by_its_queue(ward):
    waiting = Activity(workers=1, recent=Recent(calls=5, requests=20, wait_s=9, latency_s=10))
    used = Activity(workers=1, recent=Recent(calls=5, requests=10, rows=10))
    found = ward("Front", healthy=waiting, lonely=used, off=Activity(workers=1))
    starved = {each.method for each in found if each.id == "starved_by_threads"}
    assert "Clinic.lonely" in starved and "Clinic.off" not in starved


def test_no_gain_is_promised_for_larger_batches_from_one_size_alone():
    recent = Recent(calls=20, full_calls=20, wait_s=9, latency_s=10)
    activity = Activity(recent=recent, curve=Curve(40, 0, 0, []), timings=[(4, 40.0)] * 20)
    (found,) = at_the_cap(described(max_batch_size=4), activity)
    assert "at most 80 ms" in found.evidence and "times as many" not in found.evidence
    assert not list(at_the_cap(described(max_batch_size=4, max_latency_ms=150), activity))
    activity.timings.append((1, 40.0))
    (found,) = at_the_cap(described(max_batch_size=4, max_latency_ms=150), activity)
    assert "take 40 ms and serve 2.0 times as many" in found.evidence


def test_requests_that_a_concurrency_limit_turns_away(tmp_path):
    key = "services.Embedder.traffic.max_concurrency"
    env = {"BENTOML_CONFIG_OPTIONS": f"{key}=2 services.Embedder.batching.max_batch_size=2"}
    with serve_source(loading.SOURCE, tmp_path, env=env) as server:
        assert findings_of(server, "embed") == {}
        with callers(server, 4) as statuses:
            wait_until(lambda: statuses.count(429) >= 10)
        found = findings_of(server, "embed")["limit_refuses"]
        assert f"answered {statuses.count(429):,} requests" in found["evidence"]
        assert found["settings"] == {key: 4}


def doctor(*arguments):
    command = [sys.executable, "-m", "corkserve", "doctor", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_doctor_prints_settings_that_the_configuration_takes(server, folder, monkeypatch):
    in_turn(server, "slow", [[1]] * 2)
    done = doctor(server.url, "--strict")
    assert done.returncode == 1 and "warning: Clinic.slow: max_latency_ms is below" in done.stdout
    options = " ".join(line.strip() for line in done.stdout.splitlines() if line[:4] == "    ")
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder / "clinic.py").write_text(SOURCE)
    declared = load_target("clinic.py:Clinic", folder).declared()
    settings = resolve(declared, {}, {"BENTOML_CONFIG_OPTIONS": options}).settings
    assert settings.runners["Clinic"].methods["slow"].max_latency_ms >= 40

    as_json = json.loads(doctor(f"{server.url}/status", "--json").stdout)
    assert {"id", "evidence", "fix", "settings"} <= as_json["findings"][0].keys()
    assert "no route" in doctor(f"{server.url}/slow").stderr


def test_what_the_configuration_shows_is_logged_at_start_up(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "ward.py").write_text(SOURCE)
    caplog.set_level("INFO", "corkserve")
    lay_out(load_target("ward.py:Front", tmp_path), {}, tmp_path)
    threads, limit, hint = (record.message for record in caplog.records)
    assert "Serial.call is sync" in threads and 'Set threads="auto" on Serial' in threads
    assert "max_batch_size is 16 but traffic.max_concurrency is 4" in limit
    assert "traffic.concurrency is 3, but a replica runs 16 rows" in hint


def test_the_banner_shows_max_concurrent_batches_where_it_is_set(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "hall.py").write_text(SOURCE.replace("pad_value=0", "max_concurrent_batches=3"))
    application = load_target("hall.py:Clinic", tmp_path)
    lines = startup_report.summary(application, lay_out(application, {}, tmp_path).deployment)
    (line,) = (each for each in lines if "max_concurrent_batches" in each)
    assert "/padded" in line and "max_concurrent_batches=3" in line
