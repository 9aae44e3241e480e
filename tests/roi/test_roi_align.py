"""RoIAlign on one map: known values, hostile RoIs, torchvision and a sample-by-sample definition."""

import itertools
import math
from math import inf, nan

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

import tritonops
from tests.support.gradients import with_gradient
from tests.support.routes import RUNNER, compiled_only, reference
from tritonops import roi_align
from tritonops._cases.roi import inputs
from tritonops._cases.roi.inputs import feature_map, ramp, seeded_rois
from tritonops.diagnostics.agreement import assert_same


def centres(route, x, rois, aligned=False):
    """Each RoI as one bin, which on a linear map holds the value at its centre, and the gradient of their sum."""
    rois = torch.tensor(rois, dtype=torch.float32)
    out, gradient = route(
        with_gradient, roi_align, x, rois, 1, 1.0, 2, aligned, upstream=torch.ones(len(rois), 1, 1, 1)
    )
    return out.flatten(), gradient


def test_non_finite_roi_gives_nan_and_no_gradient(route):
    out, gradient = centres(route, ramp(), [[0, 0, 0, 2, 2], [0, nan, 0, 2, 2]], aligned=True)
    assert_same(out, torch.tensor([2.5, nan]))
    assert gradient[0, 0].tolist() == [[0.25, 0.25, 0, 0], [0.25, 0.25, 0, 0], [0] * 4, [0] * 4]


def test_image_index_outside_the_batch_reads_no_neighbour(route):
    middle = torch.cat([ramp() + 100, ramp(), ramp() + 200])[1:2]
    out, gradient = centres(route, middle, [[0, 0, 0, 2, 2], [-1, 0, 0, 2, 2], [1, 0, 0, 2, 2]])
    assert_same(out, torch.tensor([5, 0, nan]))
    assert torch.equal(gradient, centres(route, ramp(), [[0, 0, 0, 2, 2]])[1])


def test_nan_upstream_of_padding_and_invalid_rois_goes_nowhere(route):
    rois = torch.cat([inputs.padding_rois(), inputs.invalid_rois(1), torch.tensor([[0, -3e38, 0, 3e38, 2]])])
    out, gradient = route(with_gradient, roi_align, ramp(), rois, 1, upstream=torch.full((len(rois), 1, 1, 1), nan))
    assert_same(out.flatten(), torch.tensor([0] * 4 + [nan] * 9))
    assert not gradient.any()


def test_huge_rois_cost_no_more_than_the_map(route):
    out, gradient = route(with_gradient, roi_align, ramp(), inputs.huge_rois(), 2)
    assert out.abs().max() < 1e-5
    assert gradient.abs().max() < 1e-5


@pytest.mark.parametrize(
    ("box", "sampling_ratio"), [([-300, -200, 500, 100], -1), ([3, -90, 70, 5], 40), ([50, 40, -30, -20], 30)]
)
def test_samples_off_the_map_are_skipped_but_counted(route, box, sampling_ratio):
    args = (feature_map(1, 1, 5, 6).double(), torch.tensor([[0.0, *box]]).double(), 2, 1.0, sampling_ratio, True)
    expected = by_definition(*args)
    assert expected.any()
    out, gradient = route(with_gradient, roi_align, *args)
    assert_same(out, expected)
    assert_same(gradient, with_gradient(by_definition, *args)[1])


def test_half_types_keep_float32_positions(route):
    assert centres(route, ramp().bfloat16(), [[0, 0, 0, 2, 2]])[0].tolist() == [5]
    stripes = (torch.arange(3000) % 2).bfloat16().view(1, 1, 1, -1)
    assert route(roi_align, stripes, torch.tensor([[0, 2899.75, 0, 2900.75, 1]]), 1).item() == 0.25


@pytest.mark.parametrize(
    "route", ["reference", pytest.param("kernel", marks=[pytest.mark.kernel, compiled_only])], indirect=True
)
def test_float16_mean_of_4096_samples(route):
    ones = torch.ones(1, 1, 64, 64, dtype=torch.float16)
    assert route(roi_align, ones, torch.tensor([[0.0, 0, 0, 64, 64]]), 1, aligned=True).item() == 1


def test_strided_map(route):
    assert centres(route, ramp().transpose(2, 3), [[0, 0, 0, 3, 1]])[0].tolist() == [6.5]


@pytest.mark.parametrize("channels", [slice(None), slice(3, 11), slice(None, None, 2)], ids=["all", "some", "spaced"])
def test_gradient_has_the_layout_of_a_channels_last_map(route, channels):
    x = feature_map(1, 16, 4, 5).contiguous(memory_format=torch.channels_last)[:, channels]
    rois = seeded_rois(2, 1, 4, 5)
    out, gradient = route(with_gradient, roi_align, x, rois, 2)
    assert gradient.is_contiguous(memory_format=torch.channels_last)
    assert_same((out, gradient), with_gradient(torchvision.ops.roi_align, x, rois, 2))


def test_no_rois_give_a_zero_gradient(route):
    out, gradient = route(with_gradient, roi_align, ramp().half(), torch.ones(0, 5), 2, launches=False)
    assert (out.shape, out.dtype) == ((0, 1, 2, 2), torch.float16)
    assert torch.equal(gradient, torch.zeros(1, 1, 4, 4).half())


