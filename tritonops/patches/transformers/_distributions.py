"""D-FINE's losses on the distribution that it predicts for each edge of a box (Peng et al., 2024)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tritonops.patches.transformers._layers import Losses, Matched, stacked
from tritonops.patches.transformers._targets import corners

TEMPERATURE = 5


def local(criterion: Any, batch: Matched) -> Losses:
    layers = [layer for layer in batch.layers if "pred_corners" in layer]
    if not layers:
        return {}
    count = len(layers)
    matched, iou = batch.matched[:count], batch.overlaps[0][:count]
    logits = stacked(layers, "pred_corners").unflatten(-1, (4, -1))
    with torch.no_grad():
        references = stacked(layers, "ref_points").where(matched[..., None], 1)
        bins, beyond = _true_bins(criterion, references, batch.true_boxes[:count])
        teacher = stacked(layers, "teacher_corners").view_as(logits)
        trust = torch.where(matched, iou, stacked(layers, "teacher_logits").amax(-1).sigmoid())
    below, above = logits.log_softmax(-1).gather(-1, bins).unbind(-1)
    likelihood = (below * (1 - beyond) + above * beyond).sum(-1)
    return {
        "loss_fgl": -batch.per_object((likelihood * iou).where(matched, 0)),
        "loss_ddf": _distillation(logits, teacher, trust, matched),
    }


def _true_bins(criterion: Any, references: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The two bins around each edge's offset from its reference box, and how far it lies towards the second."""
    scale, last = abs(criterion.reg_scale), criterion.max_num_bins
    (centre, size), (low, high) = references.chunk(2, -1), corners(boxes)
    offsets = torch.cat([centre - low, high - centre], -1) / (size / scale + 1e-16).tile(2) - scale / 2

    reach = criterion.up[:1].to(offsets.dtype).abs() * scale
    steps = torch.arange(last // 2, device=offsets.device)
    rising = torch.cat([((reach + 1) ** (2 / (last - 2))) ** steps - 1, 2 * reach])
    values = torch.cat([-rising[1:].flip(0), rising])

    first = (torch.searchsorted(values, offsets, right=True) - 1).clamp(0, last - 1)
    bins = torch.stack([first, first + 1], -1)
    start, end = values[bins].unbind(-1)
    return bins, ((offsets - start) / (end - start)).clamp(0, 1)


def _distillation(logits: Tensor, teacher: Tensor, trust: Tensor, matched: Tensor) -> Tensor:
    """The mean divergences of matched and of other queries, weighted by the square roots of their numbers."""
    pupil, wanted = (logits / TEMPERATURE).log_softmax(-1), (teacher / TEMPERATURE).softmax(-1)
    losses = functional.kl_div(pupil, wanted, reduction="none").sum((-2, -1)) * trust
    kinds = torch.stack([matched, ~matched])
    roots = kinds.sum((2, 3), dtype=losses.dtype).sqrt()
    mean = ((losses * kinds).sum((2, 3)) / roots.clamp(min=1)).sum(0) / roots.sum(0)
    differs = (logits != teacher).flatten(1).any(1)  # the teacher itself gets an exact 0
    return mean * differs * (TEMPERATURE**2 / 4)
