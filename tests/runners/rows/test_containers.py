import pickle

import numpy as np
import pandas as pd
import pytest

import corkserve
from corkserve.runners.description import Padding
from corkserve.runners.rows import padding
from corkserve.runners.rows.containers import NotRows, container_of, count_rows, signature_of


def test_labelled_rows_keep_their_labels_and_do_not_merge_with_numbered_ones():
    frames = [pd.DataFrame({"x": [1, 2]}, index=labels) for labels in ([7, 3], [0, 1])]
    container = container_of(frames[0])
    merged = container.merge(frames, 0)
    for at, frame in enumerate(frames):
        pd.testing.assert_frame_equal(container.slice(merged, 2 * at, 2 * at + 2, 0), frame)
    assert signature_of(frames[0], 0) != signature_of(pd.DataFrame({"x": [1, 2]}), 0)


def test_a_slice_of_a_frame_holds_none_of_the_other_labels():
    index = pd.MultiIndex.from_tuples([("mine", 1), ("secret", 2)])
    frame = pd.DataFrame({"x": ["mine", "secret"]}, index=index)
    assert b"secret" not in pickle.dumps(container_of(frame).slice(frame, 0, 1, 0))


@pytest.mark.parametrize("other", [{"y": [1]}, {"x": [1.0]}, {"x": [1], "y": [1]}])
def test_frames_with_other_columns_or_dtypes_stay_apart(other):
    assert signature_of(pd.DataFrame({"x": [1]}), 0) != signature_of(pd.DataFrame(other), 0)


def test_text_arrays_merge_without_being_cut_short():
    short, long = np.array(["a"]), np.array(["longer"])
    assert signature_of(short, 0) == signature_of(long, 0) != signature_of(np.array([b"a"]), 0)
    assert container_of(short).merge([short, long], 0).tolist() == ["a", "longer"]


def test_masks_survive_a_merge():
    masked = np.ma.array([1, 2], mask=[True, False])
    assert container_of(masked).merge([masked, masked], 0).tolist() == [None, 2, None, 2]


@pytest.mark.parametrize(
    ("value", "dim", "said"),
    [
        ([1], 1, "only along batch_dim 0"),
        (np.array(1), 0, "has no axis 0"),
        ({}, 0, "one row count"),
        ("text", 0, "register_container"),
    ],
)
def test_what_has_no_rows_says_why(value, dim, said):
    with pytest.raises(NotRows, match=said):
        count_rows(value, dim)


def test_register_container_wants_an_instance():
    with pytest.raises(TypeError, match="BatchContainer instance"):
        corkserve.register_container(set, corkserve.BatchContainer)


def test_padding_leaves_arrays_of_other_lengths_alone():
    request = {"ids": np.ones((2, 3), "int32"), "features": np.ones((2, 7)), "weight": np.ones(2)}
    padded = padding.resize(request, 3, 5, Padding(0, 1))
    assert padded["ids"].dtype == "int32"
    assert padded["ids"].tolist() == [[1, 1, 1, 0, 0]] * 2
    assert (padded["features"].shape, padded["weight"].shape) == ((2, 7), (2,))


@pytest.mark.parametrize(
    ("output", "dim", "said"),
    [
        (np.ones((2, 4)), 1, "must be 5 long"),
        ([1, 2], 1, "needs arrays"),
        ({"a": np.ones((2, 5))}, {"b": 1}, "not all parts"),
        ({"tags": [[1] * 5] * 2}, 1, "needs arrays"),
    ],
)
def test_padding_that_cannot_be_trimmed_is_an_error(output, dim, said):
    with pytest.raises(NotRows, match=said):
        padding.trim(output, 5, 3, dim)
