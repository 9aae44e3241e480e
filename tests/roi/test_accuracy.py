"""The RoI operators keep float32's tolerance in long sums, and far from the origin."""

from math import inf

import pytest
import torch

import tritonops
from tests.support.gradients import with_gradient
from tests.support.routes import compiled_only, reference
from tritonops import ps_roi_align, ps_roi_pool, roi_align, roi_pool
from tritonops._cases.inputs import generator
from tritonops._cases.roi.inputs import feature_map
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same
from tritonops.kernels.roi import _tile_plan


def multiscale(x, rois, bins, scale=1.0, ratio=-1, aligned=False):
    return tritonops.multiscale_roi_align([x, x], rois, bins, [2 * scale, scale], ratio, aligned, canonical_scale=1e-3)


def rotated(x, rois, bins, scale=1.0, ratio=0, aligned=False):
    sizes, angles = rois[:, 3:] - rois[:, 1:3], torch.full_like(rois[:, :1], 0.375)
    turned = torch.cat([rois[:, :1], rois[:, 1:3] + sizes / 2, sizes, angles], 1)
    return mmcv.roi_align_rotated(x, turned, bins, scale, max(ratio, 0), aligned)


def ps_align(x, rois, bins, scale=1.0, ratio=-1, aligned=True):
    return ps_roi_align(x.repeat(1, bins**2, 1, 1), rois, bins, scale, ratio)


def ps_pool(x, rois, bins):
    return ps_roi_pool(x.repeat(1, bins**2, 1, 1), rois, bins)


def psroi(x, rois, bins):
    return tritonops.psroi_pooling(x, rois, 1.0, 1, bins, 1)


def deformable(x, rois, bins, scale=1.0, ratio=64, aligned=True):
    trans = torch.full((len(rois), 2, 1, 1), 0.125, device=x.device)
    return tritonops.deformable_psroi_pooling(x, rois, trans, scale, 1, 1, bins, 1, abs(ratio), 0.1)


SAMPLED = [roi_align, multiscale, rotated, ps_align, deformable]
MEANS = [*SAMPLED, ps_pool, psroi]


def each_of(pools):
    return pytest.mark.parametrize("pool", pools, ids=lambda pool: pool.__name__)


def check(route, pool, x, *args, upstream=None):
    expected = reference(with_gradient, pool, x.double(), *args, upstream=upstream)
    assert expected[1].any()
    assert_same(route(with_gradient, pool, x, *args, upstream=upstream), expected)


@compiled_only
@each_of(MEANS)
@pytest.mark.parametrize("shape", [(100, 168), (2500, 3)], ids=["large", "tall"])
def test_mean_of_a_whole_map(route, pool, shape):
    x, rois = torch.full((1, 1, *shape), 100.1), torch.tensor([[0.0, 0, 0, shape[1] - 1, shape[0] - 1]])
    assert_same(route(pool, x, rois, 1), reference(pool, x.double(), rois, 1))


@compiled_only
@each_of(MEANS)
def test_infinity_survives_a_long_sum(route, pool):
    x = torch.ones(1, 1, 64, 64)
    x[..., 10:14, 20:24] = inf
    assert route(pool, x, torch.tensor([[0.0, 0, 0, 63, 63]]), 1).item() == inf


@compiled_only
@each_of([roi_align, rotated, ps_align])
def test_verify_passes_on_a_large_roi(kernel, pool):
    x, rois = torch.ones(1, 1, 100, 100, device=kernel.device), torch.tensor([[0.0, 0, 0, 99, 99]])
    with tritonops.backend("triton"), tritonops.verify():
        with_gradient(pool, x, rois.to(kernel.device), 1)


@compiled_only
@each_of([*MEANS, roi_pool])
@pytest.mark.parametrize("first", [0.1, inf])
def test_gradient_of_many_copies(route, pool, first):
    rois, upstream = torch.tensor([[0, 1.25, 1.25, 2.125, 2.375]] * 2000), torch.full((2000, 1, 3, 3), 0.1)
    upstream[0] = first
    arguments = (3, 1.0, 2) if pool in SAMPLED else (3,)
    check(route, pool, torch.ones(1, 1, 4, 4), rois, *arguments, upstream=upstream)


@compiled_only
@each_of([roi_align, roi_pool, rotated, psroi])
@pytest.mark.parametrize(("count", "bins"), [(100, 7), (1, 260)])
def test_gradient_of_many_bins_on_one_cell(route, pool, count, bins):
    rois, upstream = torch.tensor([[0.0, 1, 1, 1, 1]] * count), torch.full((count, 1, bins, bins), 0.1)
    check(route, pool, torch.ones(1, 1, 2, 2), rois, bins, upstream=upstream)


@compiled_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_tile_that_is_not_split_keeps_its_long_sums_accurate(kernel, dtype, monkeypatch):
    rois, upstream = torch.tensor([[0.0, 1, 1, 1, 1]] * 300), torch.full((300, 1, 7, 7), 0.1).to(dtype)
    monkeypatch.setattr(_tile_plan, "SUMS_BYTES", 0)
    monkeypatch.setattr("tritonops.kernels.roi._ps_roi_backward.plan_rounds", _tile_plan.plan_rounds.__wrapped__)
    check(kernel, psroi, torch.ones(1, 1, 2, 2, dtype=dtype), rois, 7, upstream=upstream)


def test_fractions_at_column_300(route):
    x = torch.zeros(1, 1, 2, 336)
    x[..., 301] = 1
    out = route(roi_align, x, torch.tensor([[0.0, 300, 0, 301, 1]]), (1, 7), 1.0, 2)
    assert (out.flatten() - (torch.arange(7) + 0.5) / 7).abs().max() < 1e-6


@compiled_only
@each_of(SAMPLED)
@pytest.mark.parametrize(("scale", "ratio", "aligned"), [(0.3, 2, True), (0.25, -1, False)])
def test_noise_far_from_the_origin(route, pool, scale, ratio, aligned):
    rng = generator()
    corners = torch.tensor([900.0, 500]) + 280 * torch.rand(12, 2, generator=rng)
    sizes = torch.logspace(-1, 1.6, 12)[:, None] * (0.5 + torch.rand(12, 2, generator=rng))
    rois = torch.cat([torch.zeros(12, 1), corners / scale, (corners + sizes) / scale], 1)
    if ratio > 0:  # a million adaptive samples would take the simulator too long
        rois[0, 1:] = torch.tensor([3.3, 1.7, 1301.9, 795.1]) / scale
    check(route, pool, feature_map(1, 1, 800, 1344), rois, 2 if pool is ps_align else 7, scale, ratio, aligned)
