"""IoU and its generalized, distance and complete variants, for all pairs of two sets of boxes.

Points and sizes are arrays whose first axis is (x, y), so one expression serves both axes.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tritonops_reference.common.types import Array, compute_type

PAIRS_PER_BLOCK = 1 << 15  # a block's temporaries stay in the processor's cache
ASPECT_SCALE = 4 / math.pi**2


class Boxes(NamedTuple):
    low: Array
    high: Array
    size: Array


def box_overlap(boxes1: Array, boxes2: Array, measure: str, fmt: str, eps: float) -> Array:
    """[..., N, 4] and [..., M, 4] to [..., N, M].

    `measure` is "iou", "generalized", "distance" or "complete", or "first" or "second" for the share of that box.
    """
    batch = np.broadcast_shapes(boxes1.shape[:-2], boxes2.shape[:-2])
    result = np.empty((*batch, boxes1.shape[-2], boxes2.shape[-2]), compute_type(boxes1, boxes2))
    with np.errstate(all="ignore"):
        for block, a, b in _blocks(boxes1, boxes2, fmt):
            _one_batch_axis(result)[block] = overlap(a, b, measure, eps)
    return result


def box_overlap_backward(grad: Array, boxes: Array, others: Array, measure: str, fmt: str, eps: float) -> Array:
    """The gradient of `boxes`, [..., N, 4], with the leading dimensions of `grad` [..., N, M]."""
    upstream = _one_batch_axis(grad)
    d_low, d_high = np.zeros((2, 2, *upstream.shape[:2]))
    with np.errstate(all="ignore"):
        for (images, rows, columns), a, b in _blocks(boxes, others, fmt):
            for total, slope in zip((d_low, d_high), overlap_slopes(a, b, measure, eps), strict=True):
                total[:, images, rows] += weighted(slope, upstream[images, rows, columns]).sum(
                    axis=-1, dtype=np.float64
                )
        if fmt == "xyxy":
            gradient = [*d_low, *d_high]
        elif fmt == "xywh":
            gradient = [*(d_low + d_high), *d_high]
        else:
            gradient = [*(d_low + d_high), *(d_high - d_low) / 2]
        return np.stack(gradient, axis=-1).reshape(*grad.shape[:-1], 4).astype(grad.dtype)


def overlap(a: Boxes, b: Boxes, measure: str, eps: float, pad: float = 0) -> Array:
    """The measure of boxes whose shapes broadcast. `pad` is added to the areas of the union and the hull."""
    intersection = _area(_common_size(a, b))
    if measure in ("first", "second"):
        return _ratio(intersection, _area((a if measure == "first" else b).size))
    union = _area(a.size) + _area(b.size) - intersection + pad
    iou = _ratio(intersection, union)
    if measure == "iou":
        return iou
    hull = _hull_size(a, b)
    if measure == "generalized":
        return iou - _ratio(_area(hull) + pad - union, _area(hull) + pad)
    distance_iou = iou - _ratio(_squared_length(_centre(a) - _centre(b)), _squared_length(hull) + eps)
    if measure == "distance":
        return distance_iou
    v = ASPECT_SCALE * (_aspect_angle(a) - _aspect_angle(b)) ** 2
    return distance_iou - _ratio(v, 1 - iou + v + eps) * v


def overlap_slopes(a: Boxes, b: Boxes, measure: str, eps: float, pad: float = 0) -> tuple[Array, Array]:
    """The derivatives of `overlap` by `a.low` and `a.high`. They are NaN if either box is out of range.

    A measure depends on `a` through four vectors: its size and centre, and the sizes of the intersection and the
    hull. `by_x` is the derivative by x. That of an area by its size is the size reversed, `size[::-1]`.
    """
    common = _common_size(a, b)
    one_box = {"first": a, "second": b}.get(measure)  # its area stands in for the union
    union = _area(one_box.size) if one_box else _area(a.size) + _area(b.size) - _area(common) + pad
    iou = _ratio(_area(common), union)
    by_union = -_ratio(iou, union)
    by_hull = by_centre = by_aspect = np.zeros((), iou.dtype)

    if measure == "generalized":
        hull = _hull_size(a, b)
        hull_area = _area(hull) + pad
        by_union = by_union + _ratio(1, hull_area)
        by_hull = np.where(hull > 0, -_ratio(_ratio(union, hull_area), hull_area) * hull[::-1], 0)
    if measure in ("distance", "complete"):
        hull, offset = _hull_size(a, b), _centre(a) - _centre(b)
        diagonal = _squared_length(hull) + eps
        by_centre = -2 * _ratio(offset, diagonal)
        by_hull = 2 * _ratio(_squared_length(offset), diagonal) * _ratio(hull, diagonal)
    if measure == "complete":
        turn = _aspect_angle(a) - _aspect_angle(b)
        v = ASPECT_SCALE * turn**2
        alpha = _ratio(v, 1 - iou + v + eps)  # held constant, as the measure's authors do
        angle_by_size = _ratio(np.stack([a.size[1], -a.size[0]]), _squared_length(a.size))
        by_aspect = -2 * ASPECT_SCALE * alpha * turn * angle_by_size

    by_size = (0 if measure == "second" else by_union) * a.size[::-1] + by_aspect
    by_common = np.where(common > 0, (_ratio(1, union) - (0 if one_box else by_union)) * common[::-1], 0)
    by_size = by_size + _nan_if_out_of_range(a) + _nan_if_out_of_range(b)
    # The inner of two edges moves the intersection and the outer one the hull. Equal edges do half of each.
    low_inside, high_inside = _step(a.low, b.low), _step(b.high, a.high)
    return (
        by_centre / 2 - by_size - low_inside * by_common - (1 - low_inside) * by_hull,
        by_centre / 2 + by_size + high_inside * by_common + (1 - high_inside) * by_hull,
    )


def weighted(slope: Array, upstream: Array) -> Array:
    """An unused pair gives nothing. Infinities become NaN: which of them a sum keeps would depend on its order."""
    return np.where(upstream == 0, 0, slope * np.where(np.isinf(upstream), np.nan, upstream))


def _nan_if_out_of_range(boxes: Boxes) -> Array:
    """0 for a box whose corners are finite, and so small that its areas and squared lengths can't overflow."""
    reach = np.maximum(np.abs(boxes.low), np.abs(boxes.high)).max(axis=0)
    return np.where(reach <= 2.0 ** (np.finfo(reach.dtype).maxexp // 2 - 2), np.zeros_like(reach), np.nan)


def _common_size(a: Boxes, b: Boxes) -> Array:
    return np.maximum(np.minimum(a.high, b.high) - np.maximum(a.low, b.low), 0)


def _hull_size(a: Boxes, b: Boxes) -> Array:
    return np.maximum(np.maximum(a.high, b.high) - np.minimum(a.low, b.low), 0)


def _centre(boxes: Boxes) -> Array:
    return (boxes.low + boxes.high) / 2


def _aspect_angle(boxes: Boxes) -> Array:
    """atan(width / height), and 0 for a point."""
    return np.where(boxes.size.any(axis=0), np.arctan(boxes.size[0] / boxes.size[1]), 0)


def _area(size: Array) -> Array:
    return size[0] * size[1]


def _squared_length(vector: Array) -> Array:
    return vector[0] ** 2 + vector[1] ** 2


def _ratio(part: Array | int, whole: Array) -> Array:
    """A part of nothing is 0."""
    return part / whole if whole.all() else np.where(whole == 0, 0, part / whole)


def _step(first: Array, second: Array) -> Array:
    """1 where `first` is the greater, 1/2 where they are equal, else 0."""
    return ((first > second).astype(first.dtype) + (first >= second)) / 2


def _blocks(boxes1: Array, boxes2: Array, fmt: str) -> Iterator[tuple[tuple[slice, slice, slice], Boxes, Boxes]]:
    """Cuts [images, N, M] into blocks. Yields each with its boxes, shaped [2, images, n, 1] and [2, images, 1, m]."""
    batch, dtype = np.broadcast_shapes(boxes1.shape[:-2], boxes2.shape[:-2]), compute_type(boxes1, boxes2)
    first, second = (_unpack(boxes.astype(dtype, copy=False), batch, fmt) for boxes in (boxes1, boxes2))
    cuts, room = [], PAIRS_PER_BLOCK
    for length in boxes2.shape[-2], boxes1.shape[-2], math.prod(batch):
        step = max(min(length, room), 1)
        cuts.append([slice(start, start + step) for start in range(0, length, step)])
        room //= step
    for columns, rows, images in itertools.product(*cuts):
        a = Boxes(*(part[:, images, rows, None] for part in first))
        b = Boxes(*(part[:, images, None, columns] for part in second))
        yield (images, rows, columns), a, b


def _unpack(boxes: Array, batch: tuple[int, ...], fmt: str) -> Boxes:
    """[..., N, 4] in any format to parts of shape [2, images, N]."""
    boxes = _one_batch_axis(np.broadcast_to(boxes, (*batch, *boxes.shape[-2:])))
    first, second = np.split(np.ascontiguousarray(np.moveaxis(boxes, -1, 0)), 2)
    if fmt == "xyxy":
        return Boxes(first, second, second - first)
    if fmt == "xywh":
        return Boxes(first, first + second, second)
    return Boxes(first - second / 2, first + second / 2, second)


def _one_batch_axis(matrices: Array) -> Array:
    return matrices.reshape(math.prod(matrices.shape[:-2]), *matrices.shape[-2:])
