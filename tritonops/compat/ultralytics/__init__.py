"""Ultralytics' post-processing, and swapping tritonops into Ultralytics, which only the patch imports."""

from tritonops.compat._engine import Patch, patch_library
from tritonops.compat.ultralytics._nms import non_max_suppression

__all__ = ["non_max_suppression"]


def patch_ultralytics() -> Patch:
    """Makes Ultralytics' YOLO and RT-DETR use tritonops, in models built before or after the call.

    It replaces the assigner, the losses and NMS, and RT-DETR's matching and attention, here and in the processes that
    multi-GPU training starts. Weights and checkpoints are untouched. A part whose code isn't the code that its
    replacement was written for is left alone, with a warning. Patching again changes nothing.
    """
    return patch_library("ultralytics")
