"""`iou3d_nms_cuda`: overlaps and NMS of boxes seen from above."""

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor
from tritonops.compat.mmcv._entries.boxes import equal_scores
from tritonops.compat.mmcv._entries.common import fill, fill_start
from tritonops.ops.rotated import box_iou_rotated
from tritonops.ops.solids import boxes_overlap_bev, nms3d, nms3d_normal

__all__ = [
    "boxes_aligned_iou_bev_cpu",
    "boxes_aligned_overlap_bev_gpu",
    "boxes_iou_bev_cpu",
    "boxes_iou_bev_gpu",
    "boxes_overlap_bev_gpu",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_overlap_bev_gpu",
]


def boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, ans_overlap: Tensor) -> None:
    fill("ans_overlap", ans_overlap, boxes_overlap_bev(boxes_a, boxes_b))


def boxes_aligned_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, ans_overlap: Tensor) -> None:
    first, second = _footprints(boxes_a, boxes_b, paired=True)
    areas = box_iou_rotated(first, second, "iof", True) * first[:, 2] * first[:, 3]
    fill("ans_overlap", ans_overlap, areas[:, None])


def boxes_iou_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, ans_iou: Tensor) -> None:
    fill("ans_iou", ans_iou, box_iou_rotated(*_footprints(boxes_a, boxes_b, paired=False)))


def boxes_aligned_iou_bev_cpu(boxes_a: Tensor, boxes_b: Tensor, ans_iou: Tensor) -> None:
    fill("ans_iou", ans_iou, box_iou_rotated(*_footprints(boxes_a, boxes_b, paired=True), "iou", True)[:, None])


paired_boxes_overlap_bev_gpu, boxes_iou_bev_cpu = boxes_aligned_overlap_bev_gpu, boxes_iou_bev_gpu


def nms_gpu(boxes: Tensor, keep: Tensor, nms_overlap_thresh: float) -> int:
    return _report(keep, nms3d(boxes, equal_scores(boxes), nms_overlap_thresh))


def nms_normal_gpu(boxes: Tensor, keep: Tensor, nms_overlap_thresh: float) -> int:
    return _report(keep, nms3d_normal(boxes, equal_scores(boxes), nms_overlap_thresh))


def _report(keep: Tensor, kept: Tensor) -> int:
    fill_start("keep", keep, kept)
    return len(kept)


def _footprints(boxes_a: Tensor, boxes_b: Tensor, paired: bool) -> tuple[Tensor, Tensor]:
    check_tensor("boxes_a", boxes_a, "N", 7)
    check_tensor("boxes_b", boxes_b, len(boxes_a) if paired else "M", 7)
    first, second = (torch.cat(boxes.split([2, 1, 2, 1, 1], 1)[::2], 1) for boxes in (boxes_a, boxes_b))
    return first, second
