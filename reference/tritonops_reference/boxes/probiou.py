"""ProbIoU, for all pairs or row by row. The arithmetic of one pair is in `_gaussians`."""

from collections.abc import Iterator

import numpy as np

from tritonops_reference.boxes import _gaussians
from tritonops_reference.boxes._gaussian_gradient import by_numbers, probiou_gradient
from tritonops_reference.boxes._gaussians import Gaussians, gaussians_of
from tritonops_reference.common.types import Array, compute_type

PAIRS_PER_BLOCK = 1 << 14  # their temporaries stay in the processor's cache


def probiou(boxes1: Array, boxes2: Array, eps: float) -> Array:
    """[..., N, 5] and [..., M, 5] to [..., N, M]."""
    batch, dtype = np.broadcast_shapes(boxes1.shape[:-2], boxes2.shape[:-2]), compute_type(boxes1, boxes2)
    first, second = (gaussians_of(_over(batch, boxes), dtype) for boxes in (boxes1, boxes2))
    result = np.empty((*batch, boxes1.shape[-2], boxes2.shape[-2]), dtype)
    for rows, columns, a, b in _tiles(first, second):
        result[rows][:, columns] = _gaussians.probiou(a, b, eps)
    return result


@np.errstate(all="ignore")
def probiou_backward(grad: Array, boxes: Array, others: Array, eps: float) -> Array:
    """The gradient of `boxes`, [..., N, 5], with the leading dimensions of `grad` [..., N, M]."""
    boxes, others = _over(grad.shape[:-2], boxes), _over(grad.shape[:-2], others)
    first, sums = gaussians_of(boxes, grad.dtype), np.zeros(boxes.shape)
    for rows, columns, a, b in _tiles(first, gaussians_of(others, grad.dtype)):
        sums[rows] += probiou_gradient(a, b, grad[rows][:, columns], eps).sum(axis=2, dtype=np.float64).T
    return by_numbers(np.moveaxis(sums, -1, 0), boxes, first).astype(grad.dtype)


def paired_probiou(boxes1: Array, boxes2: Array, eps: float) -> Array:
    """[..., 5] twice, which broadcast, to [...]."""
    result = np.empty(np.broadcast_shapes(boxes1.shape, boxes2.shape)[:-1], compute_type(boxes1, boxes2))
    for block, _, a, b in _partners(boxes1, boxes2, result):
        result.reshape(-1)[block] = _gaussians.probiou(a, b, eps)
    return result


def paired_probiou_backward(grad: Array, boxes: Array, others: Array, eps: float) -> Array:
    """The gradient of `boxes`, with the leading dimensions of `grad`."""
    upstream, result = grad.reshape(-1), np.empty((grad.size, 5), grad.dtype)
    for block, numbers, a, b in _partners(boxes, others, grad):
        result[block] = by_numbers(probiou_gradient(a, b, upstream[block], eps), numbers, a)
    return result.reshape(*grad.shape, 5)


def _over(batch: tuple[int, ...], boxes: Array) -> Array:
    return np.broadcast_to(boxes, (*batch, *boxes.shape[-2:]))


def _tiles(
    first: Gaussians, second: Gaussians
) -> Iterator[tuple[tuple[int | slice, ...], slice, Gaussians, Gaussians]]:
    """Each tile's matrix and rows, its columns, and its boxes of both sets, which broadcast."""
    (*batch, height), width = first.x.shape, second.x.shape[-1]
    step = max(PAIRS_PER_BLOCK // max(width, 1), 1)
    for matrix in np.ndindex(*batch):
        for top in range(0, height, step):
            for left in range(0, width, PAIRS_PER_BLOCK):
                rows, columns = (*matrix, slice(top, top + step)), slice(left, left + PAIRS_PER_BLOCK)
                yield rows, columns, first.at((*rows, None)), second.at((*matrix, columns))


def _partners(boxes1: Array, boxes2: Array, like: Array) -> Iterator[tuple[slice, Array, Gaussians, Gaussians]]:
    """Blocks of the flattened pairs, each with the first set's numbers and both sets' Gaussians."""
    first, second = (np.broadcast_to(boxes, (*like.shape, 5)).reshape(-1, 5) for boxes in (boxes1, boxes2))
    for start in range(0, len(first), PAIRS_PER_BLOCK):
        block = slice(start, start + PAIRS_PER_BLOCK)
        yield block, first[block], gaussians_of(first[block], like.dtype), gaussians_of(second[block], like.dtype)
