"""Ultralytics' post-processing, with its name and arguments."""

from tritonops.ops.yolo import non_max_suppression

__all__ = ["non_max_suppression"]
