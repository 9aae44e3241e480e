"""Classification and box losses. Each is one pass forward and one backward, and its sum repeats bit for bit."""

import sys
from typing import Any, cast

import torch
from torch import Tensor

from tritonops._core.checks import check_broadcast, check_choice, check_tensor, checked_float
from tritonops._core.dtypes import FLOATS, INTEGERS, compute_dtype
from tritonops._core.wrapper import operator
from tritonops.ops import _onnx
from tritonops.ops._gradients import saving_first

REDUCTIONS = ("none", "mean", "sum")
_TARGET_TYPES = (*FLOATS, *INTEGERS, torch.bool)


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """RetinaNet's classification loss.

    It is binary cross-entropy times `(1 - p_t) ** gamma`, where `p_t` is the target's probability.

    Args:
        inputs: logits, of any shape.
        targets: the same shape, in [0, 1].
        alpha: in [0, 1], the weight of positives, and one less it that of negatives; or -1 for no weights.
        gamma: not negative.
        reduction: `"none"`, `"mean"` or `"sum"`. The mean of nothing is 0.

    Returns:
        The loss, float64 if an input is and float32 otherwise. Differentiable in both inputs.
    """
    check_tensor("inputs", inputs, ..., dtypes=FLOATS)
    check_tensor("targets", targets, *inputs.shape, dtypes=_TARGET_TYPES)
    check_choice("reduction", reduction, REDUCTIONS)
    alpha = checked_float("alpha", alpha)
    if not (0 <= alpha <= 1 or alpha == -1):
        raise ValueError(f"alpha must be in [0, 1], or -1 for no weights; got {alpha}")
    gamma = checked_float("gamma", gamma, 0, sys.float_info.max)
    return _reduced(_focal_loss(inputs, targets, alpha, gamma, reduction != "none"), reduction, inputs.numel())


def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """One less the generalized IoU of each pair of partners.

    Args:
        boxes1: `[..., 4]` as `(x1, y1, x2, y2)`, of any floating-point or integer type.
        boxes2: `[..., 4]` likewise. The two broadcast.
        reduction: `"none"`, `"mean"` or `"sum"`. The mean of nothing is 0.
        eps: added to every denominator.

    Returns:
        `[...]` or a scalar, float64 if an input is and float32 otherwise. Differentiable in both inputs.
    """
    return _checked_box_loss(boxes1, boxes2, "generalized", reduction, eps)


def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """One less the distance IoU of each pair of partners. The rest is as in `generalized_box_iou_loss`."""
    return _checked_box_loss(boxes1, boxes2, "distance", reduction, eps)


def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """One less the complete IoU of each pair of partners. The rest is as in `generalized_box_iou_loss`."""
    return _checked_box_loss(boxes1, boxes2, "complete", reduction, eps)


def _checked_box_loss(boxes1: Tensor, boxes2: Tensor, measure: str, reduction: str, eps: float) -> Tensor:
    check_tensor("boxes1", boxes1, ..., 4)
    check_tensor("boxes2", boxes2, ..., 4)
    check_choice("reduction", reduction, REDUCTIONS)
    if torch.compiler.is_compiling() or boxes1.shape != boxes2.shape:
        check_broadcast("boxes1", boxes1, "boxes2", boxes2, 1)
        boxes1, boxes2 = torch.broadcast_tensors(boxes1, boxes2)
    loss = _box_loss(boxes1, boxes2, measure, checked_float("eps", eps, 0), reduction != "none")
    return _reduced(loss, reduction, boxes1.numel() // 4)


def _reduced(loss: Tensor, reduction: str, count: int) -> Tensor:
    return loss / cast(int, torch.sym_max(count, 1)) if reduction == "mean" else loss


@operator("losses.losses", "*, *")
def _focal_loss(inputs: Tensor, targets: Tensor, alpha: float, gamma: float, summed: bool) -> Tensor:
    return inputs.new_empty(() if summed else inputs.shape, dtype=compute_dtype(inputs, targets))


@operator("losses.losses", "..., *, *", kind="backward")
def focal_loss_backward(
    grad: Tensor, inputs: Tensor, targets: Tensor, alpha: float, gamma: float, of_targets: bool
) -> Tensor:
    """`grad` is a scalar or has the inputs' shape."""
    return inputs.new_empty(inputs.shape, dtype=(targets if of_targets else inputs).dtype)


@operator("losses.losses", "* 4, * 4", onnx=_onnx.box_loss)
def _box_loss(boxes1: Tensor, boxes2: Tensor, measure: str, eps: float, summed: bool) -> Tensor:
    return boxes1.new_empty(() if summed else boxes1.shape[:-1], dtype=compute_dtype(boxes1, boxes2))


@operator("losses.losses", "..., * 4, * 4", kind="backward")
def _box_loss_backward(grad: Tensor, boxes: Tensor, others: Tensor, measure: str, eps: float) -> Tensor:
    """The gradient of `boxes`. The measures are symmetric, so that of `others` is the same with the two swapped."""
    return boxes.new_empty(boxes.shape)


def _differentiate_focal(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (inputs, targets), (alpha, gamma, _), needed = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
    return (
        focal_loss_backward(grad, inputs, targets, alpha, gamma, False) if needed[0] else None,
        focal_loss_backward(grad, inputs, targets, alpha, gamma, True) if needed[1] else None,
    )


def _differentiate_boxes(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (boxes1, boxes2), (measure, eps, _), needed = ctx.saved_tensors, ctx.options, ctx.needs_input_grad
    return (
        _box_loss_backward(grad, boxes1, boxes2, measure, eps) if needed[0] else None,
        _box_loss_backward(grad, boxes2, boxes1, measure, eps) if needed[1] else None,
    )


_focal_loss.register_autograd(_differentiate_focal, saving_first(2))
_box_loss.register_autograd(_differentiate_boxes, saving_first(2))
