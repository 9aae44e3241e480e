"""Entry points for overlaps, NMS and containment."""

import math

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor
from tritonops._core.dtypes import FLOATS
from tritonops.compat import mmcv as ours
from tritonops.compat.mmcv._entries.common import chosen, entry, fill, fill_start

_MODES = "iou", "iof"
CORNERS, CANDIDATES = 8, 24  # two boxes have 8 corners, as their overlap may; with the crossings of edges, 24 points


@entry
def bbox_overlaps(bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int) -> None:
    fill("ious", ious, ours.bbox_overlaps(bboxes1, bboxes2, chosen("mode", mode, *_MODES), aligned, offset))


@entry
def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    fill("ious", ious, ours.box_iou_rotated(boxes1, boxes2, chosen("mode_flag", mode_flag, *_MODES), aligned))


@entry
def box_iou_quadri(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    mode = chosen("mode_flag", mode_flag, *_MODES)
    fill("ious", ious, ours.box_iou_quadri(boxes1, boxes2, mode, aligned))


@entry
def iou3d_boxes_overlap_bev_forward(boxes_a: Tensor, boxes_b: Tensor, ans_iou: Tensor) -> None:
    fill("ans_iou", ans_iou, ours.boxes_overlap_bev(boxes_a, boxes_b))


@entry
def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """int32 `[B, N, 9]`: the valid `vertices` in turn around the origin, the first again, and then an invalid crossing.

    Only `oriented_box_intersection_2d` needs it, which is torch code of MMCV's. Our IoUs sort nothing.
    """
    check_tensor("vertices", vertices, "B", "N", CANDIDATES, 2, dtypes=FLOATS)
    check_tensor("mask", mask, *vertices.shape[:3], dtypes=(torch.bool,))
    angles = torch.atan2(vertices[..., 1], vertices[..., 0]).remainder(math.tau).where(mask, math.inf)
    angles, order = angles.sort(stable=True)
    # Where edges coincide, a corner is found several times. The closest repeats make way.
    gaps = angles.diff(prepend=angles[..., :1] - math.tau).where(angles < math.inf, 0)
    widest, places = gaps.topk(CORNERS)
    places = places.where(widest > 0, CANDIDATES - 1).sort().values
    ring, count = order.gather(2, places), (widest > 0).sum(2, keepdim=True)
    step = torch.arange(CORNERS + 1, device=mask.device)
    closed = torch.cat([ring, ring[..., :1]], 2).where(step < count, ring[..., :1])
    nothing = CORNERS + mask[..., CORNERS:].byte().argmin(2, keepdim=True)
    return closed.where((step <= count) & (count > 2), nothing).int()


@entry
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return ours.nms(boxes, scores, iou_threshold, offset)[1]


@entry
def softnms(
    boxes: Tensor, scores: Tensor, dets: Tensor,
    iou_threshold: float, sigma: float, min_score: float, method: int, offset: int,
) -> Tensor:  # fmt: skip
    decay = chosen("method", method, "naive", "linear", "gaussian")
    kept, indices = ours.soft_nms(boxes, scores, iou_threshold, sigma, min_score, decay, offset)
    fill_start("dets", dets, kept)
    return indices


@entry
def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    return [group.tolist() for group in ours.nms_match(dets, iou_threshold)]


@entry
def nms_rotated(
    dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, labels: Tensor,
    iou_threshold: float, multi_label: int,
) -> Tensor:  # fmt: skip
    boxes, categories = _apart(dets, 5, multi_label)
    return ours.nms_rotated(boxes, scores, iou_threshold, categories)[1]


@entry
def nms_quadri(
    dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, iou_threshold: float, multi_label: int
) -> Tensor:
    boxes, categories = _apart(dets, 8, multi_label)
    return ours.nms_quadri(boxes, scores, iou_threshold, categories)[1]


def _apart(dets: Tensor, numbers: int, multi_label: int) -> tuple[Tensor, Tensor | None]:
    """A label follows its box's numbers."""
    check_tensor("dets", dets, "N", numbers + bool(multi_label))
    return dets[:, :numbers], dets[:, numbers] if multi_label else None


@entry
def iou3d_nms3d_forward(boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float) -> None:
    _report(keep, num_out, ours.nms3d(boxes, equal_scores(boxes), nms_overlap_thresh))


@entry
def iou3d_nms3d_normal_forward(boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float) -> None:
    _report(keep, num_out, ours.nms3d_normal(boxes, equal_scores(boxes), nms_overlap_thresh))


def equal_scores(boxes: Tensor) -> Tensor:
    """The boxes come sorted, and ties go to the lowest index."""
    check_tensor("boxes", boxes, "N", 7)
    return boxes.new_zeros(len(boxes))


def _report(keep: Tensor, num_out: Tensor, kept: Tensor) -> None:
    fill_start("keep", keep, kept)
    fill("num_out", num_out, torch.tensor(len(kept), device="cpu"))


@entry
def points_in_boxes_part_forward(boxes_tensor: Tensor, pts_tensor: Tensor, box_idx_of_points_tensor: Tensor) -> None:
    fill("box_idx_of_points_tensor", box_idx_of_points_tensor, ours.points_in_boxes_part(pts_tensor, boxes_tensor))


@entry
def points_in_boxes_all_forward(boxes_tensor: Tensor, pts_tensor: Tensor, box_idx_of_points_tensor: Tensor) -> None:
    fill("box_idx_of_points_tensor", box_idx_of_points_tensor, ours.points_in_boxes_all(pts_tensor, boxes_tensor))


@entry
def points_in_boxes_cpu_forward(boxes_tensor: Tensor, pts_tensor: Tensor, pts_indices_tensor: Tensor) -> None:
    """Of one cloud, with a row for each box."""
    check_tensor("boxes_tensor", boxes_tensor, "T", 7)
    check_tensor("pts_tensor", pts_tensor, "M", 3)
    inside = ours.points_in_boxes_all(pts_tensor[None], boxes_tensor[None])
    fill("pts_indices_tensor", pts_indices_tensor, inside[0].T)


@entry
def points_in_polygons_forward(points: Tensor, polygons: Tensor, output: Tensor) -> None:
    fill("output", output, ours.points_in_polygons(points, polygons))
