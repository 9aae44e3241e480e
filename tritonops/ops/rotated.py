"""The overlap of rotated boxes. The public functions are `box_iou` and those of `tritonops.compat.mmcv`.

`over` names what the intersection is divided by: the "union", or the area of the "first" or "second" box. `fmt` is one
of torchvision's rotated formats, or "clockwise" or "counterclockwise" for MMCV's (cx, cy, w, h, radians).
"""

from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops._core.wrapper import operator
from tritonops.ops._two_sets import differentiate_each_set, empty_matrix, swapped


@operator("boxes.rotated")
def rotated_overlap(boxes1: Tensor, boxes2: Tensor, over: str, fmt: str) -> Tensor:
    """[..., N, K] and [..., M, K] to [..., N, M]."""
    return empty_matrix(boxes1, boxes2)


@operator("boxes.rotated")
def _rotated_overlap_backward(grad: Tensor, boxes: Tensor, others: Tensor, over: str, fmt: str) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], boxes.shape[-1])


@operator("boxes.rotated")
def paired_rotated_overlap(boxes1: Tensor, boxes2: Tensor, over: str, fmt: str) -> Tensor:
    """[B, N, K] twice to [B, N]."""
    return boxes1.new_empty(boxes1.shape[:-1], dtype=compute_dtype(boxes1, boxes2))


@operator("boxes.rotated")
def _paired_rotated_overlap_backward(grad: Tensor, boxes: Tensor, others: Tensor, over: str, fmt: str) -> Tensor:
    return grad.new_empty(boxes.shape)


differentiate_each_set(
    rotated_overlap, _rotated_overlap_backward, lambda grad, over, fmt: (grad.mT, swapped(over), fmt)
)
differentiate_each_set(
    paired_rotated_overlap, _paired_rotated_overlap_backward, lambda grad, over, fmt: (grad, swapped(over), fmt)
)
