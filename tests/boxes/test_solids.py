"""Boxes in space: by hand, against shapely and brute force, and against MMCV's CPU code."""

import math

import numpy as np
import pytest
import torch

from tests import golden
from tests.support.gradients import with_gradient
from tests.support.polygons import corners_of, exact_overlap, hard_pairs
from tests.support.routes import compiled_only, reference
from tritonops._cases.boxes.solids import raised, scans, solids
from tritonops._cases.inputs import distinct_scores, generator
from tritonops.compat import mmcv
from tritonops.diagnostics.agreement import assert_same

FOOTPRINT = [0, 1, 3, 4, 6]
BY_HAND = [  # two boxes, their IoU, and the area that they share
    ([100, 30, 0, 4, 2, 2, 0.5], [100, 30, 0, 4, 2, 1, 0.5], 1 / 2, 8),
    ([0, 0, 0, 2, 2, 2, 0], [0, 0, 1, 2, 2, 2, 0], 1 / 3, 4),
    ([0, 0, 0, 2, 2, 2, 0], [0, 0, 2, 2, 2, 2, 0], 0, 4),
    ([0, 0, 0, 6, 2, 2, 0], [0, 0, 0, 6, 2, 2, math.pi / 2], 4 / 20, 4),
    ([0, 0, 0, 8, 2, 1, math.pi / 4], [2, 2, 0, 1, 1, 1, 0], 1 / 16, 1),
    ([0, 0, 1e6, 2, 2, 0.01, 1], [0, 0, 1e6, 2, 2, 0.02, 1], 1 / 2, 4),
    ([0, 0, 0, 2, 2, -2, 0], [0, 0, 0, 2, 2, 2, 0], 0, 4),
    ([0, 0, math.nan, 2, 2, 2, 0], [50, 0, 0, 2, 2, 2, 0], math.nan, math.nan),
]


def test_by_hand(route):
    first, second, iou, area = (torch.tensor(column, dtype=torch.float32) for column in zip(*BY_HAND, strict=True))
    assert_same(route(mmcv.boxes_iou3d, first, second).diagonal(), iou)
    assert_same(route(mmcv.diff_iou_rotated_3d, first[None], second[None])[0], iou)
    assert_same(route(mmcv.boxes_overlap_bev, first, second).diagonal(), area)


def by_shapely(first, second):
    shapely = pytest.importorskip("shapely")
    """The IoU of partners. GEOS misjudges some edges that nearly coincide, unless it rounds to a grid."""
    origin = first[:, None, :2].double().numpy()
    a, b = (shapely.polygons(corners_of(boxes[:, FOOTPRINT], "radians") - origin) for boxes in (first, second))
    area = torch.from_numpy(shapely.area(shapely.intersection(a, b, grid_size=1e-10)))
    (z1, dz1), (z2, dz2) = (boxes[:, [2, 5]].double().T for boxes in (first, second))
    common = area * (torch.minimum(z1 + dz1 / 2, z2 + dz2 / 2) - torch.maximum(z1 - dz1 / 2, z2 - dz2 / 2)).clamp(min=0)
    return common / (first[:, 3:6].double().prod(1) + second[:, 3:6].double().prod(1) - common)


def test_hard_pairs_equal_shapely(route):
    count = 40 if route.backend == "triton" else 400
    heights = torch.rand(2, 2, count, generator=generator())
    heights[1, :, ::3] = heights[0, :, ::3]
    first, second = (raised(p.float(), z, dz + 1) for p, (z, dz) in zip(hard_pairs(count), heights, strict=True))
    expected = by_shapely(first, second)
    assert (expected > 0.1).sum() > count / 2
    for actual in (
        route(mmcv.diff_iou_rotated_3d, first[None], second[None])[0],
        route(mmcv.boxes_iou3d, first, second).diagonal(),
    ):
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5)
    shares = route(mmcv.boxes_overlap_bev, first, second).diagonal() / (first[:, 3] * first[:, 4])
    exact = exact_overlap(first[:, FOOTPRINT], second[:, FOOTPRINT], "radians", "iof")
    torch.testing.assert_close(shares.double(), exact, rtol=0, atol=1e-5)


def test_a_box_on_its_target_stays_there(route):
    boxes = solids(4)[None]
    iou, gradient = route(with_gradient, mmcv.diff_iou_rotated_3d, boxes, boxes)
    assert_same(iou, torch.ones(1, 4))
    torch.testing.assert_close(gradient, torch.zeros_like(boxes), rtol=0, atol=1e-6)


@pytest.mark.parametrize("function", [mmcv.nms3d, mmcv.nms3d_normal])
def test_nms_equals_the_definition(route, function):
    boxes, scores = solids(30, per_object=5), distinct_scores(30)
    footprints = boxes[:, FOOTPRINT] * torch.tensor([1, 1, 1, 1, function is mmcv.nms3d])
    iou, kept = exact_overlap(footprints[:, None], footprints, "radians"), []
    for index in scores.argsort(descending=True).tolist():
        kept += [index] * bool((iou[index, kept] <= 0.6).all())
    assert 6 < len(kept) < 30
    boxes[:, 2] = torch.arange(30) * 100.0  # only the view from above counts
    assert route(function, boxes, scores, 0.6).tolist() == kept


def test_containment_by_hand(route):
    boxes = torch.tensor([[[0, 0, 0, 6, 1, 2, math.pi / 4], [0, 0, 0, 2, 2, 1, 0], [0, 0, 0, math.inf, 9, 9, 0]]])
    points = [[2, 2, 0], [2, -2, 0], [0, 0, 1], [0, 0, 2], [0, 0, -0.1], [0.9, -0.9, 1], [1, -0.9, 1], [math.nan, 0, 1]]
    points = torch.tensor([points])
    assert route(mmcv.points_in_boxes_part, points, boxes).tolist() == [[0, -1, 0, 0, -1, 1, -1, -1]]
    flags = route(mmcv.points_in_boxes_all, points, boxes)[0].T.tolist()
    assert flags == [[1, 0, 1, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 1, 0, 0], [0] * 8]


@golden.cases("points_in_boxes_cpu")
def test_containment_equals_mmcv(route, case):
    assert_same(route(mmcv.points_in_boxes_cpu, **case.inputs), case.outputs["output"])


def test_containment_equals_shapely():
    shapely = pytest.importorskip("shapely")
    scan = scans(1, 2000, 70)
    (x, y, z), boxes = scan["points"][0].double().numpy().T[..., None], scan["boxes"][0].double()
    above = shapely.contains_xy(shapely.polygons(corners_of(boxes[:, FOOTPRINT], "radians")), x, y)
    held = above & (z >= boxes[:, 2].numpy()) & (z <= (boxes[:, 2] + boxes[:, 5]).numpy())
    assert (held.sum(1) > 1).any()
    assert np.array_equal(reference(mmcv.points_in_boxes_all, **scan)[0], held)
    assert np.array_equal(reference(mmcv.points_in_boxes_part, **scan)[0], np.where(held.any(1), held.argmax(1), -1))


@compiled_only
def test_real_sizes(kernel):
    scan, boxes = scans(2, 20_000, 100), solids(1000).split([300, 700])
    for function in mmcv.points_in_boxes_part, mmcv.points_in_boxes_all:
        assert_same(kernel(function, **scan), reference(function, **scan))
    assert_same(kernel(mmcv.boxes_iou3d, *boxes), reference(mmcv.boxes_iou3d, *boxes))
