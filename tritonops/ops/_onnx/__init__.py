"""Operators as standard ONNX, which `torch.onnx.export` gets in their place.

A form has its operator's name and parameters. It is made of torch calls and ONNX's own operators, with no size fixed.
"""

from tritonops.ops._onnx.boxes import box_loss, box_overlap, degenerate_boxes
from tritonops.ops._onnx.deformable import (
    deform_conv2d,
    deform_sample,
    ms_deform_attn,
    ms_deform_attn_from_offsets,
    strict_deform_conv2d,
    strict_ms_deform_attn,
)
from tritonops.ops._onnx.nms import nms
from tritonops.ops._onnx.roi import pyramid_roi_align, roi_align, roi_pool

__all__ = [
    "box_loss",
    "box_overlap",
    "deform_conv2d",
    "deform_sample",
    "degenerate_boxes",
    "ms_deform_attn",
    "ms_deform_attn_from_offsets",
    "nms",
    "pyramid_roi_align",
    "roi_align",
    "roi_pool",
    "strict_deform_conv2d",
    "strict_ms_deform_attn",
]
