"""The entry points of MMCV's compiled module, `mmcv._ext`, with its names, argument order and in-place outputs.

They are adapters. Scratch tensors are left alone, and sizes that only repeat a tensor's shape aren't read.
"""

from tritonops.compat.mmcv._entries import boxes, deformable, layers, points, pool3d, pooling
from tritonops.compat.mmcv._entries.common import ENTRIES

__all__ = ["ENTRIES", "boxes", "deformable", "layers", "points", "pool3d", "pooling"]
