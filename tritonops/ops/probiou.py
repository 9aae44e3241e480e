"""The overlap of rotated boxes that are taken as Gaussians."""

import torch
from torch import Tensor

from tritonops._core.checks import check_broadcast, check_tensor, checked_flag, checked_float
from tritonops._core.dtypes import compute_dtype
from tritonops._core.wrapper import operator
from tritonops.ops._two_sets import differentiate_each_set, empty_matrix


def probiou(boxes1: Tensor, boxes2: Tensor, *, aligned: bool = False, eps: float = 1e-7) -> Tensor:
    """The overlap of rotated boxes, taken as Gaussians.

    It is one less the Hellinger distance between the Gaussians that have the boxes' centres and covariances:
    Ultralytics' `batch_probiou`, or its `probiou` if aligned. A box with itself gives `1 - sqrt(2 * eps)`, and a box
    that isn't finite gives NaN. The sign of a side doesn't matter, and sides must be under 1e9.

    Args:
        boxes1: `[..., N, 5]` as `(cx, cy, w, h, radians)`, of any floating-point or integer type. The angle turns the
            x axis towards the y axis.
        boxes2: `[..., M, 5]` likewise. The leading dimensions broadcast.
        aligned: measure each box against its partner only. Both inputs are then `[..., 5]`, and broadcast.
        eps: in [0, 1]. It pads the denominators, the logarithm and the root, as in Ultralytics.

    Returns:
        `[..., N, M]`, or `[...]` if aligned, in [0, 1]: float64 if an input is and float32 otherwise. Differentiable
        in both inputs.
    """
    eps = checked_float("eps", eps, 0, 1)
    if checked_flag("aligned", aligned):
        check_tensor("boxes1", boxes1, ..., 5)
        check_tensor("boxes2", boxes2, ..., 5)
        check_broadcast("boxes1", boxes1, "boxes2", boxes2, 1)
        return _paired_probiou(boxes1, boxes2, eps)
    check_tensor("boxes1", boxes1, ..., "N", 5)
    check_tensor("boxes2", boxes2, ..., "M", 5)
    check_broadcast("boxes1", boxes1, "boxes2", boxes2, 2)
    return _probiou(boxes1, boxes2, eps)


@operator("boxes.probiou", "... _ 5, ... _ 5")
def _probiou(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    return empty_matrix(boxes1, boxes2)


@operator("boxes.probiou", "... N M, ... N 5, ... M 5", kind="backward")
def _probiou_backward(grad: Tensor, boxes: Tensor, others: Tensor, eps: float) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], 5)


@operator("boxes.probiou", "... 5, ... 5")
def _paired_probiou(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    shape = torch.broadcast_shapes(boxes1.shape[:-1], boxes2.shape[:-1])
    return boxes1.new_empty(shape, dtype=compute_dtype(boxes1, boxes2))


@operator("boxes.probiou", "..., ... 5, ... 5", kind="backward")
def _paired_probiou_backward(grad: Tensor, boxes: Tensor, others: Tensor, eps: float) -> Tensor:
    return grad.new_empty(*grad.shape, 5)


differentiate_each_set(_probiou, _probiou_backward, lambda grad, eps: (grad.mT, eps))
differentiate_each_set(_paired_probiou, _paired_probiou_backward, lambda grad, eps: (grad, eps))
