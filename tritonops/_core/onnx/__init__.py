"""Operators as standard ONNX, which `torch.onnx.export` gets in their place.

A form has its operator's name and parameters. It is made of torch calls and ONNX's own operators, with no size fixed.
"""

from collections.abc import Callable
from typing import Any

from tritonops._core.onnx.boxes import box_loss, box_overlap, degenerate_boxes
from tritonops._core.onnx.deformable import deform_conv2d, ms_deform_attn, strict_deform_conv2d, strict_ms_deform_attn
from tritonops._core.onnx.nms import nms
from tritonops._core.onnx.roi import pyramid_roi_align, roi_align, roi_pool

_FORMS: tuple[Callable[..., Any], ...] = (
    *(box_loss, box_overlap, degenerate_boxes, deform_conv2d, ms_deform_attn),
    *(nms, pyramid_roi_align, roi_align, roi_pool, strict_deform_conv2d, strict_ms_deform_attn),
)


def form_of(name: str) -> Callable[..., Any]:
    for form in _FORMS:
        if form.__name__ == name:
            return form
    raise NotImplementedError(f"tritonops' {name} has no ONNX form")
