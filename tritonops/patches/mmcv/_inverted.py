"""MMCV's aligned RoIAlign refuses a RoI with a negative side on a CPU, and takes it on a GPU."""

from torch import Tensor
from torch.compiler import is_compiling

from tritonops._core import eager


def are_refused(rois: Tensor) -> bool:
    """Of upright or rotated `rois`. Under a transform they can't be read, and so pass as on a GPU."""
    if not rois.is_cpu or is_compiling() or not eager.nothing_watches():
        return False
    sides = rois[:, 3:5] if rois.shape[1] == 6 else rois[:, 3:] - rois[:, 1:3]
    return bool((sides < 0).any())


def check_sides(rois: Tensor, aligned: bool) -> None:
    if aligned and are_refused(rois):
        raise ValueError("rois must have no negative width or height when aligned is set")
