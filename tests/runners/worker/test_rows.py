"""Rows in, rows out: what the model sees, and what each caller gets."""

import threading
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch

import corkserve
from corkserve.exceptions import InvalidArgument, RowCountError
from tests.support.recording import recorded

SIZES = "bentoml_service_adaptive_batch_size"
Pair = namedtuple("Pair", "ids masks")


def numbered(*counts):
    return [[100 * caller + row for row in range(count)] for caller, count in enumerate(counts)]


def results(replies):
    return [reply.result() for reply in replies]


def test_no_model_call_is_above_max_batch_size():
    requests = numbered(*[32] * 11)
    with recorded(max_batch_size=32) as model:
        assert results(model.together(*requests)) == requests
        assert max(map(len, model.batches)) == 32
        assert model.caller.metric(f"{SIZES}_sum") == 352


@pytest.mark.parametrize(("splits", "sizes"), [(True, [10, 10]), (False, [7, 7, 6])])
def test_requests_are_split_to_fill_batches(splits, sizes):
    requests = numbered(7, 7, 6)
    with recorded(max_batch_size=10, split_requests=splits) as model:
        assert results(model.together(*requests)) == requests
        assert list(map(len, model.batches)) == sizes


def test_with_splitting_off_a_request_that_is_too_large_is_told_so():
    with recorded(max_batch_size=4, split_requests=False) as model:
        error = model.send([0] * 5).error()
    assert isinstance(error, InvalidArgument)
    assert "at most 4 rows" in str(error)


def test_a_large_request_is_spread_over_the_workers_in_order():
    def model(rows):
        return [(row, threading.get_ident()) for row in rows]

    with recorded(model, {"workers": 2}, max_batch_size=16) as served:
        rows, workers = zip(*served.send(list(range(500))).result(), strict=True)
    assert rows == tuple(range(500))
    assert len(set(workers)) == 2
    assert max(map(len, served.batches)) == 16


def test_a_small_request_does_not_wait_for_all_of_a_large_one():
    with recorded(max_batch_size=16) as model:
        large, small = model.together(list(range(500)), [-1])
        assert (large.result(), small.result()) == (list(range(500)), [-1])
    assert next(i for i, batch in enumerate(model.batches) if -1 in batch) < 3


@pytest.mark.parametrize("workers", [1, 2])
def test_a_failed_piece_gives_one_error_and_no_partial_answer(workers):
    def model(rows):
        if 37 in rows:
            raise InvalidArgument("no 37")
        return rows

    with recorded(model, {"workers": workers}, max_batch_size=8) as served:
        assert str(served.send(list(range(64))).error()) == "no 37"
        assert served.send([1]).result() == [1]
        assert served.caller.metric("corkserve_queued_requests") == 0


@pytest.mark.parametrize(
    ("output", "said"),
    [
        (["secret"] * 2, "expected 3 rows along batch_dim 0, got 2"),
        (["secret"] * 4, "expected 3 rows along batch_dim 0, got 4"),
        (np.zeros((1, 3)), "got 1 (shape (1, 3))"),
        ({"a": ["secret"] * 3, "b": ["secret"] * 2}, "one row count, not [2, 3]"),
        ("abc", "str has no rows"),
        (None, "NoneType has no rows"),
    ],
)
def test_a_wrong_row_count_fails_everyone_and_gives_away_nothing(output, said):
    with recorded(lambda rows: output) as model:
        for reply in model.together([1], [2], [3]):
            assert isinstance(reply.error(), RowCountError)
            assert said in str(reply.error())
            assert "secret" not in str(reply.error())


def test_dicts_merge_by_key_and_tuples_and_dicts_split():
    def model(rows):
        return {"sum": rows["a"] + rows["b"], "pair": Pair(rows["a"], rows["b"].tolist())}

    requests = [{"a": np.arange(n) + 10 * n, "b": np.ones(n, int)} for n in (2, 3)]
    with recorded(model) as served:
        for answer, request in zip(results(served.together(*requests)), requests, strict=True):
            np.testing.assert_equal(answer, model(request))
            assert type(answer["pair"]) is Pair
    assert [{key: len(part) for key, part in b.items()} for b in served.batches] == [
        {"a": 5, "b": 5}
    ]


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_input_and_output_have_their_own_batch_dim(make):
    requests = [make(np.random.default_rng(n).random((5, n, 8))) for n in (2, 3)]
    with recorded(lambda rows: rows[0, :, :4], batch_dim=(1, 0)) as model:
        for answer, request in zip(results(model.together(*requests)), requests, strict=True):
            assert answer.tolist() == request[0, :, :4].tolist()
    assert [tuple(batch.shape) for batch in model.batches] == [(5, 5, 8)]


@pytest.mark.parametrize(
    "other",
    [np.ones((3, 20)), np.ones((3, 15), "float32"), torch.ones(3, 15, dtype=torch.float64)],
    ids=["shape", "dtype", "type"],
)
def test_unlike_arrays_are_never_merged(other):
    with recorded() as model:
        first, second = results(model.together(np.zeros((1, 15)), other))
    assert (first.shape, first.dtype) == ((1, 15), "float64")
    assert (type(second), second.shape, second.dtype) == (type(other), other.shape, other.dtype)
    assert len(model.batches) == 2


