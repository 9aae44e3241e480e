"""The overlap of rotated boxes: by hand, against exact geometry and the peers, and its gradients."""

import math
from functools import cache, partial

import pytest
import torch
import torchvision

from tests import golden
from tests.support.gradients import with_gradient
from tests.support.polygons import exact_overlap, hard_pairs
from tests.support.routes import compiled_only, reference
from tritonops import box_convert, box_iou
from tritonops._cases.boxes.rotated_inputs import in_degrees, rotated_boxes, rotated_grid_boxes
from tritonops._cases.inputs import generator, spoiled
from tritonops.compat.mmcv import box_iou_rotated, diff_iou_rotated_2d
from tritonops.diagnostics.agreement import assert_same
from tritonops.ops.boxes import ROTATED_FORMATS

OCTAGON = 8 * (math.sqrt(2) - 1)
BY_HAND = [
    ([0, 0, 2, 2, 0], [0, 0, 2, 2, 45], OCTAGON / (8 - OCTAGON)),
    ([0, 0, 6, 2, 30], [0, 0, 6, 2, 120], 4 / 20),
    ([0, 0, 2, 2, 0], [1, 0, math.sqrt(2), math.sqrt(2), 45], 1 / 5),
    ([0, 0, 8, 2, 45], [1, -1, 1, 1, 10], 1 / 16),  # counter-clockwise, with y pointing down
    ([0, 0, 8, 2, 45], [2, 2, 1, 1, 10], 0),
    # torchvision 0.29 gives 0.333, 0.595, 1 and 0.326 for these.
    ([126, 5, 170, 142, 65], [126, 5, 170, 142, 245], 1),
    ([65, 0, 7, 39, 18], [65, 0, 7, 39, 18.00003], 0.9999985),
    ([30, 91, 13, 34, 22], [30, 91, 4, 34, 22], 4 / 13),
    ([6, 5, 93, 62, -17], [6, 5, 29, 62, -17], 29 / 93),
]


def in_format(boxes, fmt):
    return box_convert(in_degrees(boxes), "cxcywhr", fmt)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "fmt", ["cxcywhr", *(pytest.param(fmt, marks=pytest.mark.slow) for fmt in ("xywhr", "xyxyxyxy"))]
)
def test_by_hand(route, fmt):
    first, second, expected = (torch.tensor(column, dtype=torch.float64) for column in zip(*BY_HAND, strict=True))
    iou = route(box_iou, box_convert(first, "cxcywhr", fmt), box_convert(second, "cxcywhr", fmt), fmt)
    torch.testing.assert_close(iou.diagonal(), expected, rtol=0, atol=2e-7)


def test_iof_and_the_sense_of_the_angle(route):
    bar, square = torch.tensor([[0, 0, 8, 2, math.pi / 4]]), torch.tensor([[2.0, 2, 1, 1, 0]])
    assert route(box_iou_rotated, square, bar, "iof").item() == 1
    assert route(box_iou_rotated, bar, square, "iof").item() == pytest.approx(1 / 16)
    assert route(box_iou_rotated, square, bar, "iof", clockwise=False).item() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_box_with_itself_gives_exactly_one_and_no_gradient(route, dtype):
    boxes = rotated_boxes(100).to(dtype)[None]
    iou, gradient = route(with_gradient, diff_iou_rotated_2d, boxes, boxes)
    assert (iou == 1).all()
    assert_same(gradient, torch.zeros_like(gradient))


@pytest.mark.parametrize(
    ("count", "mode"), [(400, "iou"), (400, "iof"), pytest.param(40_000, "iou", marks=compiled_only)]
)
def test_hard_pairs_agree_with_clipping(route, count, mode):
    first, second = (boxes.float() for boxes in hard_pairs(count))
    result = route(box_iou_rotated, first, second, mode, aligned=True)
    torch.testing.assert_close(result.double(), exact_overlap(first, second, "radians", mode), rtol=0, atol=1e-5)
    assert ((result >= 0) & (result <= 1)).all()


def test_iof_of_a_small_box_on_a_large_ones_edge(route):
    large = rotated_boxes(100) * torch.tensor([1, 1, 0, 0, 1]) + torch.tensor([0, 0, 20_000, 20_000, 0])
    small = torch.cat([large[:, :2], torch.full((100, 2), 3.0), large[:, 4:].roll(1)], 1)
    small[:, :2] += 10_000 * torch.cat([large[:, 4:].cos(), large[:, 4:].sin()], 1)
    expected = exact_overlap(small, large, "radians", "iof")
    assert ((expected > 0.4) & (expected < 0.6)).all()
    assert_same(route(box_iou_rotated, small, large, "iof", aligned=True), expected)


