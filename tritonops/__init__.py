"""Object detection operators: a Triton kernel on GPUs, a NumPy reference elsewhere, and the same answer on both."""

from tritonops._backend import backend
from tritonops.ops.boxes import (
    box_area,
    box_convert,
    check_boxes,
    clip_boxes_to_image,
    degenerate_boxes,
    remove_small_boxes,
)
from tritonops.ops.nms import batched_nms, nms, nms_padded
from tritonops.ops.overlap import box_iou, complete_box_iou, distance_box_iou, generalized_box_iou

__version__ = "0.1.0"

__all__ = [
    "backend",
    "batched_nms",
    "box_area",
    "box_convert",
    "box_iou",
    "check_boxes",
    "clip_boxes_to_image",
    "complete_box_iou",
    "degenerate_boxes",
    "distance_box_iou",
    "generalized_box_iou",
    "nms",
    "nms_padded",
    "remove_small_boxes",
]
