"""The comparator that every other check stands on."""

from math import inf, nan

import pytest
import torch

from tritonops.diagnostics import agreement
from tritonops.diagnostics.agreement import assert_same, difference


@pytest.mark.parametrize(
    ("actual", "expected", "text"),
    [
        ([4, 7, 2], [4, 2, 7], "differs in 2 of 3 elements; first at [1]: 7, expected 2"),
        ([4, 2], [4, 2, 7], "has shape [2], expected [3]; first at [2]: nothing, expected 7"),
        ([4, 2, 7, 0], [4, 2, 7], "has shape [4], expected [3]; first at [3]: 0, expected nothing"),
        ([4, 7], [4, 2, 7], "has shape [2], expected [3]; first at [1]: 7, expected 2"),
        ([[1.0, 0.1]], [[1.0, 0.2]], "differs in 1 of 2 elements; first at [0, 1]: 0.1, expected 0.2"),
        ([nan, 1.0], [0.0, 1.0], "differs in 1 of 2 elements; first at [0]: nan, expected 0.0"),
        ([inf, 1.0], [inf, 2.0], "differs in 1 of 2 elements; first at [1]: 1.0, expected 2.0"),
        ([-inf], [inf], "differs in 1 of 1 elements; first at [0]: -inf, expected inf"),
        (1.0, 2.0, "differs in 1 of 1 elements; first at []: 1.0, expected 2.0"),
        ([2**60 + 1], [2**60], f"differs in 1 of 1 elements; first at [0]: {2**60 + 1}, expected {2**60}"),
        ([1.0], [1], "has type torch.float32, expected torch.int64"),
        ([[1, 2]], [1, 2], "has shape [1, 2], expected [2]"),
        ([[], []], [[]], "has shape [2, 0], expected [1, 0]"),
    ],
)
def test_differences(actual, expected, text):
    assert difference(torch.tensor(actual), torch.tensor(expected)).text == text
    assert difference(torch.tensor(actual), torch.tensor(actual)) is None


@pytest.mark.parametrize(("dtype", "tolerance"), agreement.TOLERANCE.items())
def test_tolerance_follows_the_type_and_the_largest_value(dtype, tolerance):
    expected = torch.tensor([0.0, 64.0], dtype=torch.float64)
    assert not difference(torch.tensor([60 * tolerance, 64], dtype=dtype), expected)
    assert difference(torch.tensor([70 * tolerance, 64], dtype=dtype), expected).index == (0,)


def test_least_scale():
    small = torch.tensor([1e-7, 2e-7])
    assert not difference(2 * small, small)
    assert difference(2 * small, small, least_scale=1e-6)
    assert not difference(torch.tensor([6e-8]).half(), torch.zeros(1).half(), least_scale=0)  # one step apart


def test_chunks_hide_nothing(monkeypatch):
    monkeypatch.setattr(agreement, "CHUNK", 4)
    actual = torch.zeros(3, 5)
    actual[2, 4] = 1
    assert difference(actual, torch.zeros(3, 5)).index == (2, 4)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ([torch.ones(1)], [], "1 tensors, expected 0"),
        (None, 3, "None, expected 3"),
        ({"a": torch.ones(1), "b": torch.ones(1)}, (torch.ones(1), torch.zeros(1)), "tensor 1 differs"),
    ],
)
def test_assert_same(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_same(actual, expected)
