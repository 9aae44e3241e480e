"""The box loss as a weighted sum over all anchors, so that nothing is indexed by the foreground."""

from typing import Any

import torch
import ultralytics
from torch import Tensor

from tritonops.ops.dense_box import dense_box_loss
from tritonops.patches._engine import is_stock, twice_differentiable
from tritonops.patches._engine.parts import Function


def forward(
    original: Function, self: Any, pred_dist: Tensor, pred_bboxes: Tensor, anchor_points: Tensor, target_bboxes: Tensor,
    target_scores: Tensor, target_scores_sum: Tensor | float, fg_mask: Tensor, imgsz: Tensor | None = None,
    stride: Tensor | None = None, *, unturned: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Before 8.4.0 there was no `imgsz` or `stride`, and a rotated box's distances were those of the `unturned` one."""
    # To the original these are the scores of one class, so a second derivative needn't keep those of all.
    weights = torch.where(fg_mask, target_scores.sum(-1), 0)[..., None]
    terms = _both_terms(
        lambda unturned, **arguments: torch.stack(original(**arguments)), self=self, pred_dist=pred_dist,
        pred_bboxes=pred_bboxes, anchor_points=anchor_points, target_bboxes=target_bboxes, target_scores=weights,
        target_scores_sum=target_scores_sum, fg_mask=fg_mask, imgsz=imgsz, stride=stride, unturned=unturned,
    )  # fmt: skip
    return tuple(torch.ops.aten.unbind_copy(terms))  # not views, since a subclass may change either in place


def applies(
    numbers: int, self: Any, pred_dist: Tensor, pred_bboxes: Tensor, anchor_points: Tensor, target_bboxes: Tensor,
    target_scores: Tensor, target_scores_sum: Tensor | float, fg_mask: Tensor, *_args: Any, **_kwargs: Any,
) -> bool:  # fmt: skip
    theirs = ultralytics.utils.loss
    focal = self.dfl_loss
    return (
        (focal is None or (is_stock(focal, theirs.DFLoss, "__call__") and pred_dist.shape[-1] == 4 * focal.reg_max))
        and pred_bboxes.shape[-1] == numbers
        and fg_mask.dtype == torch.bool
        and not (anchor_points.requires_grad or target_bboxes.requires_grad or target_scores.requires_grad)
    )


@twice_differentiable
def _both_terms(
    self: Any, pred_dist: Tensor, pred_bboxes: Tensor, anchor_points: Tensor, target_bboxes: Tensor,
    target_scores: Tensor, target_scores_sum: Tensor | float, fg_mask: Tensor, imgsz: Tensor | None,
    stride: Tensor | None, unturned: bool,
) -> Tensor:  # fmt: skip
    theirs, boxes, targets = ultralytics.utils.loss, _first_order(pred_bboxes), target_bboxes
    rotated, focal, weights = boxes.shape[-1] == 5, self.dfl_loss is not None, target_scores[..., 0]
    sides = (_first_order(pred_dist), anchor_points) if focal else ()
    floor = getattr(self, "floor", 0.0) if rotated else 0.0
    overlap, distance = dense_box_loss(boxes, targets, weights, *(() if unturned else sides), min_variance=floor)
    if focal and unturned:
        upright = theirs.xywh2xyxy(targets[..., :4])
        _, distance = dense_box_loss(upright, upright, weights, *sides)
    elif not focal and imgsz is not None and stride is not None:
        # Such a head is judged by its distances to the four sides, in units of the image's.
        if rotated:
            wanted = theirs.rbox2dist(targets[..., :4], anchor_points, targets[..., 4:])
        else:
            wanted = theirs.bbox2dist(anchor_points, targets)
        errors = torch.where(fg_mask[..., None], pred_dist - wanted, 0).abs()
        distance = (errors * (target_scores * stride) / imgsz.flip(0).repeat(2)).sum() / 4
    return torch.stack([overlap, distance]) / target_scores_sum


def _first_order(tensor: Tensor) -> Tensor:
    """Where the original takes over a backward pass, autograd still runs ours on zeros. They mustn't join the graph."""
    if not (tensor.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return tensor
    view = tensor.view_as(tensor)
    view.register_hook(lambda grad: None if grad is None else grad.detach())
    return view
