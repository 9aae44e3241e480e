"""The box loss of a dense head, such as YOLO's."""

import sys
from typing import Any

from torch import Tensor

from tritonops._core.checks import check_tensor, checked_float, detached
from tritonops._core.dtypes import FLOATS, compute_dtype
from tritonops._core.sizes import unusual
from tritonops._core.wrapper import operator
from tritonops.ops._gradients import saving_first


def dense_box_loss(
    pred_bboxes: Tensor,
    target_bboxes: Tensor,
    weights: Tensor,
    pred_dist: Tensor | None = None,
    anchor_points: Tensor | None = None,
    *,
    min_variance: float = 0.0,
    eps: float = 1e-7,
) -> tuple[Tensor, Tensor]:
    """YOLO's IoU loss and distribution focal loss. Both are weighted sums over all anchors, and repeat bit for bit.

    As in Ultralytics, complete IoU also adds `eps` to both heights. A true distance is clamped to `[0, bins - 1.01]`
    and shared between its two nearest bins, and a rotated box's distances are along its own axes. Ultralytics' `floor`
    is a `min_variance` of 0.01.

    Args:
        pred_bboxes: `[B, A, 4]` as `(x1, y1, x2, y2)`, measured by complete IoU; or `[B, A, 5]` as
            `(cx, cy, w, h, radians)`, measured by ProbIoU.
        target_bboxes: the same shape. It gets no gradient.
        weights: `[B, A]`, which get no gradient. An anchor of weight 0 adds nothing and has gradients of 0, whatever
            it holds.
        pred_dist: `[B, A, 4 * bins]`: for the left, top, right and bottom side, the logits of its distance being 0, 1,
            ... `bins - 1`, in the boxes' units. There are at least 2 bins.
        anchor_points: `[A, 2]`, from which the distances are measured. Needed with `pred_dist`, and otherwise unused.
        min_variance: added to both variances of a rotated box, which bounds the gradient of a tiny one.
        eps: in [0, 1]. It pads the IoU's denominators.

    Returns:
        Two scalars: the sum of `weight * (1 - IoU)`, and that of `weight` times the mean loss of the four sides, or 0
        without `pred_dist`. They are float64 if an input is, and float32 otherwise. Differentiable in `pred_bboxes`
        and `pred_dist`.
    """
    check_tensor("pred_bboxes", pred_bboxes, "B", "A", "4 or 5", dtypes=FLOATS)
    images, anchors, numbers = pred_bboxes.shape
    if unusual((numbers < 4) | (numbers > 5), "boxes that have neither 4 nor 5 numbers"):
        raise ValueError(f"pred_bboxes must have shape [B, A, 4 or 5], got {list(pred_bboxes.shape)}")
    check_tensor("target_bboxes", target_bboxes, images, anchors, numbers)
    check_tensor("weights", weights, images, anchors)
    points = None
    if pred_dist is not None:
        check_tensor("pred_dist", pred_dist, images, anchors, "4 * bins", dtypes=FLOATS)
        channels = pred_dist.shape[2]
        if unusual((channels % 4 != 0) | (channels < 8), "a pred_dist that isn't 4 sides of at least 2 bins"):
            raise ValueError(
                f"pred_dist must have shape [B, A, 4 * bins] for 2 or more bins, got {list(pred_dist.shape)}"
            )
        if anchor_points is None:
            raise TypeError("anchor_points must be a torch.Tensor when pred_dist is given, got None")
        check_tensor("anchor_points", anchor_points, anchors, 2)
        points = detached(anchor_points)
    return _dense_box_loss(
        pred_bboxes,
        detached(target_bboxes),
        detached(weights),
        pred_dist,
        points,
        checked_float("min_variance", min_variance, 0, sys.float_info.max),
        checked_float("eps", eps, 0, 1),
    )


@operator("losses.dense_box", "B A K, B A K, B A, B A _, A 2")
def _dense_box_loss(
    pred_bboxes: Tensor, target_bboxes: Tensor, weights: Tensor, pred_dist: Tensor | None, anchor_points: Tensor | None,
    min_variance: float, eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tensors = pred_bboxes, target_bboxes, weights, pred_dist, anchor_points
    dtype = compute_dtype(*(tensor for tensor in tensors if tensor is not None))
    return weights.new_empty((), dtype=dtype), weights.new_empty((), dtype=dtype)


@operator("losses.dense_box", "*, *, B A K, B A K, B A, B A _, A 2", kind="backward")
def _dense_box_loss_backward(
    grad: Tensor, dfl_grad: Tensor, pred_bboxes: Tensor, target_bboxes: Tensor, weights: Tensor,
    pred_dist: Tensor | None, anchor_points: Tensor | None, min_variance: float, eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Without `pred_dist`, its gradient has no bins."""
    of_logits = pred_bboxes.new_empty(*weights.shape, 0) if pred_dist is None else pred_dist.new_empty(pred_dist.shape)
    return pred_bboxes.new_empty(pred_bboxes.shape), of_logits


def _differentiate(ctx: Any, grad: Tensor, dfl_grad: Tensor) -> tuple[Tensor | None, ...]:
    (boxes, targets, weights, logits, points), needed = ctx.saved_tensors, ctx.needs_input_grad
    if not needed[3]:
        logits = points = None
    of_boxes, of_logits = _dense_box_loss_backward(
        grad, dfl_grad, boxes, targets, weights, logits, points, *ctx.options
    )
    return of_boxes if needed[0] else None, None, None, of_logits if needed[3] else None


_dense_box_loss.register_autograd(_differentiate, saving_first(5))
