"""RoIAlign of rotated boxes: against MMCV's outputs, the definition, and the upright operator."""

import itertools
import math

import pytest
import torch

import tritonops
from tests import golden
from tests.support.gradients import with_gradient
from tests.support.routes import compiled_only, large_memory, reference
from tritonops._cases.roi.inputs import feature_map, ramp, seeded_rois
from tritonops._cases.roi.roi_align_rotated import turned
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same


@golden.cases("roi_align_rotated", slow=lambda case: True)
def test_golden(route, case):
    inputs, expected = case.inputs, case.outputs

    def pool(features, rois):
        return mmcv.roi_align_rotated(features, rois, **case.kwargs)

    actual = route(with_gradient, pool, inputs["input"], inputs["rois"], upstream=inputs["grad_output"])
    assert_same(actual, (expected["output"], expected["grad_input"]))


@pytest.mark.parametrize(("clockwise", "expected"), [(False, [[9, 5], [10, 6]]), (True, [[6, 10], [5, 9]])])
def test_a_quarter_turn_by_hand(route, clockwise, expected):
    pool = mmcv.RoIAlignRotated(2, 0.5, sampling_ratio=1, clockwise=clockwise)
    assert_same(route(pool, ramp(), torch.tensor([[0, 4, 4, 4, 4, math.pi / 2]])), torch.tensor([[expected]]).float())


def by_definition(features, rois, bins, ratio, aligned):
    """One sample at a time, in float64."""
    height, width = features.shape[2:]
    out = features.new_zeros(len(rois), features.shape[1], *bins)
    for k, (image, cx, cy, w, h, angle) in enumerate(rois.tolist()):
        cx, cy, w, h = (cx - 0.5, cy - 0.5, w, h) if aligned else (cx, cy, max(w, 1), max(h, 1))
        down, across = (ratio or max(math.ceil(side / count), 0) for side, count in zip((h, w), bins, strict=True))
        for i, j, m, n in itertools.product(*map(range, (*bins, down, across))):
            v, u = h * ((i + (m + 0.5) / down) / bins[0] - 0.5), w * ((j + (n + 0.5) / across) / bins[1] - 0.5)
            x, y = cx + u * math.cos(angle) + v * math.sin(angle), cy - u * math.sin(angle) + v * math.cos(angle)
            if -1 <= x <= width and -1 <= y <= height:
                tents = [
                    (1 - (torch.arange(size).double() - min(max(p, 0), size - 1)).abs()).relu()
                    for p, size in ((y, height), (x, width))
                ]
                out[k, :, i, j] += tents[0] @ features[int(image)] @ tents[1] / (down * across)
    return out


@compiled_only
@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (0, False), (2, True), (11, True)])
def test_definition(route, ratio, aligned):
    features = feature_map(2, 2, 9, 17).double()
    odd = torch.tensor([[0, 8, 4, 400, 3, 0.2], [1, 8, 4, -9, 6, 1], [1, 3, 3, 0.2, 0.1, 2], [0, 30, -9, 60, 50, 4]])
    rois = torch.cat([turned(seeded_rois(4, 2, 9, 17)), odd]).double()
    expected = with_gradient(by_definition, features, rois, (2, 3), ratio, aligned)
    assert_same(route(with_gradient, mmcv.roi_align_rotated, features, rois, (2, 3), 1.0, ratio, aligned), expected)


@compiled_only
@pytest.mark.parametrize("ratio", [0, 2])
def test_without_a_turn_it_is_roi_align(route, ratio):
    features, rois = feature_map(2, 3, 20, 30).double(), seeded_rois(40, 2, 20, 30).double()
    expected = reference(with_gradient, tritonops.roi_align, features, rois, 7, 1.0, ratio, True)
    assert_same(route(with_gradient, mmcv.roi_align_rotated, features, turned(rois, 0.0), 7, 1.0, ratio), expected)


@compiled_only
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("shape", "count", "bins"),
    [
        ((3, 129, 13, 25), 33, (3, 5)),
        ((1, 64, 4, 8), 32, (8, 4)),
        ((1, 33, 5, 9), 1, (14, 14)),
        ((2, 2, 90, 130), 99, 7),
    ],
)
def test_sizes_around_block_edges(kernel, layout, shape, count, bins):
    arguments = feature_map(*shape).contiguous(memory_format=layout), turned(seeded_rois(count, shape[0], *shape[2:]))
    actual = kernel(with_gradient, mmcv.roi_align_rotated, *arguments, bins, 1.0)
    assert_same(actual, reference(with_gradient, mmcv.roi_align_rotated, *arguments, bins, 1.0))
    assert actual[1].is_contiguous(memory_format=layout)


@compiled_only
@pytest.mark.parametrize("ratio", [0, 64])
def test_huge_rois_take_bounded_time_and_give_next_to_nothing(route, ratio):
    boxes = [[1, 1, 1e9, 1e9, 1], [3, 3, 3e38, 3e38, 2], [1e9, 2, 2e9, 1e5, 0], [-1e38, 1e38, 2e38, 1e30, 3e38]]
    rois = torch.tensor([[0, *box] for box in boxes])
    for result in route(with_gradient, mmcv.roi_align_rotated, feature_map(1, 2, 6, 9), rois, 2, 1.0, ratio):
        assert result.abs().max() < 1e-6


@pytest.mark.parametrize(
    ("roi", "bins", "ratio"),
    [
        ([0, 389226976, 148706016, 1e9, 10, 2.776651382446289], (1, 2), 3),
        ([0, 117851136, 117851128, 4e8, 2, 2.356194496154785], (1, 3), 2),
    ],
)
def test_a_sample_that_rounding_puts_on_the_map_counts_on_both_routes(kernel, roi, bins, ratio):
    arguments = mmcv.roi_align_rotated, torch.ones(1, 1, 12, 12), torch.tensor([roi]), bins, 1.0, ratio
    expected = reference(with_gradient, *arguments)
    assert expected[0].any()
    assert_same(kernel(with_gradient, *arguments), expected)


def test_padding_gives_zeros_and_a_faulty_roi_nan(route):
    rois = torch.tensor([[-1, 2, 2, 2, 2, torch.nan], [1, 2, 2, 2, 2, 0], [0, 2, 2, 2, 2, torch.inf]])
    out, gradient = route(with_gradient, mmcv.roi_align_rotated, ramp(), rois, 1, 1.0)
    assert_same(out.flatten(), torch.tensor([0, torch.nan, torch.nan]))
    assert not gradient.any()


def test_infinity_reaches_only_what_has_a_weight_for_it(route):
    features, rois = ramp(), torch.tensor([[0, 2, 1.5, 2, 1, 0]])
    features[0, 0, 2], features[0, 0, 1, 3] = torch.inf, torch.nan
    upstream = torch.tensor([[[[torch.inf, 1]]]])
    out, gradient = route(with_gradient, mmcv.roi_align_rotated, features, rois, (1, 2), 1.0, upstream=upstream)
    assert out.flatten().tolist() == [5, 6]
    assert gradient.flatten().tolist() == [0] * 5 + [torch.inf, 1] + [0] * 9


@compiled_only
@large_memory
def test_offsets_past_two_to_the_31(kernel):
    features = torch.empty(2**31 + 64, dtype=torch.float16, device=kernel.device)
    features = features.as_strided((1, 1, 3, 4), (0, 0, 2**30, 1)).copy_(ramp()[:, :, :3])
    out = kernel(mmcv.roi_align_rotated, features, torch.tensor([[0, 2, 2, 2, 2, 0.0]]), 2, 1.0)
    assert out.flatten().tolist() == [5, 6, 9, 10]