def test_samples_count_up_to_one_cell_off_the_map(route):
    edges = [-1.0, math.nextafter(-1, -2), 4.0, math.nextafter(4, 5)]
    points = torch.tensor([[0, x + 0.5, 1.5, x + 0.5, 1.5] for x in edges], dtype=torch.float64)
    assert route(roi_align, ramp().double(), points, 1, 1.0, 1, True).flatten().tolist() == [4, 0, 7, 0]


def test_infinity_reaches_only_what_has_a_weight_for_it(route):
    x, upstream, rois = torch.zeros(1, 1, 8, 8), torch.zeros(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 8, 8]])
    x[0, 0, 2, 5] = upstream[0, 0, 1, 2] = inf
    out, gradient = route(with_gradient, roi_align, x, rois, 4, 1.0, 2, True, upstream=upstream)
    assert torch.equal(out, upstream)
    assert torch.equal(gradient, upstream.repeat_interleave(2, 2).repeat_interleave(2, 3))


def test_roi_that_reaches_each_of_four_tiles_by_one_cell(route):
    gradient = centres(route, torch.zeros(1, 1, 8, 20), [[0, 15.75, 3.75, 16.25, 4.25]], aligned=True)[1]
    assert gradient[0, 0, 3:5, 15:17].tolist() == [[0.25, 0.25], [0.25, 0.25]]


def by_definition(x, rois, bins, scale, sampling_ratio, aligned):
    """One sample at a time, in Python floats."""
    height, width = x.shape[2:]

    def taps(low, high, index, size):
        start = low * scale - 0.5 * aligned
        length = (high * scale - 0.5 * aligned) - start
        step = (length if aligned else max(length, 1)) / bins
        count = sampling_ratio if sampling_ratio > 0 else math.ceil(step)
        weights = [0.0] * size
        for position in (start + index * step + (sample + 0.5) * step / count for sample in range(count)):
            if -1 <= position <= size:
                for cell in range(size):
                    weights[cell] += max(1 - abs(min(max(position, 0), size - 1) - cell), 0) / count
        return x.new_tensor(weights)

    pooled = [
        (x[int(image)] * taps(y1, y2, row, height)[:, None] * taps(x1, x2, column, width)).sum((1, 2))
        for image, x1, y1, x2, y2 in rois.tolist()
        for row, column in itertools.product(range(bins), repeat=2)
    ]
    return torch.stack(pooled).view(len(rois), bins, bins, -1).permute(0, 3, 1, 2)


@st.composite
def calls(draw, inverted):
    """Corners lie on quarter cells, so that samples often fall exactly on a cell or on the map's limits."""
    height, width = draw(st.integers(1, 11)), draw(st.integers(1, 19))
    xs, ys = (st.tuples(*[st.integers(-12, 4 * size + 12)] * 2) for size in (width, height))
    order = tuple if inverted else sorted
    rows = draw(st.lists(st.tuples(st.integers(0, 1), xs.map(order), ys.map(order)), min_size=1, max_size=3))
    scale = draw(st.sampled_from([1.0, 0.25, 0.3]))
    rois = torch.tensor([[image, *(v / 4 / scale for v in (x[0], y[0], x[1], y[1]))] for image, x, y in rows])
    x = feature_map(2, draw(st.integers(1, 3)), height, width)
    return x, rois, draw(st.integers(1, 9)), scale, draw(st.integers(-1, 3)), draw(st.booleans())


@given(calls(inverted=False))
@settings(max_examples=80)
def test_reference_equals_torchvision(call):
    assert_same(reference(with_gradient, roi_align, *call), with_gradient(torchvision.ops.roi_align, *call))


@given(calls(inverted=True))
@settings(max_examples=50)
def test_reference_equals_the_definition(call):
    call = (call[0].double(), call[1].double(), *call[2:])
    assert_same(reference(with_gradient, roi_align, *call), with_gradient(by_definition, *call))


@given(calls(inverted=True))
@settings(max_examples=6 if RUNNER == "interpreter" else 100)
def test_kernel_equals_reference(kernel, call):
    assert_same(kernel(with_gradient, roi_align, *call), reference(with_gradient, roi_align, *call))


@pytest.mark.parametrize("sampling_ratio", [1, -1])
def test_reference_on_windows_too_sparse_or_large_to_take_whole(sampling_ratio):
    call = (feature_map(1, 9, 200, 300), torch.tensor([[0, 3.3, 1.2, 290, 195]]), (3, 4), 1.0, sampling_ratio)
    exact = with_gradient(torchvision.ops.roi_align, call[0].double(), call[1].double(), *call[2:])
    assert_same(reference(with_gradient, roi_align, *call), exact)


def test_module(route):
    options = ((2, 3), 0.5, 2, True)
    ours, theirs = tritonops.RoIAlign(*options), torchvision.ops.RoIAlign(*options)
    x, boxes = feature_map(2, 2, 5, 6), inputs.as_list(seeded_rois(3, 2, 10, 12), 2)
    assert_same(route(ours, x, rois=boxes), theirs(x, boxes))
    assert repr(ours) == repr(theirs)


def test_backward_does_not_keep_the_map():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.untyped_storage().nbytes()), id):
        reference(roi_align, feature_map(1, 4, 30, 30).requires_grad_(), torch.zeros(1, 5), 2)
    assert sum(saved) == 5 * 4
