"""Ultralytics' post-processing, and swapping tritonops into Ultralytics, which only the patch imports."""

from tritonops.compat.ultralytics._nms import non_max_suppression

__all__ = ["non_max_suppression"]
