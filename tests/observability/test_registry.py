import pytest
from prometheus_client.parser import text_string_to_metric_families

from corkserve.observability.exposition import render_metrics
from corkserve.observability.metrics import RequestMetrics
from corkserve.observability.registry import MmapRegistry, read_registries
from tests.support.recording import recorded


def samples(folder, name):
    families = text_string_to_metric_families(render_metrics(folder))
    return [sample for family in families for sample in family.samples if sample.name == name]


def values(folder, name):
    return [sample.value for sample in samples(folder, name)]


def write(ledger, count):
    for name, kind in (("done_total", "counter"), ("busy", "gauge"), ("last", "latest")):
        ledger.series(name, kind, "", {})[0] += count


def test_ledgers_combine_by_kind_and_a_closed_one_keeps_only_its_counts(tmp_path):
    first, second = MmapRegistry(tmp_path), MmapRegistry(tmp_path)
    write(first, 2)
    write(second, 3)
    assert [values(tmp_path, name) for name in ("done_total", "busy", "last")] == [[5], [5], [3]]
    second.close()
    assert [values(tmp_path, name) for name in ("done_total", "busy", "last")] == [[5], [2], [3]]


def test_a_successor_counts_on_in_the_same_files(tmp_path):
    for generation in range(1, 4):
        ledger = MmapRegistry(tmp_path)
        write(ledger, 1)
        ledger.series("own_total", "counter", "", {"generation": str(generation)})[0] += generation
        assert (values(tmp_path, "done_total"), values(tmp_path, "busy")) == ([generation], [1])
        ledger.close()
    assert values(tmp_path, "own_total") == [1, 2, 3]
    assert len(list(tmp_path.iterdir())) == 2


def test_series_beyond_the_first_page_keep_cells_of_their_own(tmp_path):
    ledger = MmapRegistry(tmp_path)
    for n in range(100):
        ledger.series("size", "histogram", "", {"n": str(n)}, range(800))[-1] = n
    assert values(tmp_path, "size_sum") == list(range(100))


def test_a_label_stays_text(tmp_path):
    label = 'a"b\\\n} 1\nforged 2'
    MmapRegistry(tmp_path).series("done_total", "counter", "", {"name": label})
    assert [sample.labels for sample in samples(tmp_path, "done_total")] == [{"name": label}]


@pytest.mark.parametrize("largest", [1, 2, 3, 32, 1000])
def test_batch_size_bounds_rise_strictly_up_to_the_maximum(largest):
    with recorded(max_batch_size=largest) as model:
        model.send([0] * largest).result()
        model.caller.sync()
        for namespace in ("bentoml_runner", "bentoml_service"):
            buckets = samples(
                model.caller.metrics_folder, f"{namespace}_adaptive_batch_size_bucket"
            )
            bounds = [float(sample.labels["le"]) for sample in buckets]
            assert bounds == sorted(set(bounds))
            assert bounds[-2:] == [largest, float("inf")]
            assert [sample.value for sample in buckets] == [0] * (len(bounds) - 2) + [1, 1]


def test_a_duration_on_a_bound_counts_in_that_bucket(tmp_path):
    meter = RequestMetrics(MmapRegistry(tmp_path), "api", {}, "/f", (0.1, 1), expected_statuses=())
    for duration_s in (0.1, 0.5, 7):
        meter.finish(200, duration_s)
    assert values(tmp_path, "api_request_duration_seconds_bucket") == [1, 2, 3]
    assert values(tmp_path, "api_request_duration_seconds_sum") == [7.6]


def test_successes_that_are_counted_together_give_the_same_series(tmp_path):
    registry, durations_s = MmapRegistry(tmp_path), [4, 0.0625, 0.5, 1, 0.25, 0.5, 2]
    alone, together = (RequestMetrics(registry, name, {}, "/f", (0.25, 1)) for name in "ab")
    for duration_s in durations_s:
        alone.finish(200, duration_s)
    together.uncounted_s += durations_s
    together.count_successes()
    found = {"a": [], "b": []}
    for series, cells in read_registries(tmp_path).items():
        if series.kind != "latest":
            found[series.names[0][0]].append(cells)
    assert found["a"] == found["b"] and [2, 3, 2, 8.3125] in found["b"]
