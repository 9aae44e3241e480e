"""OpenPCDet's boxes have their centre for z, and hold the points within a margin of their sides."""

from torch import Tensor

from tritonops._core.checks import check_tensor
from tritonops._core.dtypes import FLOATS, compute_dtype

MARGIN, CPU_MARGIN = 1e-5, 1e-2


def as_mmcvs(name: str, boxes: Tensor, *leading: str, margin: float = 0.0) -> Tensor:
    """With their bottom for z, and grown by the `margin`."""
    check_tensor(name, boxes, *leading, 7, dtypes=FLOATS)
    moved = boxes.to(compute_dtype(boxes), copy=True)
    moved[..., 2].sub_(moved[..., 5], alpha=0.5)
    if margin:
        moved[..., 3:5].add_(2 * margin)
    return moved
