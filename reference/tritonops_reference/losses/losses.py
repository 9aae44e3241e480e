"""The focal loss, and the losses of one less an IoU."""

from collections.abc import Callable

import numpy as np

from tritonops_reference.boxes.overlap import Boxes, overlap, overlap_slopes, weighted
from tritonops_reference.common.types import Array, compute_type

BLOCK = 1 << 14  # a block's temporaries stay in the processor's cache


def focal_loss(inputs: Array, targets: Array, alpha: float, gamma: float, summed: bool) -> Array:
    def loss(logit: Array, target: Array) -> Array:
        _, _, entropy, miss = _terms(logit, target)
        return _balance(target, alpha) * entropy * miss**gamma

    return _reduced(_in_blocks(loss, inputs, targets), summed)


def focal_loss_backward(
    grad: Array, inputs: Array, targets: Array, alpha: float, gamma: float, of_targets: bool
) -> Array:
    def slope(logit: Array, target: Array) -> Array:
        yes, no, entropy, miss = _terms(logit, target)
        # The loss is weight * entropy * miss ** gamma. Its last factor's slope is taken relative to that factor.
        if of_targets:
            by_weight = _product(2 * alpha - 1 if alpha >= 0 else 0, entropy)
            by_rest = _product(gamma * (no - yes), np.where(miss == 0, 1, entropy / miss)) - logit
            return _product(miss**gamma, by_weight + _balance(target, alpha) * by_rest)
        relative = np.divide(yes * no, miss, out=np.zeros_like(miss), where=miss != 0) * (1 - 2 * target)
        by_rest = yes * (1 - target) - no * target + _product(gamma * relative, entropy)
        return _product(miss**gamma, _balance(target, alpha) * by_rest)

    with np.errstate(all="ignore"):
        return np.asarray(grad * _in_blocks(slope, inputs, targets))


def _terms(logit: Array, target: Array) -> tuple[Array, Array, Array, Array]:
    """The probabilities of 1 and 0, the cross-entropy, and the probability of missing the target."""
    odds, against = np.exp(logit), np.exp(-logit)
    yes, no = 1 / (1 + against), 1 / (1 + odds)
    entropy = _product((logit > 0) - target, logit) + np.log1p(np.minimum(odds, against))
    return yes, no, entropy, yes * (1 - target) + no * target


def _balance(target: Array, alpha: float) -> Array | int:
    return alpha * target + (1 - alpha) * (1 - target) if alpha >= 0 else 1


def _product(factor: Array | float, unbounded: Array) -> Array:
    """0 where `factor` is, which is the limit as a logit goes to infinity."""
    product = factor * unbounded
    return np.where(factor == 0, 0, product) if np.isnan(product).any() else product


@np.errstate(all="ignore")
def _in_blocks(function: Callable[[Array, Array], Array], inputs: Array, targets: Array) -> Array:
    result = np.empty(inputs.shape, compute_type(inputs, targets))
    flat, *sources = (array.reshape(-1) for array in (result, inputs, targets))
    for start in range(0, result.size, BLOCK):
        flat[start : start + BLOCK] = function(*(x[start : start + BLOCK].astype(result.dtype) for x in sources))
    return result


@np.errstate(all="ignore")
def box_loss(boxes1: Array, boxes2: Array, measure: str, eps: float, summed: bool) -> Array:
    return _reduced((1 - overlap(*_pair(boxes1, boxes2), measure, eps, pad=eps)).reshape(boxes1.shape[:-1]), summed)


@np.errstate(all="ignore")
def box_loss_backward(grad: Array, boxes: Array, others: Array, measure: str, eps: float) -> Array:
    slopes = np.concatenate(overlap_slopes(*_pair(boxes, others), measure, eps, pad=eps))
    return weighted(slopes, -grad.reshape(-1)).T.reshape(boxes.shape)


def _pair(first: Array, second: Array) -> tuple[Boxes, Boxes]:
    a, b = (boxes.reshape(-1, 4).T.astype(compute_type(first, second), order="C") for boxes in (first, second))
    return Boxes(a[:2], a[2:], a[2:] - a[:2]), Boxes(b[:2], b[2:], b[2:] - b[:2])


@np.errstate(all="ignore")
def _reduced(losses: Array, summed: bool) -> Array:
    return np.asarray(losses.sum(dtype=np.float64), losses.dtype) if summed else losses
