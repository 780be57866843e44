import numpy as np
import pytest
import torch

from corkserve.runners.files import FileContents, Scratch
from corkserve.runners.link.payload import fingerprint, pack, unpack

MATRIX = np.arange(8192.0).reshape(64, 128)


def across(value, scratch=None):
    data, buffers = pack(value)
    return unpack(data, [bytearray(buffer) for buffer in buffers], scratch)


@pytest.mark.parametrize(
    "array",
    [
        MATRIX,
        MATRIX.T,
        MATRIX[::-2, 3:9],
        np.broadcast_to(MATRIX, (2, 64, 128)),
        MATRIX.astype(">i4"),
        MATRIX[:0],
        np.array(5),
        MATRIX > 9,
        MATRIX.astype("datetime64[s]"),
        np.array(["a", "bc"]),
        np.array([{"a": 1}, None]),
    ],
)
def test_arrays_cross_unchanged_and_writable(array):
    arrived = across(array)
    np.testing.assert_array_equal(arrived, array, strict=True)
    assert arrived.flags.writeable


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(MATRIX).T,
        torch.tensor(MATRIX)[:, 5],
        torch.tensor(MATRIX)[3:4, 5],
        torch.ones(3, 4096, dtype=torch.bfloat16),
        torch.ones(2, requires_grad=True) * 2,
        torch.ones(1).expand(5),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([True, False]),
        torch.tensor(1.5),
        torch.empty(0, 3),
    ],
)
def test_tensors_cross_unchanged(tensor):
    arrived = across(tensor)
    assert arrived.dtype == tensor.dtype
    assert torch.equal(arrived, tensor)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_slice_carries_none_of_the_other_rows(make):
    data, buffers = pack(make(MATRIX)[:1])
    assert len(data) + sum(map(len, buffers)) < 2 * MATRIX[0].nbytes


def test_a_copy_is_not_changed_by_the_next_batch_and_can_be_read_back_in_place():
    array = MATRIX.copy()
    payload = pack(array, copy=True)
    array[:] = 0
    np.testing.assert_array_equal(unpack(*payload), MATRIX)
    assert unpack(*payload).flags.writeable  # Or torch warns when a split request is joined.


def test_fingerprints_differ_by_type_and_value_only():
    values = [1, 1.0, True, "1", b"1", [1], (1,), np.array([1]), np.array([1.0]), np.array([[1]])]
    assert len({fingerprint(value) for value in values}) == len(values)
    shared = ["a"]
    assert fingerprint([shared, shared]) == fingerprint([["a"], ["a"]])


@pytest.mark.parametrize(
    "name", ["a.txt", "../../a.txt", "", ".", "..", "a\0b", "é" * 300 + ".txt"]
)
def test_a_file_lands_in_the_calls_own_folder_whatever_its_name(name):
    scratch = Scratch()
    first, second = across([FileContents(name, b"one"), FileContents(name, b"two")], scratch)
    assert (first.read_bytes(), second.read_bytes()) == (b"one", b"two")
    assert first.resolve().is_relative_to(scratch.folder().resolve())
    assert first.suffix == (".txt" if name.endswith(".txt") else "")
    scratch.remove()
    assert not first.exists()
