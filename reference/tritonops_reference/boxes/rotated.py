"""The overlap of rotated boxes, for all pairs or row by row. The geometry is in `_rectangles`.

`over` names what the intersection is divided by: the "union", or the area of the "first" or "second" box.
"""

import math
from collections.abc import Iterator

import numpy as np

from tritonops_reference.boxes._rectangles import (
    ANGLE_SIGNS,
    IN_DEGREES,
    PAIRS_PER_BLOCK,
    Rectangles,
    meeting_pairs,
    overlap,
    overlap_gradient,
    rectangles_of,
    turned,
)
from tritonops_reference.common.types import Array, compute_type


def rotated_overlap(boxes1: Array, boxes2: Array, over: str, fmt: str) -> Array:
    """[..., N, K] and [..., M, K] to [..., N, M]."""
    batch, dtype = np.broadcast_shapes(boxes1.shape[:-2], boxes2.shape[:-2]), compute_type(boxes1, boxes2)
    rows, columns = boxes1.shape[-2], boxes2.shape[-2]
    a, b = (rectangles_of(_flattened(boxes, batch), fmt, dtype) for boxes in (boxes1, boxes2))
    result = np.zeros((*batch, rows, columns), dtype)
    for row, column in meeting_pairs(a, b, math.prod(batch)):
        result.reshape(-1, columns)[row, column] = overlap(a.take(row), b.take(row // rows * columns + column), over)
    return result


@np.errstate(all="ignore")
def rotated_overlap_backward(grad: Array, boxes: Array, others: Array, over: str, fmt: str) -> Array:
    """The gradient of `boxes`, [..., N, K], with the leading dimensions of `grad` [..., N, M]."""
    batch, (rows, columns), shape = grad.shape[:-2], grad.shape[-2:], (*grad.shape[:-1], boxes.shape[-1])
    if not grad.size:
        return np.zeros(shape, grad.dtype)
    boxes, upstream = _flattened(boxes, batch), grad.reshape(-1, rows, columns)
    a, b = rectangles_of(boxes, fmt, grad.dtype), rectangles_of(_flattened(others, batch), fmt, grad.dtype)
    sums = np.zeros((5, len(boxes)))
    for row, column in meeting_pairs(a, b, len(upstream)):
        image = row // rows
        terms = overlap_gradient(
            a.take(row), b.take(image * columns + column), upstream[image, row % rows, column], over
        )
        owners, starts = np.unique(row, return_index=True)
        sums[:, owners] += np.add.reduceat(terms, starts, axis=1, dtype=np.float64)
    return _in_format(sums, boxes, a, fmt).astype(grad.dtype).reshape(shape)


def paired_rotated_overlap(boxes1: Array, boxes2: Array, over: str, fmt: str) -> Array:
    """[B, N, K] twice to [B, N]."""
    result = np.empty(boxes1.shape[:-1], compute_type(boxes1, boxes2))
    for block, _, a, b in _partners(boxes1, boxes2, fmt):
        result.reshape(-1)[block] = overlap(a, b, over)
    return result


@np.errstate(all="ignore")
def paired_rotated_overlap_backward(grad: Array, boxes: Array, others: Array, over: str, fmt: str) -> Array:
    """The gradient of `boxes`, [B, N, K]."""
    upstream, result = grad.reshape(-1), np.empty((grad.size, boxes.shape[-1]), grad.dtype)
    for block, numbers, a, b in _partners(boxes, others, fmt):
        result[block] = _in_format(overlap_gradient(a, b, upstream[block], over), numbers, a, fmt)
    return result.reshape(boxes.shape)


def _flattened(boxes: Array, batch: tuple[int, ...] | None = None) -> Array:
    """[..., N, K], broadcast to `batch`, as one list of boxes."""
    if batch is not None:
        boxes = np.broadcast_to(boxes, (*batch, *boxes.shape[-2:]))
    return boxes.reshape(-1, boxes.shape[-1])


def _partners(boxes1: Array, boxes2: Array, fmt: str) -> Iterator[tuple[slice, Array, Rectangles, Rectangles]]:
    """Blocks of the flattened rows, each with the first set's numbers and both sets' rectangles."""
    dtype = compute_type(boxes1, boxes2)
    first, second = _flattened(boxes1), _flattened(boxes2)
    for start in range(0, len(first), PAIRS_PER_BLOCK):
        block = slice(start, start + PAIRS_PER_BLOCK)
        yield block, first[block], rectangles_of(first[block], fmt, dtype), rectangles_of(second[block], fmt, dtype)


def _in_format(gradient: Array, boxes: Array, rectangles: Rectangles, fmt: str) -> Array:
    """The chain rule, from what `overlap_gradient` gives to the [N, K] numbers of `boxes`."""
    by_move, by_size, by_turn = gradient[:2], gradient[2:4], gradient[4]
    axis, half = rectangles.axis, rectangles.half
    by_point = turned(by_move, axis)
    if fmt in ("xywhr", "xyxyxyxy"):  # the box grows from a corner and turns about it, which moves its centre
        by_size, by_turn = by_size + by_move / 2, by_turn + half[0] * by_move[1] - half[1] * by_move[0]
    if fmt != "xyxyxyxy":
        by_angle = by_turn * ANGLE_SIGNS[fmt] * (math.pi / 180 if fmt in IN_DEGREES else 1)
        return np.stack([*by_point, *by_size, by_angle], axis=1)
    per_width, per_height = np.where(half == 0, 0, 0.5 / half)
    by_top = turned(np.stack([by_size[0], by_turn * per_width]), axis)
    by_right = by_size[1] * per_height * (boxes[:, 4:6].astype(np.float64) - boxes[:, 2:4]).T
    return np.concatenate([by_point - by_top, by_top - by_right, by_right, np.zeros_like(by_right)]).T
