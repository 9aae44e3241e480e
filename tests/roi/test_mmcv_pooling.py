"""MMCV's RoI pooling, which it has only for GPUs, against definitions in torch that autograd differentiates."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch.nn.functional import grid_sample

from tests.support.gradients import with_gradient
from tests.support.routes import compiled_only, reference
from tests.support.table import entry_named, run
from tritonops._cases.evaluation import evaluate
from tritonops._cases.roi.deform_roi_pool import pooling
from tritonops._cases.roi.inputs import awkward_rois, feature_map, invalid_rois, padding_rois, ramp, seeded_rois
from tritonops._core.tensors import map_tensors
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same

DEFORMABLE = entry_named("deform_roi_pool")


def max_pool_by_slices(input, rois, bins, scale):
    out = input.new_zeros(len(rois), input.shape[1], bins, bins)
    for (k, roi), i, j in itertools.product(enumerate(rois), range(bins), range(bins)):
        low, high = roi[1:3] * scale, (roi[3:] + 1) * scale
        size, index = (high - low) / bins, torch.tensor([j, i])
        (left, top), (right, bottom) = (
            (index * size + low).floor().clamp(0).int(),
            ((index + 1) * size + low).ceil().clamp(0).int(),
        )
        cells = input[int(roi[0]), :, top:bottom, left:right].flatten(1)
        if (size > 0).all() and cells.numel():
            out[k, :, i, j] = cells.max(1).values
    return out


def deformable_by_grid_sample(input, rois, offset, output_size, spatial_scale=1.0, sampling_ratio=0, gamma=0.1):
    out, bins = input.new_zeros(len(rois), input.shape[1], *output_size), torch.tensor(output_size[::-1])
    extent = torch.tensor([input.shape[3], input.shape[2]])
    for (k, roi), i, j in itertools.product(enumerate(rois), *map(range, output_size)):
        start, size = roi[1:3] * spatial_scale - 0.5, (roi[3:] - roi[1:3]) * spatial_scale
        counts = [sampling_ratio or math.ceil(length) for length in size / bins]
        if min(counts) > 0:
            within = torch.cartesian_prod(*((torch.arange(n, dtype=input.dtype) + 0.5) / n for n in counts))
            points = start + gamma * size * offset[k, :, i, j] + (torch.tensor([j, i]) + within) * size / bins
            grid = (2 * points / (extent - 1) - 1)[None, None]
            values = grid_sample(input[int(roi[0])][None], grid, padding_mode="border", align_corners=True)[0, :, 0]
            out[k, :, i, j] = (values * ((points >= -1) & (points <= extent)).all(1)).mean(1)
    return out


def test_roi_pool_ends_a_pixel_past_the_corner_and_does_not_round(route):
    rois = torch.tensor([[0, 0, 0, 3, 3], [0, 1.5, 1.5, 3.5, 3.5], [0, 4, 0, 3, 3]])
    expected = torch.tensor([[0.0, 1, 4, 5], [5, 6, 9, 10], [0, 0, 0, 0]]).view(3, 1, 2, 2)
    assert_same(route(mmcv.RoIPool(2, 0.5), ramp(), rois), expected)


def test_roi_pool_equals_its_definition(route):
    arguments = feature_map(1, 2, 4, 9), torch.cat([seeded_rois(3, 1, 8, 18), awkward_rois(8, 18)[:8]]), 2, 0.5
    assert_same(route(with_gradient, mmcv.roi_pool, *arguments), with_gradient(max_pool_by_slices, *arguments))


@pytest.mark.parametrize("sampling_ratio", [0, 3])
def test_deform_roi_pool_equals_its_definition(route, sampling_ratio):
    def rois():
        return torch.cat([seeded_rois(2, 1, 8, 14), torch.tensor([[0, -9, -7, 21, 15.5], [0, 11, 7, 2, 1]])])

    arguments = pooling((1, 3, 4, 7), rois, (2, 3), spatial_scale=0.5, sampling_ratio=sampling_ratio, gamma=0.2)
    expected = evaluate(DEFORMABLE, map_tensors(torch.Tensor.double, arguments), deformable_by_grid_sample)
    assert_same(run(route, DEFORMABLE, arguments), expected)


def test_padding_gives_zeros_and_faults_give_nan():
    rois = torch.cat([padding_rois(), invalid_rois(1), torch.tensor([[0.0, 0, 0, 3, 3]])])
    offset = torch.zeros(len(rois), 2, 1, 1).index_fill(0, torch.tensor([0, 12]), torch.inf)
    expected = torch.tensor([0.0] * 4 + [torch.nan] * 9).view(-1, 1, 1, 1), torch.zeros(1, 1, 4, 4)
    assert_same(reference(with_gradient, mmcv.deform_roi_pool, ramp(), rois, offset, 1), expected)
    for function in mmcv.roi_pool, partial(mmcv.roi_align, pool_mode="max"):
        assert_same(reference(with_gradient, function, ramp(), rois[:-1], 1), (expected[0][:-1], expected[1]))


def test_an_infinite_cell_spoils_only_the_slope_that_it_has_a_part_in(route):
    """The sample lies on cell (1, 1). Its slopes are to the cell on its right and to the one below."""
    input, rois = ramp().repeat(2, 1, 1, 1), torch.tensor([[0.0, 1, 1, 2, 2], [1, 1, 1, 2, 2]])
    input[0, 0, 1, 2] = input[1, 0, 2, 1] = torch.inf

    def gradient(offset, input, rois, upstream=1.0):
        out = mmcv.deform_roi_pool(input, rois, offset.requires_grad_(), 1, gamma=1.0)
        return torch.autograd.grad(out.sum() * upstream, offset)[0]

    expected = torch.tensor([[torch.inf, 4], [1, torch.inf]]).view(2, 2, 1, 1)
    assert_same(route(gradient, torch.zeros(2, 2, 1, 1), input, rois), expected)
    infinite = torch.full((2, 2, 1, 1), torch.inf)
    assert_same(route(gradient, torch.zeros(2, 2, 1, 1), ramp().repeat(2, 1, 1, 1), rois, torch.inf), infinite)


@compiled_only
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_crowd_far_from_the_origin(kernel, layout):
    """It splits tiles into parts, and float32 positions would be too coarse there."""

    def rois():
        return seeded_rois(70, 1, 12, 24) + torch.tensor([0, 2000, 0, 2000, 0])

    arguments = pooling((1, 3, 12, 2030), rois, (7, 7), sampling_ratio=2)
    arguments["input"] = arguments["input"].contiguous(memory_format=layout)
    exact = run(reference, DEFORMABLE, map_tensors(torch.Tensor.double, arguments))
    assert_same(run(kernel, DEFORMABLE, arguments), exact)
    for function in mmcv.roi_pool, partial(mmcv.roi_align, pool_mode="max"):
        call = with_gradient, function, arguments["input"], rois(), 7
        assert_same(kernel(*call), reference(*call))


def test_the_packs_have_mmcvs_parameters_and_start_as_roi_align():
    plain, modulated = mmcv.DeformRoIPoolPack((2, 3), 4, 5, 0.5), mmcv.ModulatedDeformRoIPoolPack((2, 3), 4, 5, 0.5)
    layers = {"offset_fc.0": (5, 24), "offset_fc.2": (5, 5), "offset_fc.4": (12, 5)}
    features, rois = feature_map(1, 4, 6, 7), seeded_rois(3, 1, 12, 14)
    for pack, shapes, factor in (
        (plain, layers, 1),
        (modulated, layers | {"mask_fc.0": (5, 24), "mask_fc.2": (6, 5)}, 0.5),
    ):
        expected = {f"{name}.weight": shape for name, shape in shapes.items()}
        expected |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
        assert {name: value.shape for name, value in pack.state_dict().items()} == expected
        assert_same(pack(features, rois), factor * mmcv.roi_align(features, rois, (2, 3), 0.5))
        assert pack(features, rois[:0]).shape == (0, 4, 2, 3)
    plain.offset_fc[4].bias.data[:6] = 1  # the first half moves bins in x
    moved = rois + 0.1 * (rois[:, 3] - rois[:, 1])[:, None] * torch.tensor([0, 1, 0, 1, 0])
    assert_same(plain(features, rois), mmcv.roi_align(features, moved, (2, 3), 0.5))
