"""IoU and its variants, for all pairs of two sets of boxes."""

from typing import Any

import torch
from torch import Tensor

from tritonops._checks import check_broadcast, check_choice, check_tensor, checked_float
from tritonops._dtypes import compute_dtype
from tritonops._op import operator
from tritonops.ops.boxes import ROTATED_FORMATS, UPRIGHT_FORMATS


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """Intersection over union of every box of `boxes1` with every box of `boxes2`.

    It is exactly `intersection / (area1 + area2 - intersection)` in IEEE arithmetic, the number that NMS compares
    with its threshold. An empty union gives 0, and a NaN coordinate gives NaN.

    Args:
        boxes1: [..., N, 4], of any floating-point or integer type.
        boxes2: [..., M, 4]. The leading dimensions of the two broadcast.
        fmt: `"xyxy"`, `"xywh"` or `"cxcywh"`, the format of both.

    Returns:
        [..., N, M], float64 if either input is and float32 otherwise. Differentiable in both inputs.
    """
    if fmt in ROTATED_FORMATS:
        raise NotImplementedError(f"fmt must be 'xyxy', 'xywh' or 'cxcywh': there is no IoU of rotated {fmt!r} boxes")
    check_choice("fmt", fmt, UPRIGHT_FORMATS)
    return _checked_overlap(boxes1, boxes2, "iou", fmt, 0.0)


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """IoU less the fraction of the pair's enclosing box that neither box covers.

    Args:
        boxes1: [..., N, 4] as (x1, y1, x2, y2).
        boxes2: [..., M, 4] likewise.

    Returns:
        [..., N, M], with the types, broadcasting and gradients of `box_iou`.
    """
    return _checked_overlap(boxes1, boxes2, "generalized", "xyxy", 0.0)


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """IoU less the squared distance of the centres over the squared diagonal of the pair's enclosing box.

    Args:
        boxes1: [..., N, 4] as (x1, y1, x2, y2).
        boxes2: [..., M, 4] likewise.
        eps: Added to the squared diagonal.

    Returns:
        [..., N, M], with the types, broadcasting and gradients of `box_iou`.
    """
    return _checked_overlap(boxes1, boxes2, "distance", "xyxy", checked_float("eps", eps, 0))


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """`distance_box_iou` less `alpha * v`, a penalty for unlike aspect ratios.

    `v` is `(2 / pi * (atan(w1 / h1) - atan(w2 / h2))) ** 2`. `alpha` is `v / (1 - iou + v + eps)`, and counts as a
    constant in the gradient.

    Args:
        boxes1: [..., N, 4] as (x1, y1, x2, y2).
        boxes2: [..., M, 4] likewise.
        eps: Added to the squared diagonal and to the denominator of `alpha`.

    Returns:
        [..., N, M], with the types, broadcasting and gradients of `box_iou`.
    """
    return _checked_overlap(boxes1, boxes2, "complete", "xyxy", checked_float("eps", eps, 0))


def _checked_overlap(boxes1: Tensor, boxes2: Tensor, measure: str, fmt: str, eps: float) -> Tensor:
    check_tensor("boxes1", boxes1, ..., "N", 4)
    check_tensor("boxes2", boxes2, ..., "M", 4)
    check_broadcast("boxes1", boxes1, "boxes2", boxes2, 2)
    return _box_overlap(boxes1, boxes2, measure, fmt, eps)


@operator("overlap")
def _box_overlap(boxes1: Tensor, boxes2: Tensor, measure: str, fmt: str, eps: float) -> Tensor:
    batch = torch.broadcast_shapes(boxes1.shape[:-2], boxes2.shape[:-2])
    return boxes1.new_empty(*batch, boxes1.shape[-2], boxes2.shape[-2], dtype=compute_dtype(boxes1, boxes2))


@operator("overlap")
def _box_overlap_backward(grad: Tensor, boxes: Tensor, others: Tensor, measure: str, fmt: str, eps: float) -> Tensor:
    """The gradient of the first set alone, before it is summed over broadcast dimensions and rounded to its type."""
    return grad.new_empty(*grad.shape[:-1], 4)


def _save_boxes(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    def gradient(upstream: Tensor, boxes: Tensor, others: Tensor) -> Tensor:
        return _box_overlap_backward(upstream, boxes, others, *ctx.options).sum_to_size(boxes.shape).to(boxes.dtype)

    # Every measure is symmetric, so the second set is the first set of the transposed matrix.
    boxes1, boxes2 = ctx.saved_tensors
    return (
        gradient(grad, boxes1, boxes2) if ctx.needs_input_grad[0] else None,
        gradient(grad.mT, boxes2, boxes1) if ctx.needs_input_grad[1] else None,
    )


_box_overlap.register_autograd(_differentiate, _save_boxes)