def test_padding_merges_lengths_and_is_trimmed_again():
    def model(rows, lengths: corkserve.Lengths):
        return {"doubled": rows * 2, "first": rows[:, :2]}

    with recorded(model, pad_value=-1, trim_dim={"doubled": 1}) as served:
        short, long = results(served.together(np.ones((1, 15)), np.ones((3, 20))))
    (call,) = served.calls
    assert call["rows"].shape == (4, 20)
    assert sorted(call["lengths"]) == [15, 20, 20, 20]
    assert (call["rows"] == -1).sum() == 5
    np.testing.assert_equal(short, {"doubled": np.full((1, 15), 2), "first": np.ones((1, 2))})
    np.testing.assert_equal(long, {"doubled": np.full((3, 20), 2), "first": np.ones((3, 2))})


@pytest.mark.parametrize(
    "values", [(100, 200), (["cat", "dog"], ["red"]), (1, True), (1, 1.0), (0.0, -0.0)], ids=str
)
def test_options_group_requests_by_type_and_value(values):
    with recorded(lambda rows, option: [(row, repr(option)) for row in rows]) as model:
        with model.busy():
            replies = [model.send([n], options={"option": values[n % 2]}) for n in range(4)]
        assert results(replies) == [[(n, repr(values[n % 2]))] for n in range(4)]
    assert sorted(model.batches) == [[0, 2], [1, 3]]


def test_batched_arguments_need_equal_row_counts():
    def model(rows, masks: corkserve.Batched[list[int]]):
        return [row * mask for row, mask in zip(rows, masks, strict=True)]

    with recorded(model) as served:
        with served.busy():
            sent = [([1, 2], [3]), ([4], [5, 6]), ([7], [2])]
            *unequal, good = (served.send(rows, options={"masks": m}) for rows, m in sent)
        assert all("equal row counts" in str(reply.error()) for reply in unequal)
        assert good.result() == [14]


def test_buckets_pad_the_batch_and_count_the_padding():
    with recorded(max_batch_size=8, buckets=[8, 1, 4]) as model:
        assert results(model.together([1], [2], [3])) == [[1], [2], [3]]
        assert list(map(len, model.batches)) == [4]
        assert model.caller.metric("corkserve_padded_rows_total") == 1
        assert model.caller.metric(f"{SIZES}_sum") == 3


def test_each_bucket_is_warmed_up_before_the_worker_is_ready():
    with recorded(max_batch_size=8, buckets=[1, 4], warmup={"rows": [0, 0]}) as model:
        assert set(map(len, model.batches)) == {1, 4, 8}
        assert model.caller.metric(f"{SIZES}_count") == 0


@pytest.mark.parametrize("by_length", [False, True])
def test_no_batch_costs_more_than_max_batch_cost(by_length):
    length = int if by_length else len
    requests = [[cost if by_length else "x" * cost] for cost in (60, 30, 50)]
    with recorded(max_batch_cost=100, length=int if by_length else None) as model:
        assert results(model.together(*requests)) == requests
    assert all(len(batch) * max(map(length, batch)) <= 100 for batch in model.batches)


def test_an_empty_request_gets_the_models_empty_answer():
    with recorded(lambda rows: rows[:, :2], max_batch_size=8, buckets=[8]) as model:
        empty, full = results(model.together(np.zeros((0, 5)), np.ones((1, 5))))
    assert (empty.shape, full.shape) == ((0, 2), (1, 2))


def test_an_empty_request_is_answered_even_if_the_model_cannot_take_one():
    def model(rows) -> np.ndarray:
        return np.stack(rows)

    with recorded(model) as served:
        assert served.send([]).result().shape == (0,)


@pytest.mark.parametrize("width", [4, 4096], ids=["inline", "raw"])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_model_may_reuse_its_output_buffer(zeros, width):
    buffer = zeros((2, width))

    def model(rows):
        for at, row in enumerate(rows):
            buffer[at] = row
        return buffer[: len(rows)]

    requests = numbered(1, 5, 1, 2, 1, 1)
    with recorded(model, max_batch_size=2) as served:
        for answer, request in zip(results(served.together(*requests)), requests, strict=True):
            assert answer.tolist() == [[row] * width for row in request]


def test_a_frame_that_aligns_by_index_gives_each_caller_its_own_rows():
    def model(rows):
        return rows.assign(doubled=pd.Series(rows["x"].to_numpy() * 2))

    requests = [pd.DataFrame({"x": rows}) for rows in numbered(2, 3, 9)]
    with recorded(model, max_batch_size=6) as served:
        for answer, request in zip(results(served.together(*requests)), requests, strict=True):
            pd.testing.assert_frame_equal(answer, model(request))


def test_pieces_of_text_arrays_are_joined_whatever_their_widths():
    with recorded(lambda rows: np.array(["x" * row for row in rows]), max_batch_size=2) as model:
        assert model.send([1, 2, 7]).result().tolist() == ["x", "xx", "xxxxxxx"]


def test_pieces_of_unlike_shapes_are_an_error_that_names_the_fix():
    with recorded(lambda rows: np.zeros((len(rows), max(rows))), max_batch_size=2) as model:
        assert "split_requests=False" in str(model.send([1, 2, 7]).error())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_results_on_a_gpu_reach_callers_on_the_host():
    requests = [torch.full((n, 4), float(n)) for n in (1, 2, 5)]
    with recorded(lambda rows: {"y": rows.cuda().bfloat16() * 2}, max_batch_size=4) as model:
        for answer, request in zip(results(model.together(*requests)), requests, strict=True):
            assert torch.equal(answer["y"], request.bfloat16() * 2)
