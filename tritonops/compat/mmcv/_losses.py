"""MMCV's focal loss, which takes class indices."""

import torch
from torch import Tensor

from tritonops._core.checks import check_choice, check_one_device, check_tensor, check_values, checked_float
from tritonops._core.dtypes import FLOATS, INTEGERS, compute_dtype
from tritonops.ops import losses


def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`mmcv.ops.sigmoid_focal_loss`: `tritonops.sigmoid_focal_loss` with one label for each row.

    Args:
        input: `[N, C]` logits.
        target: `[N]` class indices. `C` and -1 are background: negative in every class. Any other number raises, on
            a GPU by an assertion that a later call meets.
        gamma: not negative.
        alpha: in [0, 1], the weight of positives, and one less it that of negatives.
        weight: `[C]`. A row's loss is multiplied by the weight of its label, or by 1 if it is background.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides the sum by `N`. The mean of nothing is 0.

    Returns:
        `[N, C]` or a scalar, float64 if `input` is and float32 otherwise. Differentiable in `input`.
    """
    positive, factors = checked_targets(input, target, weight)
    check_choice("reduction", reduction, losses.REDUCTIONS)
    alpha = checked_float("alpha", alpha, 0, 1)
    if factors is None:
        loss = losses.sigmoid_focal_loss(input, positive, alpha, gamma, "none" if reduction == "none" else "sum")
    else:
        loss = losses.sigmoid_focal_loss(input, positive, alpha, gamma) * factors
        loss = loss if reduction == "none" else loss.sum()
    return loss / max(input.shape[0], 1) if reduction == "mean" else loss


def checked_targets(input: Tensor, target: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Which logits are of their row's class, and if there is a `weight`, each row's as `[N, 1]`."""
    check_tensor("input", input, "N", "C", dtypes=FLOATS)
    rows, classes = input.shape
    check_tensor("target", target, rows, dtypes=INTEGERS)
    if weight is not None:
        check_tensor("weight", weight, classes, dtypes=FLOATS)
    check_one_device(("input", "target", "weight"), (input, target, weight))
    labels = target.long()
    known = labels.clamp(-1, classes)
    check_values(known == labels, ValueError, "target must hold classes of input, or for background their number or -1")
    positive = labels[:, None] == torch.arange(classes, device=labels.device)
    if weight is None:
        return positive, None
    with_background = torch.nn.functional.pad(weight.detach().to(compute_dtype(input)), (1, 1), value=1)
    return positive, with_background[known + 1, None]