def test_gradients_of_nearly_identical_boxes_agree_with_a_float64_run(route):
    boxes = rotated_boxes(100)[None]
    others = boxes + 1e-5 * torch.tensor([30, 30, 30, 30, 1]) * torch.randn(boxes.shape, generator=generator())
    expected = reference(with_gradient, diff_iou_rotated_2d, boxes.double(), others.double())
    assert_same(route(with_gradient, diff_iou_rotated_2d, boxes, others), expected)


@pytest.mark.parametrize("count", [200, pytest.param(40_000, marks=compiled_only)])
def test_each_hard_pairs_gradient_agrees_with_a_float64_run(route, count):
    first, second = (boxes.float()[None] for boxes in hard_pairs(count))
    for pair in (first, second), (second, first):
        _, expected = reference(with_gradient, diff_iou_rotated_2d, *(boxes.double() for boxes in pair))
        _, gradient = route(with_gradient, diff_iou_rotated_2d, *pair)
        assert ((gradient - expected).abs() <= 1e-5 * expected.abs().amax(2, keepdim=True).clamp(min=1)).all()


@cache
def hard_pairs_in(fmt):
    first, second = (in_format(boxes, fmt).float() for boxes in hard_pairs(40_000, seed=1))
    return first, second, exact_overlap(first, second, fmt)


@compiled_only
@pytest.mark.parametrize("fmt", ROTATED_FORMATS)
def test_40000_hard_pairs_agree_with_clipping_in_every_format(route, fmt):
    first, second, expected = hard_pairs_in(fmt)
    iou = route(box_iou, first.view(5000, 8, -1), second.view(5000, 8, -1), fmt).diagonal(0, 1, 2).flatten()
    torch.testing.assert_close(iou.double(), expected, rtol=0, atol=1e-5)


def test_boxes_that_are_apart_give_exactly_zero(route):
    first, second = rotated_boxes(500, per_object=1, size=(100, 100)).view(2, 250, 5) * torch.tensor(
        [0.2, 0.2, 1, 1, 1]
    )
    apart = exact_overlap(first, second, "radians") == 0
    assert 20 < apart.sum() < 230
    assert_equal(route(box_iou_rotated, first, second, aligned=True) == 0, apart)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kernel_has_the_references_bits(kernel, dtype):
    first, second = (boxes.to(dtype)[None] for boxes in hard_pairs(500))
    first[:, 400:] = spoiled(first[:, 400:])
    assert_equal(kernel(diff_iou_rotated_2d, first, second), reference(diff_iou_rotated_2d, first, second))


@compiled_only
@pytest.mark.parametrize("fmt", ROTATED_FORMATS)
def test_kernel_has_the_references_bits_in_every_format(kernel, fmt):
    first, second = in_format(rotated_boxes(100, per_object=50).double(), fmt).split(50)
    assert_equal(kernel(box_iou, first, second, fmt), reference(box_iou, first, second, fmt))


@pytest.mark.slow
def test_leading_dimensions_broadcast(route):
    first, second = in_degrees(rotated_boxes(8, per_object=8)).split([2, 6])
    iou, gradient = route(with_gradient, box_iou, first.view(2, 1, 1, 5), second.view(2, 3, 5), "cxcywhr")
    flat_iou, flat_gradient = reference(with_gradient, box_iou, first, second, "cxcywhr")
    assert_same((iou, gradient), (flat_iou.view(2, 2, 1, 3), flat_gradient.view(2, 1, 1, 5)))


@golden.cases("box_iou_rotated", slow=lambda case: case.outputs["ious"].numel() > 100)
def test_mmcv_golden(route, case):
    expected = case.outputs["ious"]
    result = route(box_iou_rotated, launches=expected.numel() > 0, **case.inputs, **case.kwargs)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


@pytest.mark.skipif(not hasattr(torch.ops.torchvision, "box_iou_rotated"), reason="torchvision has no rotated IoU")
@pytest.mark.parametrize("fmt", ROTATED_FORMATS)
def test_torchvision_agrees_on_boxes_in_general_position(fmt):
    first, second = in_format(rotated_boxes(60, size=(200, 200)), fmt).split(30)
    expected = torchvision.ops.box_iou(first, second, fmt)
    torch.testing.assert_close(reference(box_iou, first, second, fmt), expected, rtol=0, atol=1e-4)


def test_right_angles_give_the_upright_values_and_gradients(route):
    upright = rotated_grid_boxes(10, cells=3)[:, :4]
    turned = torch.cat([upright[:, [0, 1, 3, 2]], torch.full((10, 1), -270)], 1)
    level = torch.cat([upright, torch.zeros(10, 1)], 1)
    iou, gradient = route(with_gradient, box_iou, level[:6], turned[4:], "cxcywhr")
    assert_same((iou, gradient[:, :4]), reference(with_gradient, box_iou, upright[:6], upright[4:], "cxcywh"))


