"""Greedy NMS, around ONNX's `NonMaxSuppression`."""

import math

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_output: int | None,
    idxs: Tensor | None,
    score_threshold: float | None,
    inclusive: bool,
    unordered: bool,
) -> Tensor:
    """The runtime sees ranks in place of scores, so it has no say in ties."""
    if compute_dtype(boxes) == torch.float64:
        raise NotImplementedError("tritonops' nms has no ONNX form for float64 boxes: ONNX compares them in float32")
    scores = scores.to(compute_dtype(scores) if scores.is_floating_point() else torch.float64)
    keys = torch.where(scores.isnan(), math.inf, scores.clamp(max=torch.finfo(scores.dtype).max))
    order = keys.topk(keys.shape[0]).indices  # ONNX's TopK puts equal keys in the order of their indices
    ranks = (order.shape[0] - torch.arange(order.shape[0], device=order.device)).float()
    if score_threshold is not None:
        ranks = ranks.where(scores[order] > score_threshold, 0)
    by_class = ranks[None] if idxs is None else ranks.where(_members(idxs[order]), 0)

    limits = (torch.tensor([value], device=order.device) for value in (2**31 - 1, iou_threshold, 0.5))
    selected = torch.onnx.ops.symbolic(
        "NonMaxSuppression",
        (_plain(boxes[order].float(), inclusive, unordered)[None], by_class[None], *limits),
        dtype=torch.int64,
        # Only an operator can make a size that depends on the data. This one lends its name, and is then dropped.
        shape=(ranks.nonzero().shape[0], 3),
    )
    kept = torch.onnx.ops.symbolic(
        "ScatterND",
        (torch.zeros_like(order), selected[:, 2:], selected[:, 0] + 1),
        dtype=torch.int64,
        shape=order.shape,
    )
    return order[kept != 0][:max_output]


def _members(labels: Tensor) -> Tensor:
    """[classes, N]: which boxes each class has."""
    distinct, classes = torch.unique(labels if labels.is_floating_point() else labels.long(), return_inverse=True)
    return classes == torch.arange(distinct.shape[0], device=labels.device)[:, None]


def _plain(boxes: Tensor, inclusive: bool, unordered: bool) -> Tensor:
    """Two corners, with a point in place of any box that overlaps nothing. ONNX would turn an inverted one around."""
    low, high = boxes[:, :2], boxes[:, 2:]
    if unordered:
        low, high = low.minimum(high), low.maximum(high)
    if inclusive:
        high = high + 1
    real = (low < high) & (low > -math.inf) & (high < math.inf)
    return torch.cat([low, high], 1).where(real[:, :1] & real[:, 1:], 0)
