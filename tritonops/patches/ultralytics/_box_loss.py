"""The box loss as a weighted sum over all anchors, so that nothing is indexed by the foreground."""

from typing import Any

import torch
from torch import Tensor
from ultralytics.utils import loss as theirs

from tritonops.ops.dense_box import dense_box_loss
from tritonops.patches._engine import is_stock, twice_differentiable
from tritonops.patches._engine.parts import Function


def forward(
    original: Function, self: Any, pred_dist: Tensor, pred_bboxes: Tensor, anchor_points: Tensor, target_bboxes: Tensor,
    target_scores: Tensor, target_scores_sum: Tensor | float, fg_mask: Tensor, imgsz: Tensor, stride: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    # To the original these are the scores of one class, so a second derivative needn't keep those of all.
    weights = torch.where(fg_mask, target_scores.sum(-1), 0)[..., None]
    tensors = pred_dist, pred_bboxes, anchor_points, target_bboxes, weights, target_scores_sum, fg_mask, imgsz, stride
    terms = _both_terms(lambda *args: torch.stack(original(*args)), self, *tensors)
    return tuple(torch.ops.aten.unbind_copy(terms))  # not views, since a subclass may change either in place


def applies(
    numbers: int, self: Any, pred_dist: Tensor, pred_bboxes: Tensor, anchor_points: Tensor, target_bboxes: Tensor,
    target_scores: Tensor, target_scores_sum: Tensor | float, fg_mask: Tensor, imgsz: Tensor, stride: Tensor,
) -> bool:  # fmt: skip
    focal = self.dfl_loss
    return (
        (focal is None or (is_stock(focal, theirs.DFLoss, "__call__") and pred_dist.shape[-1] == 4 * focal.reg_max))
        and pred_bboxes.shape[-1] == numbers
        and fg_mask.dtype == torch.bool
        and not (anchor_points.requires_grad or target_bboxes.requires_grad or target_scores.requires_grad)
    )


@twice_differentiable
def _both_terms(
    self: Any, distances: Tensor, boxes: Tensor, anchors: Tensor, targets: Tensor, weights: Tensor,
    total: Tensor | float, foreground: Tensor, image_size: Tensor, strides: Tensor,
) -> Tensor:  # fmt: skip
    rotated, focal = boxes.shape[-1] == 5, self.dfl_loss is not None
    sides = (_first_order(distances), anchors) if focal else ()
    floor = self.floor if rotated else 0.0
    overlap, distance = dense_box_loss(_first_order(boxes), targets, weights[..., 0], *sides, min_variance=floor)
    if not focal:  # such a head is judged by its distances to the four sides, in units of the image's
        if rotated:
            wanted = theirs.rbox2dist(targets[..., :4], anchors, targets[..., 4:])
        else:
            wanted = theirs.bbox2dist(anchors, targets)
        errors = torch.where(foreground[..., None], distances - wanted, 0).abs()
        distance = (errors * (weights * strides) / image_size.flip(0).repeat(2)).sum() / 4
    return torch.stack([overlap, distance]) / total


def _first_order(tensor: Tensor) -> Tensor:
    """Where the original takes over a backward pass, autograd still runs ours on zeros. They mustn't join the graph."""
    if not (tensor.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return tensor
    view = tensor.view_as(tensor)
    view.register_hook(lambda grad: None if grad is None else grad.detach())
    return view
