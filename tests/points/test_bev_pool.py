"""Sums over a bird's-eye grid: by hand, and against torch's `index_put`."""

import pytest
import torch
from torch import nan

import tritonops
from tests.points.test_grouping import with_gradient
from tests.support.routes import compiled_only
from tritonops._cases.points.bev_pool import splat
from tritonops.diagnostics.agreement import assert_same


def summed_by_torch(feats, coords, *size):
    row, column, level, sample = coords.unbind(1)
    return feats.new_zeros(*size, feats.shape[1]).index_put((sample, level, row, column), feats, True).movedim(4, 1)


def test_by_hand(route):
    """The last three are off the grid, although each would have a place in it once it is flattened."""
    coords = torch.tensor([[1, 2, 0, 0], [0, 1, 0, 1], [1, 2, 0, 0], [0, 3, 0, 0], [1, -1, 0, 0], [2**32, 0, 0, 0]])
    feats, upstream = torch.tensor([[1.0], [2], [4], [nan], [8], [16]]), torch.arange(12.0).view(2, 1, 1, 2, 3)
    pooled, gradient = route(with_gradient(tritonops.bev_pool, upstream.to), feats, coords, 2, 1, 2, 3)
    assert pooled[:, 0, 0].tolist() == [[[0, 0, 0], [0, 0, 5]], [[0, 2, 0], [0, 0, 0]]]
    assert gradient[:, 0].tolist() == [5, 7, 5, 0, 0, 0]


@pytest.mark.parametrize(("count", "size"), [(257, (2, 3, 4, 3)), (190, (1, 1, 2, 3))])
def test_equals_torch(route, count, size):
    arguments = splat(count, 3, size).values()
    assert_same(route(with_gradient(tritonops.bev_pool), *arguments), with_gradient(summed_by_torch)(*arguments))


@compiled_only
def test_a_crowded_cell_is_accurate_and_repeats(route, monkeypatch):
    feats, coords, *size = splat(300_000, 2, (1, 1, 9, 9)).values()
    feats, coords[5000:, :2] = feats.abs() + 0.1, 4
    pooled = route(tritonops.bev_pool, feats, coords, *size)
    torch.testing.assert_close(pooled.double(), summed_by_torch(feats.double(), coords, *size), rtol=1e-6, atol=0)
    monkeypatch.setenv("PTXSIM_REVERSE", "1")
    assert torch.equal(route(tritonops.bev_pool, feats, coords, *size), pooled)


def test_a_huge_grid_is_refused_even_without_samples():
    with pytest.raises(ValueError, match="the grid of B, D, H and W"):
        tritonops.bev_pool(torch.ones(0, 2), torch.ones(0, 4, dtype=torch.int64), 0, 2**30, 2**30, 2**30)
