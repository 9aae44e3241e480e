"""`detectron2._C` and `torch.ops.detectron2`. Angles are in degrees, counter-clockwise in the image."""

import torch
from torch import Tensor

from tritonops._core.checks import check_tensor, checked_int
from tritonops.compat.mmcv._entries.common import check_upstream

# MMCV took these over with their arguments.
from tritonops.compat.mmcv._entries.deformable import (
    deform_conv_backward_input,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from tritonops.compat.mmcv._entries.deformable import deform_conv_backward_parameters as deform_conv_backward_filter
from tritonops.ops import roi_align_rotated as pooling
from tritonops.ops._rois import checked_output_size, checked_scale
from tritonops.ops.overlap import box_iou
from tritonops.ops.roi_align import checked_sampling
from tritonops.ops.rotated import checked_dets, select_rotated

__all__ = [
    "deform_conv_backward_filter",
    "deform_conv_backward_input",
    "deform_conv_forward",
    "get_compiler_version",
    "get_cuda_version",
    "has_cuda",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]
LACKING = ("COCOevalAccumulate", "COCOevalEvaluateImages", "ImageEvaluation", "InstanceAnnotation")
OPERATORS = ("box_iou_rotated", "nms_rotated", "roi_align_rotated_backward", "roi_align_rotated_forward")


def get_compiler_version() -> str:
    return "none: tritonops stands in"


def get_cuda_version() -> str:
    return "not available"


def has_cuda() -> bool:
    """It asks whether there is CUDA code to look into."""
    return False


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    check_tensor("boxes1", boxes1, "N", 5)
    check_tensor("boxes2", boxes2, "M", 5)
    return box_iou(boxes1, boxes2, "cxcywhr").float()


def nms_rotated(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    boxes = _in_radians(checked_dets(dets, scores, None, 5))
    return select_rotated(boxes, scores, None, None, iou_threshold, clockwise=False)[0]


def roi_align_rotated_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int
) -> Tensor:
    check_tensor("rois", rois, "K", 6)
    bins = pooled_height, pooled_width
    return pooling.roi_align_rotated(input, _in_radians(rois), bins, spatial_scale, sampling_ratio)


def roi_align_rotated_backward(
    grad: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, batch_size: int,
    channels: int, height: int, width: int, sampling_ratio: int,
) -> Tensor:  # fmt: skip
    sizes = {"batch_size": batch_size, "channels": channels, "height": height, "width": width}
    shape = [checked_int(name, size) for name, size in sizes.items()]
    check_tensor("rois", rois, "K", 6)
    check_upstream("grad", grad, rois, len(rois), channels, *checked_output_size((pooled_height, pooled_width)))
    options = checked_scale("spatial_scale", spatial_scale), *checked_sampling(sampling_ratio, True), False
    return pooling.roi_align_rotated_backward(grad, _in_radians(rois), shape, False, *options)


def _in_radians(rows: Tensor) -> Tensor:
    """The angle is last. Whole turns go first, since they would cost it its precision."""
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return torch.cat([rows[:, :-1], rows[:, -1:].fmod(360).deg2rad()], 1)
