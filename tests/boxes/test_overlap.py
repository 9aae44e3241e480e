"""The four IoU matrices against their definitions, torchvision and the hard inputs."""

import math
import tracemalloc
from unittest import mock

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

import tritonops
from tests.support import compiler
from tests.support.routes import compiled_only, large_memory, recorded_launches, reference
from tritonops._cases.inputs import clustered_boxes, generator, grid_boxes
from tritonops._core.tensors import moved
from tritonops.diagnostics.agreement import assert_same
from tritonops.kernels.common.launch import Kernel
from tritonops_reference.boxes import overlap as reference_overlap

NAMES = ["box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou"]
every_measure = pytest.mark.parametrize("name", NAMES)


def tensor(rows, dtype=torch.float32):
    return torch.tensor(rows, dtype=dtype)


def scene(rows, columns):
    """Two sets of boxes, crowded so that many pairs overlap."""
    return clustered_boxes(rows + columns, per_object=40, size=(200, 200)).split([rows, columns])


def with_gradients(function, boxes1, boxes2, upstream=None, **options):
    leaves = [boxes.detach().requires_grad_() for boxes in (boxes1, boxes2)]
    result = function(*leaves, **options)
    if upstream is None:
        upstream = (torch.randint(-8, 9, result.shape, generator=generator()) / 8).to(result)
    return result.detach(), *torch.autograd.grad(result, leaves, upstream)


def assert_matches_torchvision(route, name, boxes1, boxes2, **options):
    expected = with_gradients(getattr(torchvision.ops, name), boxes1.double(), boxes2.double(), **options)
    assert_same(route(with_gradients, getattr(tritonops, name), boxes1, boxes2, **options), expected)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def by_counting_cells(name, first, second):
    """The definitions, for boxes with whole coordinates, with areas found by counting unit squares."""

    def cells(x1, y1, x2, y2):
        return {(x, y) for x in range(x1, x2) for y in range(y1, y2)}

    def angle(x1, y1, x2, y2):
        return math.atan2(x2 - x1, y2 - y1)

    def centre(x1, y1, x2, y2):
        return (x1 + x2) / 2, (y1 + y2) / 2

    covered = cells(*first) | cells(*second)
    iou = len(cells(*first) & cells(*second)) / len(covered)
    hull = [*map(min, first[:2], second[:2]), *map(max, first[2:], second[2:])]
    distance_iou = iou - math.dist(centre(*first), centre(*second)) ** 2 / (math.dist(hull[:2], hull[2:]) ** 2 + 1e-7)
    v = (2 / math.pi * (angle(*first) - angle(*second))) ** 2
    return {
        "box_iou": iou,
        "generalized_box_iou": iou - len(cells(*hull) - covered) / len(cells(*hull)),
        "distance_box_iou": distance_iou,
        "complete_box_iou": distance_iou - v * v / (1 - iou + v + 1e-7),
    }[name]


def box_lists(corner, side):
    box = st.builds(lambda x, y, width, height: [x, y, x + width, y + height], corner, corner, side, side)
    return st.lists(box, min_size=1, max_size=4)


WHOLE_BOXES = box_lists(st.integers(-4, 4), st.integers(1, 9))
# Even corners and odd sides: many equal edges, yet no boxes that touch.
TIED_BOXES = box_lists(st.sampled_from([-2, 0, 2, 4]), st.sampled_from([1, 3, 5]))


@every_measure
@settings(max_examples=12)
@given(first=WHOLE_BOXES, second=WHOLE_BOXES)
def test_equals_the_definition(route, name, first, second):
    expected = tensor([[by_counting_cells(name, a, b) for b in second] for a in first], torch.float64)
    assert_same(route(getattr(tritonops, name), tensor(first, torch.float64), tensor(second, torch.float64)), expected)


@every_measure
@settings(max_examples=8)
@given(first=TIED_BOXES, second=TIED_BOXES, dtype=st.sampled_from([torch.float32, torch.float64]))
def test_gradients_at_equal_edges_are_torchvisions(route, name, first, second, dtype):
    assert_matches_torchvision(route, name, tensor(first, dtype), tensor(second, dtype))


