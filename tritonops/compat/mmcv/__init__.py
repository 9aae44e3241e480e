"""MMCV's operators, with its names, arguments and results. An option that isn't implemented raises."""

from tritonops.compat.mmcv._attention import MultiScaleDeformableAttnFunction
from tritonops.compat.mmcv._nms import batched_nms, nms, soft_nms

__all__ = ["MultiScaleDeformableAttnFunction", "batched_nms", "nms", "soft_nms"]
