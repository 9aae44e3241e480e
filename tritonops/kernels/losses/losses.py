"""Fused losses. A sum is taken in each program and then over the programs, in a fixed order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._loading import Boxes, load_boxes
from tritonops.kernels.boxes._pairs import overlap, overlap_gradient
from tritonops.kernels.common.arithmetic import cdiv, log1p, rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Matrix

PAIRS = tl.constexpr(128)


class _Focal(NamedTuple):
    logit: Any
    target: Any
    yes: Any  # the probability, and one less it; neither is found by subtracting the other
    no: Any
    entropy: Any
    miss: Any  # 1 - p_t
    focus: Any  # miss ** gamma
    weight: Any


@triton.jit
def _times(factor, unbounded) -> tl.tensor:
    """Their product, which is 0 if `factor` is, even for an infinite logit."""
    return tl.where(factor == 0, 0, factor * unbounded)


@triton.jit
def _focal_terms(inputs, targets, index, count, alpha, gamma, DTYPE: tl.constexpr) -> _Focal:
    logit = tl.load(inputs + index, index < count, 0).to(DTYPE)
    target = tl.load(targets + index, index < count, 0).to(DTYPE)
    odds = tl.exp(-tl.abs(logit))
    likely = 1 / (1 + odds)
    yes, no = tl.where(logit > 0, likely, odds * likely), tl.where(logit > 0, odds * likely, likely)
    entropy = log1p(odds) + _times(tl.where(logit > 0, 1 - target, -target), logit)
    miss = yes * (1 - target) + no * target
    power, balance = rounded(gamma, logit.dtype), rounded(alpha, logit.dtype)
    if power == 2:
        focus = miss * miss
    elif power == 0:
        focus = tl.full(miss.shape, 1, DTYPE)
    else:
        focus = tl.exp(power * tl.log(miss))
    weight = tl.where(balance < 0, 1, balance) * target + tl.where(balance < 0, 1, 1 - balance) * (1 - target)
    return _Focal(logit, target, yes, no, entropy, miss, focus, weight)


@triton.jit
def _store_losses(out, index, count, losses, summed) -> None:
    if summed != 0:
        tl.store(out + tl.program_id(0), tl.sum(tl.where(index < count, losses, 0)))
    else:
        tl.store(out + index, losses, index < count)


@triton.jit
def _load_upstream(grad, index, count, summed) -> tl.tensor:
    if summed != 0:
        upstream = tl.load(grad) + tl.zeros(index.shape, grad.dtype.element_ty)
    else:
        upstream = tl.load(grad + index, index < count, 0)
    return upstream


# Where `count` is a multiple of 16, the loads are vectors.
@kernel(fusion=True, aligned=["count"])
def _focal_kernel(
    inputs, targets, out, count, summed, alpha: tl.float64, gamma: tl.float64, LOGITS: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * LOGITS + tl.arange(0, LOGITS)
    terms = _focal_terms(inputs, targets, index, count, alpha, gamma, out.dtype.element_ty)
    _store_losses(out, index, count, terms.weight * terms.entropy * terms.focus, summed)


@kernel(fusion=True, aligned=["count"])
def _focal_backward_kernel(
    grad, inputs, targets, result, count, summed, alpha: tl.float64, gamma: tl.float64,
    OF_TARGETS: tl.constexpr, LOGITS: tl.constexpr,
) -> None:  # fmt: skip
    """The slope of `focus` is written as `gamma * focus / miss`, with the division done where it stays bounded."""
    index = tl.program_id(0).to(tl.int64) * LOGITS + tl.arange(0, LOGITS)
    t = _focal_terms(inputs, targets, index, count, alpha, gamma, grad.dtype.element_ty)
    power, balance = rounded(gamma, t.logit.dtype), rounded(alpha, t.logit.dtype)
    if OF_TARGETS:
        focusing = _times(power * (t.no - t.yes), tl.where(t.miss == 0, 1, t.entropy / t.miss))
        slope = t.weight * (focusing - t.logit) + _times(tl.where(balance < 0, 0, 2 * balance - 1), t.entropy)
    else:
        relative = tl.where(t.miss == 0, 0, t.yes * t.no / t.miss) * (1 - 2 * t.target)
        slope = t.weight * (t.yes * (1 - t.target) - t.no * t.target + _times(power * relative, t.entropy))
    tl.store(result + index, _load_upstream(grad, index, count, summed) * _times(t.focus, slope), index < count)


@triton.jit
def _load(boxes, index, count, DTYPE: tl.constexpr) -> Boxes:
    return load_boxes(boxes.data + tl.minimum(index, count - 1) * boxes.row_stride, boxes.column_stride, "xyxy", DTYPE)


@kernel()
def _box_loss_kernel(first, second, out, count, summed, eps: tl.float64, MEASURE: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    a, b = _load(first, index, count, out.dtype.element_ty), _load(second, index, count, out.dtype.element_ty)
    _store_losses(out, index, count, 1 - overlap(a, b, rounded(eps, a.x1.dtype), MEASURE, True), summed)


@kernel()
def _box_loss_backward_kernel(
    first, second, grad, result, count, summed, eps: tl.float64, MEASURE: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    a, b = _load(first, index, count, grad.dtype.element_ty), _load(second, index, count, grad.dtype.element_ty)
    slopes = overlap_gradient(
        a, b, -_load_upstream(grad, index, count, summed), rounded(eps, a.x1.dtype), MEASURE, True
    )
    for i in tl.static_range(4):
        tl.store(result + 4 * index + i, slopes[i], index < count)


def focal_loss(inputs: Tensor, targets: Tensor, alpha: float, gamma: float, summed: bool) -> Tensor:
    count, block = inputs.numel(), tuning().sigmoid_focal_loss_logits
    programs = cdiv(count, block)
    out = _empty_losses(inputs, inputs.shape, programs, summed, compute_dtype(inputs, targets))
    if count:
        _focal_kernel.launch(
            (programs,), inputs.contiguous(), targets.contiguous(), out, count, int(summed), alpha, gamma, block
        )
    return out.sum() if summed and programs != 1 else out


def focal_loss_backward(
    grad: Tensor, inputs: Tensor, targets: Tensor, alpha: float, gamma: float, of_targets: bool
) -> Tensor:
    inputs, targets, block = inputs.contiguous(), targets.contiguous(), tuning().sigmoid_focal_loss_logits
    result = torch.empty_like(targets if of_targets else inputs, memory_format=torch.contiguous_format)
    if count := inputs.numel():
        _focal_backward_kernel.launch(
            (cdiv(count, block),), grad.contiguous(), inputs, targets, result, count, int(grad.dim() == 0),
            alpha, gamma, of_targets, block,
        )  # fmt: skip
    return result


def box_loss(boxes1: Tensor, boxes2: Tensor, measure: str, eps: float, summed: bool) -> Tensor:
    count = boxes1.numel() // 4
    programs = cdiv(count, PAIRS.value)
    out = _empty_losses(boxes1, boxes1.shape[:-1], programs, summed, compute_dtype(boxes1, boxes2))
    if count:
        _box_loss_kernel.launch((programs,), _rows(boxes1), _rows(boxes2), out, count, int(summed), eps, measure)
    return out.sum() if summed and programs != 1 else out


def box_loss_backward(grad: Tensor, boxes: Tensor, others: Tensor, measure: str, eps: float) -> Tensor:
    result = boxes.new_empty(*boxes.shape)
    if count := boxes.numel() // 4:
        _box_loss_backward_kernel.launch(
            (cdiv(count, PAIRS.value),), _rows(boxes), _rows(others), grad.contiguous(), result, count,
            int(grad.dim() == 0), eps, measure,
        )  # fmt: skip
    return result


def _empty_losses(like: Tensor, shape: Sequence[int], programs: int, summed: bool, dtype: torch.dtype) -> Tensor:
    """For every loss, or for each program's sum. That of a lone program is already the result."""
    if summed:
        return like.new_empty(() if programs == 1 else programs, dtype=dtype)
    return like.new_empty(shape, dtype=dtype)


def _rows(boxes: Tensor) -> Matrix:
    rows = boxes if boxes.dim() == 2 else boxes.reshape(-1, 4)
    return Matrix(rows, *rows.stride())
