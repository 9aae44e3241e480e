"""Quadrilaterals against shapely, and against values worked out by hand."""

import numpy as np
import pytest
import torch

from tests.support.polygons import corners_of, hard_pairs
from tests.support.routes import reference
from tritonops._cases.boxes.quadrilaterals import on_a_grid, quadrilaterals
from tritonops._cases.inputs import distinct_scores, labels
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same

SQUARE = torch.tensor([[0.0, 0, 4, 0, 4, 4, 0, 4]])


@pytest.fixture
def shapely():
    return pytest.importorskip("shapely")


def outlines(shapely, boxes):
    return shapely.polygons(boxes.double().view(-1, 4, 2).numpy())


def backwards(boxes):
    return boxes.view(-1, 4, 2).flip(1).flatten(1)


def simple_ones(shapely, count, seed):
    """On a grid: convex, concave, and triangles with a corner to spare."""
    boxes = on_a_grid(8 * count, seed)
    return boxes[shapely.is_valid(outlines(shapely, boxes))][:count]


@pytest.mark.parametrize("mode", ["iou", "iof"])
@pytest.mark.parametrize("kind", ["on a grid", "thin, far and nearly equal"])
def test_overlap_equals_shapelys(route, shapely, kind, mode):
    if kind == "on a grid":
        first, second = simple_ones(shapely, 96, 0), simple_ones(shapely, 96, 1)
    else:
        first, second = (torch.tensor(corners_of(boxes, "radians")).flatten(1).float() for boxes in hard_pairs(80))
        second[::3] = backwards(second[::3])
    a, b = outlines(shapely, first), outlines(shapely, second)
    shared, whole = shapely.area(shapely.intersection(a, b)), shapely.area(shapely.union(a, b) if mode == "iou" else a)
    expected = torch.tensor(np.divide(shared, whole, out=np.zeros_like(whole), where=whole > 0))
    assert_same(route(mmcv.box_iou_quadri, first, second, mode, True), expected)


def test_equal_ones_give_exactly_one_and_neighbours_exactly_zero(route):
    first = quadrilaterals(32) + 20_000
    x1, y1, x2, y2 = first[:, :4].T
    x4, y4 = first[:, 6:].T
    mirrored = torch.stack([x1, y1, x2, y2, 2 * x2 - first[:, 4], 2 * y2 - first[:, 5], 2 * x1 - x4, 2 * y1 - y4], 1)
    assert route(mmcv.box_iou_quadri, first, backwards(first).roll(2, 1), aligned=True).tolist() == [1] * 32
    assert route(mmcv.box_iou_quadri, first, mirrored, aligned=True).tolist() == [0] * 32


def test_no_area_gives_zero_and_a_fault_nan(route):
    others = torch.tensor(
        [[1.0, 1] * 4, [0, 0, 1, 1, 3, 3, 2, 2], [0, 0, 4, 0, 4, 4, 4, 4], [9, 9, 9, torch.inf, 8, 8, 9, 8]]
    )
    assert_same(route(mmcv.box_iou_quadri, SQUARE, others), torch.tensor([[0, 0, 0.5, torch.nan]]))
    assert_same(route(mmcv.box_iou_quadri, others, others, "iof", True), torch.tensor([0, 0, 1, torch.nan]))


def test_points_inside_are_shapelys(route, shapely):
    polygons, points = simple_ones(shapely, 40, 0), torch.cartesian_prod(*[torch.arange(7) / 2] * 2)
    expected = shapely.contains_xy(outlines(shapely, polygons)[None], points[:, :1].numpy(), points[:, 1:].numpy())
    assert_same(route(mmcv.points_in_polygons, points + 4096, polygons + 4096), torch.tensor(expected).float())


def test_nms_suppresses_above_the_threshold_and_within_a_label(route):
    half = torch.tensor([[0.0, 0, 4, 0, 4, 2, 0, 2]])
    dets, scores = (
        torch.cat([SQUARE, half, backwards(SQUARE), SQUARE, SQUARE * torch.nan]),
        torch.tensor([4.0, 3, 2, 1, 5]),
    )
    assert route(mmcv.nms_quadri, dets, scores, 0.5, torch.tensor([0, 0, 0, 1, 0]))[1].tolist() == [4, 0, 1, 3]


def test_batched_nms_is_greedy_by_shapelys_overlaps(shapely):
    dets, scores, classes = quadrilaterals(300), distinct_scores(300), labels(300, 3)
    shapes, kept = outlines(shapely, dets), []
    for box in scores.argsort(descending=True).tolist():
        rivals = shapes[[other for other in kept if classes[other] == classes[box]]]
        shared = shapely.area(shapely.intersection(rivals, shapes[box]))
        if not (shared > 0.4 * (shapely.area(rivals) + shapes[box].area - shared)).any():
            kept.append(box)
    config = {"type": "nms_quadri", "iou_threshold": 0.4, "max_num": 90}
    result, indices = reference(mmcv.batched_nms, dets, scores, classes, config)
    assert indices.tolist() == kept[:90]
    assert_same(result, torch.cat([dets, scores[:, None]], 1)[indices])
    assert mmcv.batched_nms(dets, scores, classes, None)[0].shape == (300, 9)


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.float32, (1e-36, 1e-24, 1e30, 8e37)), (torch.float64, (1e-300, 1e-170, 1e170, 4e307))]
)
def test_points_in_polygons_of_any_size(route, dtype, sizes):
    diamond = torch.tensor([[-4.0, 0], [0, -4], [4, 0], [0, 4]], dtype=dtype)
    points = torch.tensor([[0.0, 0], [1, 2], [-3, 0.5], [3, 3], [-2, 2]], dtype=dtype)  # the last is on an edge
    for stretch in *((size, size) for size in sizes), (sizes[0], sizes[-1]):
        scale = torch.tensor(stretch, dtype=dtype)
        inside = route(mmcv.points_in_polygons, points * scale, (diamond * scale).view(1, 8))
        assert inside.flatten().tolist() == [1, 1, 1, 0, 0], stretch