def test_empty_boxes_give_zero_and_others_nan(route):
    boxes = torch.tensor([5.0, 5, 4, 2, 0.5]).repeat(6, 1)
    boxes[0, 2], boxes[1, 2:4], boxes[2, 0], boxes[3, 3], boxes[4, 4] = 0, -3, torch.inf, torch.nan, torch.inf
    iou, gradient = route(with_gradient, box_iou_rotated, boxes, boxes[[0, 5]])
    assert_equal(iou, torch.tensor([[0, 0]] * 2 + [[torch.nan] * 2] * 3 + [[0, 1]]))
    assert (gradient[:2] == 0).all()
    assert gradient[2:5].isnan().all()
    assert gradient[5].isfinite().all()


def test_gradient_by_hand(route):
    """A 2 x 2 square has half of itself in a wall of area 100. IoF is the depth of that part over the width."""
    square, wall = torch.tensor([[0.0, 0, 2, 2, 0]]), torch.tensor([[5.0, 0, 10, 10, 0]])
    iof, gradient = route(with_gradient, partial(box_iou_rotated, mode="iof"), square, wall, upstream=torch.ones(1, 1))
    assert_same((iof, gradient), (torch.tensor([[0.5]]), torch.tensor([[0.5, 0, 0, 0, 0]])))


MEASURES = {
    **{fmt: (partial(box_iou, fmt=fmt), partial(in_format, fmt=fmt)) for fmt in ROTATED_FORMATS},
    "iof": (partial(box_iou_rotated, mode="iof", clockwise=False), torch.clone),
    "aligned iof": (partial(box_iou_rotated, mode="iof", aligned=True), torch.clone),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MEASURES)
def test_gradcheck(route, name):
    function, convert = MEASURES[name]
    boxes = convert(rotated_boxes(8, 3, size=(100, 100)).double())
    if name == "xyxyxyxy":
        boxes += 0.1 * torch.arange(8)  # no longer rectangles
    inputs = [half.to(route.device).requires_grad_() for half in boxes.split(4)]
    with route.active():
        assert (function(*inputs) > 0).any()
        assert torch.autograd.gradcheck(function, inputs, fast_mode=route is not reference)


def test_descent_finds_the_target():
    target = torch.tensor([[[10, 10, 8, 3, 0.6]]])
    box = torch.tensor([[[11.0, 9, 5, 5, 0.1]]], requires_grad=True)
    optimizer = torch.optim.Adam([box], 0.04)
    for _ in range(150):
        optimizer.zero_grad()
        (-reference(diff_iou_rotated_2d, box, target)).sum().backward()
        optimizer.step()
    assert reference(diff_iou_rotated_2d, box, target) > 0.95


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (33, 1),
        (1, 33),
        *(
            pytest.param(*shape, marks=compiled_only)
            for shape in [(1, 1), (31, 32), (32, 31), (32, 32), (63, 65), (64, 97), (700, 500), (3, 9000)]
        ),
    ],
)
def test_sizes_around_tile_edges(kernel, rows, columns):
    first, second = rotated_boxes(rows + columns, per_object=8, size=(100, 100)).split([rows, columns])
    result, expected = (route(with_gradient, box_iou_rotated, first, second) for route in (kernel, reference))
    assert_equal(result[0], expected[0])
    assert_same(result[1], expected[1])


@compiled_only
def test_every_pair_of_full_tiles_overlaps(route):
    first, second = rotated_boxes(130, per_object=130).split(65)
    iou, gradient = route(with_gradient, box_iou_rotated, first, second, upstream=torch.ones(65, 65))
    assert iou.min() > 0
    assert_same(iou, exact_overlap(first[:, None], second[None], "radians"))
    partners = first[:, None].expand(-1, 65, -1), second.expand(65, -1, -1)
    _, terms = reference(with_gradient, diff_iou_rotated_2d, *partners, upstream=torch.ones(65, 65))
    assert_same(gradient, terms.sum(1))


def test_reference_blocks_change_nothing(monkeypatch):
    first, second = rotated_boxes(90, size=(100, 100)).split(45)

    def both():
        return [reference(with_gradient, box_iou_rotated, first, second, "iou", aligned) for aligned in (False, True)]

    expected = both()
    monkeypatch.setattr("tritonops_reference.boxes._rectangles.HULLS_PER_BLOCK", 100)
    monkeypatch.setattr("tritonops_reference.boxes._rectangles.PAIRS_PER_BLOCK", 7)
    monkeypatch.setattr("tritonops_reference.boxes.rotated.PAIRS_PER_BLOCK", 7)
    assert_same(both(), expected)


def test_shapes_are_checked():
    with pytest.raises(ValueError, match=r"bboxes2 must have shape \[3, 5\]"):
        box_iou_rotated(torch.ones(3, 5), torch.ones(2, 5), aligned=True)
    with pytest.raises(ValueError, match=r"boxes1 must have shape \[..., N, 8\]"):
        box_iou(torch.ones(3, 5), torch.ones(2, 8), "xyxyxyxy")