def test_boxes_that_only_touch_get_no_gradient(route):
    results = route(with_gradients, tritonops.box_iou, tensor([[0, 0, 2, 2]]), tensor([[2, 0, 4, 2]]), torch.ones(1, 1))
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("fmt", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
def test_iou_is_the_ieee_formula_bit_for_bit(route, fmt, dtype):
    first, second = (torchvision.ops.box_convert(boxes.to(dtype) / 3, "xyxy", fmt) for boxes in scene(24, 120))
    expected = torchvision.ops.box_iou(first, second, fmt)
    assert expected.count_nonzero() > 500
    assert_equal(route(tritonops.box_iou, first, second, fmt), expected)


def test_iou_of_three_tenths_is_the_rounded_threshold(route):
    assert_equal(route(tritonops.box_iou, tensor([[0, 0, 10, 1]]), tensor([[0, 0, 3, 1]])), tensor([[0.3]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
def test_complete_iou_at_every_aspect_ratio(route, dtype):
    wide = torch.zeros(128, 4, dtype=dtype)
    angles = torch.linspace(1e-4, math.pi / 2 - 1e-4, 128, dtype=dtype)
    wide[:, 2], wide[:, 3] = angles.sin(), angles.cos()
    boxes = tensor([[0, 0, 1, 1], [0, 0, 0.01, 1], [0, 1, 1, 0]], dtype)  # the last has a negative height
    expected = torchvision.ops.complete_box_iou(boxes[:2].double(), wide.double())
    result = route(tritonops.complete_box_iou, boxes, wide)
    assert_same(result[:2], expected)
    assert_same(result, reference(tritonops.complete_box_iou, boxes.double(), wide.double()))


@pytest.mark.parametrize("shape", [(1, 1), (7, 33), (8, 32), (9, 31), (33, 7), (32, 8), (31, 9), (2, 129), (127, 2)])
def test_sizes_around_tile_edges(route, shape):
    assert_matches_torchvision(route, "box_iou", *scene(*shape))


@pytest.mark.parametrize("shape", [(1, 255), (2, 256), (3, 257), (15, 3), (16, 3), (17, 128)])
def test_sizes_around_the_edges_of_backward_chunks(route, shape):
    assert_matches_torchvision(route, "box_iou", *scene(*shape))


@compiled_only
@every_measure
@pytest.mark.parametrize("shape", [(20, 9001), (9001, 20), (300, 300)])
def test_large_matrices_are_right_and_repeat(kernel, name, shape, monkeypatch):
    arguments = (with_gradients, getattr(tritonops, name), *scene(*shape))
    first = kernel(*arguments)
    assert_same(first, reference(*arguments))
    monkeypatch.setenv("PTXSIM_REVERSE", "1")
    assert_equal(kernel(*arguments), first)


@pytest.mark.parametrize("pairs", [3, 10, 50])
def test_reference_blocks_cut_every_dimension(monkeypatch, pairs):
    monkeypatch.setattr(reference_overlap, "PAIRS_PER_BLOCK", pairs)
    first, second = scene(20, 25)
    assert_matches_torchvision(reference, "complete_box_iou", first.view(5, 4, 4), second.view(5, 5, 4))


def test_reference_needs_little_memory_beyond_its_result():
    first, second = (boxes.numpy() for boxes in scene(1500, 1500))
    tracemalloc.start()
    result = reference_overlap.box_overlap(first, second, "complete", "xyxy", 1e-7)
    reference_overlap.box_overlap_backward(result, first, second, "complete", "xyxy", 1e-7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.nbytes + 6e6


@pytest.mark.parametrize(("batch1", "batch2"), [((), (2,)), ((3,), (1,)), ((2, 1), (1, 2)), ((1, 2, 1), (2,))])
def test_leading_dimensions_broadcast(route, batch1, batch2):
    first, second = scene(2 * math.prod(batch1), 3 * math.prod(batch2))
    assert_matches_torchvision(route, "box_iou", first.view(*batch1, 2, 4), second.view(*batch2, 3, 4))


def test_leading_dimensions_that_clash_are_refused():
    with pytest.raises(ValueError, match=r"boxes1 and boxes2 must broadcast, got shapes \[2, 1, 4\] and \[3, 1, 4\]"):
        tritonops.box_iou(torch.ones(2, 1, 4), torch.ones(3, 1, 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16, torch.int64], ids=str)
def test_narrow_boxes_are_widened_before_any_arithmetic(route, dtype):
    result = route(tritonops.box_iou, tensor([[0, 0, 320, 320]], dtype), tensor([[0, 0, 320, 288]], dtype))
    assert_equal(result, tensor([[0.9]]))


@every_measure
def test_uint8_boxes_that_are_apart(route, name):
    first, second = [0, 0, 10, 10], [220, 220, 250, 230]
    result = route(getattr(tritonops, name), tensor([first], torch.uint8), tensor([second], torch.uint8))
    assert result.dtype == torch.float32
    assert_same(result, tensor([[by_counting_cells(name, first, second)]]))


@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
def test_formats_are_converted_after_widening(route, fmt):
    """In uint8, the first box would end past 255 as xywh, and have its half width rounded as cxcywh."""
    first, second = tensor([[200, 0, 101, 2]], torch.uint8), tensor([[200, 0, 25, 2]], torch.uint8)
    assert_equal(route(tritonops.box_iou, first, second, fmt), tensor([[25 / 101]]))


@pytest.mark.parametrize(
    ("dtype1", "dtype2", "result_dtype"),
    [
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float64, torch.float64),
        (torch.float64, torch.float32, torch.float64),
    ],
    ids=str,
)
def test_mixed_types(route, dtype1, dtype2, result_dtype):
    first, second = (boxes.to(dtype) for boxes, dtype in zip(scene(3, 4), (dtype1, dtype2), strict=True))
    results = route(with_gradients, tritonops.box_iou, first, second)
    assert [result.dtype for result in results] == [result_dtype, dtype1, dtype2]
    assert_same(results, reference(with_gradients, tritonops.box_iou, first.double(), second.double()))


def test_gradient_against_integer_boxes_takes_one_launch(kernel):
    first, second = moved((scene(3, 4)[0] / 10, grid_boxes(4).long()), kernel.device)
    with kernel.active() as launches:
        (gradient,) = torch.autograd.grad(tritonops.generalized_box_iou(first.requires_grad_(), second).sum(), first)
    assert len(launches) == 2
    expected = with_gradients(torchvision.ops.generalized_box_iou, first.cpu(), second.cpu().float(), torch.ones(3, 4))
    assert_same(gradient, expected[1])


@pytest.mark.parametrize(
    ("name", "options"), [(name, {}) for name in NAMES] + [(name, {"eps": 0}) for name in NAMES[2:]], ids=str
)
def test_two_equal_points_give_zero_and_no_gradient(route, name, options):
    point = tensor([[5, 5, 5, 5]])
    results = route(with_gradients, getattr(tritonops, name), point, point, torch.ones(1, 1), **options)
    assert_equal(results, (torch.zeros(1, 1), torch.zeros(1, 4), torch.zeros(1, 4)))


@pytest.mark.parametrize(("name", "options"), [(name, {}) for name in NAMES] + [("box_iou", {"fmt": "xywh"})], ids=str)
def test_nan_in_any_coordinate_fills_its_row_and_no_other(route, name, options):
    first, second = grid_boxes(5), grid_boxes(2, 1) + 100
    first[:4].fill_diagonal_(torch.nan)
    result, gradient1, gradient2 = route(with_gradients, getattr(tritonops, name), first, second, **options)
    assert result[:4].isnan().all()
    assert gradient1[:4].isnan().all()
    assert gradient2.isnan().all()
    assert result[4].isfinite().all()
    assert gradient1[4].isfinite().all()


@every_measure
def test_infinite_and_huge_boxes_follow_the_formula(route, name):
    boxes = tensor([[0, 0, math.inf, 4], [-math.inf, 0, math.inf, 4], [0, 0, 1e30, 1e30], [1, 1, 3, 3], [0, 0, 1e9, 1]])
    assert_same(route(getattr(tritonops, name), boxes, boxes), getattr(torchvision.ops, name)(boxes, boxes))


def far_apart(values, strides, device):
    return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=device).copy_(values)


@pytest.mark.parametrize("strides", [(2**30 + 4, 1), (1, 2**30)], ids=["boxes", "coordinates"])
@large_memory
def test_box_offsets_past_int32(kernel, strides):
    boxes = grid_boxes(3, cells=2).to(torch.uint8)
    spread = far_apart(boxes, strides, kernel.device)
    assert_equal(kernel(tritonops.box_iou, spread, spread), reference(tritonops.box_iou, boxes, boxes))
    assert not kernel(tritonops.degenerate_boxes, spread).any()


@large_memory
def test_upstream_offsets_past_int32(kernel):
    upstream = torch.arange(6.0).view(3, 2)
    spread = far_apart(upstream, (2**30, 1), kernel.device)
    arguments = (with_gradients, tritonops.box_iou, *scene(3, 2))
    assert_same(kernel(*arguments, spread), reference(*arguments, upstream))


@large_memory
def test_output_offsets_past_int32(kernel):
    """Only the first tile is computed, whose last row starts past element 2**31."""
    first, second = scene(8, 1)
    many = moved(second, kernel.device).expand(2**31 // 7 + 1, 4)
    launch = Kernel.launch
    with mock.patch.object(Kernel, "launch", lambda self, _, *args: launch(self, (1,), *args)), kernel.active():
        result = tritonops.box_iou(first.to(kernel.device), many)
    assert result[-1, 0] > 0
    assert_equal(result[:, :1].cpu(), torchvision.ops.box_iou(first, second))


@pytest.mark.slow
def test_fifty_box_counts_need_a_handful_of_compiles(kernel):
    counts = [*range(1, 34), *range(48, 304, 16), 4819]
    with recorded_launches(run=False), kernel.active() as launches:
        for rows, columns in zip(counts, counts[7:] + counts[:7], strict=True):
            with_gradients(tritonops.box_iou, *moved(scene(rows, columns), kernel.device))
            tritonops.degenerate_boxes(grid_boxes(rows).to(kernel.device))
    assert len(launches) == 4 * 50
    binaries = compiler.compile_for("sm_90", compiler.described(launches))
    assert {name.split(":")[1]: count for name, count in binaries.items()} == {
        "box_overlap_kernel": 2,
        "box_overlap_backward_kernel": 3,
        "degenerate_boxes_kernel": 1,
    }
