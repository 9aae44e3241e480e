"""`task_aligned_assign` by hand, against its definition with dense tensors, and at the sizes of aerial images."""

import math
import tracemalloc

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torchvision.ops import complete_box_iou

from tests.support.routes import compiled_only, recorded_launches, reference
from tritonops import probiou, task_aligned_assign
from tritonops._cases.assignment.task_aligned import anchor_points, dense_head
from tritonops.diagnostics.agreement import assert_same


def inside_of(truths, points, min_side):
    if truths.shape[1] == 4:
        truths = torch.cat([(truths[:, :2] + truths[:, 2:]) / 2, truths[:, 2:] - truths[:, :2], 0 * truths[:, :1]], 1)
    offsets = torch.view_as_complex(points - truths[:, None, :2]) * torch.exp(-1j * truths[:, 4:])
    return (torch.view_as_real(offsets).abs() < truths[:, None, 2:4].clamp(min=min_side) / 2).all(2)


def by_definition(pd_scores, pd_bboxes, anc_points, gt_labels, gt_bboxes, mask_gt, topk=10, topk2=None, beta=6):
    """One image's owners, with -1 for background, and its scores, from [objects, anchors] tensors in float64."""

    def best(metrics, count):
        return (metrics.argsort(dim=1, descending=True, stable=True).argsort(1) < count) & (metrics > 0)

    truths, labels = gt_bboxes.double(), gt_labels[:, 0].long()
    inside = inside_of(truths, anc_points.double(), 16) & mask_gt
    overlaps = (complete_box_iou if truths.shape[1] == 4 else probiou)(truths, pd_bboxes.double()).clamp(min=0) * inside
    metrics = pd_scores.double().T[labels] ** 0.5 * overlaps**beta
    chosen = best(metrics, topk)
    chosen = torch.where(chosen.sum(0) > 1, torch.arange(len(truths))[:, None] == overlaps.argmax(0), chosen)
    chosen = chosen if topk2 is None else best(metrics * chosen, topk2)
    metrics, overlaps = metrics * chosen, overlaps * chosen
    scaled = metrics / (metrics.amax(1, keepdim=True) + 1e-9) * overlaps.amax(1, keepdim=True)
    scores = torch.zeros(pd_scores.shape[::-1], dtype=torch.float64).index_add(0, labels, scaled).T
    return torch.where(chosen.any(0), chosen.int().argmax(0), -1), scores


@pytest.mark.parametrize("rotated", [False, True], ids=["upright", "rotated"])
@pytest.mark.parametrize(
    ("side", "objects", "options"),
    [
        (64, 5, {}),
        (64, 5, {"topk": 7, "topk2": 2}),
        pytest.param(640, 120, {"topk": 13, "beta": 2}, marks=compiled_only),
        pytest.param(640, 120, {"topk": 7, "topk2": 1}, marks=compiled_only),
        pytest.param(320, 30, {"topk": 40, "topk2": 45}, marks=compiled_only),
    ],
    ids=str,
)
def test_equals_the_definition(route, rotated, side, objects, options):
    arguments = dense_head(1, side, objects, rotated=rotated)
    result = route(task_aligned_assign, **arguments, **options)
    owners, scores = by_definition(*(t if name == "anc_points" else t[0] for name, t in arguments.items()), **options)
    assert torch.equal(result.target_gt_idx[0].where(result.fg_mask[0], -1), owners)
    assert_same(result.target_scores[0], scores)
    assert torch.equal(result.target_bboxes[0], arguments["gt_bboxes"][0, owners.clamp(min=0)])
    assert torch.equal(result.target_labels[0], arguments["gt_labels"][0, owners.clamp(min=0), 0].long())


def assign(route, boxes, points, truths, labels=None, **options):
    """One image with one class, whose scores are all the same."""
    scores, each = torch.full((1, len(points), 1), 0.5, dtype=boxes.dtype), (1, len(truths), 1)
    labels = torch.zeros(each) if labels is None else torch.tensor(labels).view(each)
    return route(task_aligned_assign, scores, boxes[None], points, labels, truths[None], torch.ones(each), **options)


