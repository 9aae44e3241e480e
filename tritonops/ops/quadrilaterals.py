"""Quadrilaterals (x1, y1, ..., x4, y4)."""

import torch
from torch import Tensor

from tritonops._core.checks import (
    check_choice,
    check_one_device,
    check_tensor,
    checked_flag,
    detached,
    no_boxes_as,
)
from tritonops._core.dtypes import compute_dtype
from tritonops._core.wrapper import operator
from tritonops.ops._detections import checked_dets, detections, threshold_and_limit
from tritonops.ops.nms import (
    quadrilateral_nms,
)


def box_iou_quadri(bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False) -> Tensor:
    """`mmcv.ops.box_iou_quadri`: the IoU or IoF of quadrilaterals.

    A quadrilateral may be concave. One without area gives 0, and one that isn't finite NaN.

    Args:
        bboxes1: `[N, 8]`.
        bboxes2: `[M, 8]`.
        mode: the intersection is divided by the union for `"iou"`, and by the area of `bboxes1`'s box for `"iof"`.
        aligned: measure each box against the one in the same row only.

    Returns:
        `[N, M]`, or `[N]` if `aligned`; float64 if either input is and float32 otherwise. It has no gradient.
    """
    check_choice("mode", mode, ("iou", "iof"))
    bboxes1, bboxes2, aligned = no_boxes_as(bboxes1, 8), no_boxes_as(bboxes2, 8), checked_flag("aligned", aligned)
    check_tensor("bboxes1", bboxes1, "N", 8)
    check_tensor("bboxes2", bboxes2, bboxes1.shape[0] if aligned else "M", 8)
    check_one_device(("bboxes1", "bboxes2"), (bboxes1, bboxes2))
    return quadrilateral_iou(detached(bboxes1), detached(bboxes2), mode == "iof", aligned)


def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    """`mmcv.ops.points_in_polygons`: which quadrilaterals hold each point.

    A point on an outline is outside, and so is all that isn't finite.

    Args:
        points: `[N, 2]` as `(x, y)`.
        polygons: `[M, 8]`.

    Returns:
        float32 `[N, M]`: 1 where the point is inside the polygon, and 0 elsewhere.
    """
    check_tensor("points", points, "N", 2)
    check_tensor("polygons", polygons, "M", 8)
    return _points_in_polygons(detached(points), detached(polygons))


def nms_quadri(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`mmcv.ops.nms_quadri`: greedy NMS by `box_iou_quadri`.

    It is as `nms_rotated`, but takes `dets` `[N, 8]`, and gives `[M, 9]` and `[M]`.
    """
    dets = checked_dets(dets, scores, labels, 8)
    return detections(select_quadrilaterals, dets, scores, labels, -1, iou_threshold, numbers=8)


def select_quadrilaterals(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, limit: int | None, iou_threshold: float
) -> tuple[Tensor, Tensor]:
    indices = quadrilateral_nms(boxes, scores, *threshold_and_limit(iou_threshold, limit), idxs)
    return indices, scores[indices]


@operator("boxes.quadrilaterals", "_ 8, _ 8")
def quadrilateral_iou(boxes1: Tensor, boxes2: Tensor, over_first: bool, aligned: bool) -> Tensor:
    shape = (boxes2.shape[0],) if aligned else (boxes1.shape[0], boxes2.shape[0])
    return boxes1.new_empty(shape, dtype=compute_dtype(boxes1, boxes2))


@operator("boxes.quadrilaterals", "_ 2, _ 8")
def _points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    return points.new_empty(points.shape[0], polygons.shape[0], dtype=torch.float32)