@pytest.mark.parametrize("side", [3, 7.9, 8, 16])
def test_a_small_object_reaches_as_far_as_one_of_the_least_side(route, side):
    truth = 16 + torch.tensor([[-1, -1, 1, 1]]) * side / 2
    assert assign(route, truth.repeat(21, 1), anchor_points(32), truth).fg_mask[0].nonzero()[:, 0].tolist() == [
        5,
        6,
        9,
        10,
        20,
    ]


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize(("side", "anchors"), [(7.9, [5, 6, 9, 10]), (8, [5]), (12, [5])])
def test_only_a_side_under_the_small_one_grows(route, rotated, side, anchors):
    truth = torch.tensor([[13.0, 13, side, side, 0]]) if rotated else 13 + torch.tensor([[-1, -1, 1, 1]]) * side / 2
    result = assign(route, truth.repeat(16, 1), anchor_points(32)[:16], truth, small_side=8)
    assert result.fg_mask[0].nonzero()[:, 0].tolist() == anchors


@pytest.mark.parametrize("beta", [6, 60])
def test_powers_that_would_underflow_still_rank(route, beta):
    boxes = 50 + 50 * torch.tensor([[-1, -1, 1, 1]]) * torch.tensor([[0.04], [0.05]]).sqrt()
    result = assign(route, boxes.half(), torch.full((2, 2), 50), torch.tensor([[0, 0, 100, 100]]), topk=1, beta=beta)
    assert result.fg_mask.tolist() == [[False, True]]
    assert result.target_scores.isfinite().all()


def test_a_contested_anchor_never_goes_to_an_object_that_is_not_around_it(route):
    """Its box is the first object's, but only the other two contain it."""
    truths = torch.tensor([[0.0, 0, 40, 40], [10, 0, 60, 40], [5, 0, 55, 40]])
    assert assign(route, truths[:1], torch.tensor([[45, 20]]), truths).target_gt_idx.item() == 2


def test_a_metric_of_zero_is_never_chosen(route):
    boxes = torch.tensor([[100.0, 100, 110, 110], [0, 0, 40, 40]])
    assert assign(route, boxes, torch.full((2, 2), 20), boxes[1:]).fg_mask.tolist() == [[False, True]]


@pytest.mark.parametrize("label", [-1, 1, math.nan, 2**40])
def test_an_object_without_a_class_is_padding(route, label):
    box = torch.tensor([[0.0, 0, 40, 40]])
    result = assign(route, box, torch.full((1, 2), 20), box, [label])
    assert (result.fg_mask.item(), result.target_labels.item()) == (False, 0)


@compiled_only
@pytest.mark.parametrize("rotated", [False, True], ids=["upright", "rotated"])
def test_routes_agree_where_the_last_bit_decides(kernel, rotated):
    arguments = dense_head(4, 256, 12, rotated=rotated)
    box = torch.tensor([128.0, 128, 170, 150, 0.4] if rotated else [70.0, 70, 186, 186])
    for name, value in ("pd_scores", 0.7), ("pd_bboxes", box):
        arguments[name] = value * (1 + 2e-7 * (1000 * arguments[name]).sin())
    expected = reference(task_aligned_assign, **arguments)
    assert expected.fg_mask.sum() > 50
    assert_same(kernel(task_aligned_assign, **arguments), expected)


def test_the_kernels_memory_on_aerial_images(kernel):
    shapes = (128, 8400, 1), (128, 8400, 4), (8400, 2), (128, 5000, 1), (128, 5000, 4), (128, 5000, 1)
    inputs = [torch.empty(shape, device=kernel.device) for shape in shapes]
    with recorded_launches(run=False), kernel.active() as launches:
        results = task_aligned_assign(*inputs, topk2=1)
    passed = {t.data_ptr(): t.nbytes for launch in launches for t in tree_leaves(launch.args) if torch.is_tensor(t)}
    assert 0 < sum(passed.values()) - sum(t.nbytes for t in (*inputs, *results)) < 60e6


def test_the_references_memory_on_an_aerial_image():
    arguments = dense_head(1, 640, 5000)
    tracemalloc.start()
    try:
        reference(task_aligned_assign, **arguments)
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()
