"""Weighted sums of bilinear samples: read each point of each query, weigh it, and add them up.

Attention and `deform_sample` differ only in where their samples lie. Under MMCV's `strict` rule a sample counts only if
it is finite and lies past -1. Any other reads 0 and has no slope.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tritonops_reference.common.sums import add_rows, for_summing
from tritonops_reference.common.types import Array

CHUNK_VALUES = 2**18  # samples times channels that are worked on at once
MAX_SIDE = 2**24
SPREAD_SAMPLES = 2**16  # samples whose gradients are added to the cells at once

Index = tuple[int, slice]  # an image, and some of its queries


@dataclass(frozen=True)
class Sampling:
    """One call. A sample lies at `anchor + place * unit`, as (x, y) in cells from its map's corner."""

    value: Array  # [images, cells, heads, channels]
    shapes: Array
    starts: Array
    places: Array  # [images, queries, heads, levels, points, 2]
    weights: Array  # [images, queries, heads, levels, points]
    frame: Callable[[Index], tuple[Array | None, Array]]  # the anchors, if any, and the units, in float64
    dtype: np.dtype
    softmax: bool = False  # the weights are logits
    strict: bool = False


@dataclass(frozen=True)
class Samples:
    """Those of some queries of one image. Arrays end in [queries, heads, levels, points].

    Before that come 2 x 2 cells, or (x, y): NumPy is slow over a short last axis.
    """

    index: Index
    cell: Array  # a row of `_cells`: the last, which is zero, if off the map
    on_map: Array
    fraction: Array  # the way from the first cell to the last
    weight: Array
    unit: Array  # as `frame` gave it
    fits: Array  # the level is within `value`
    finite: Array

    def weighted_shares(self, weight: Array) -> Array:
        x_share, y_share = np.stack([1 - self.fraction, self.fraction], 1)
        return y_share[:, None] * x_share * weight


@np.errstate(all="ignore")
def weighted_sums(call: Sampling) -> Array:
    """[images, queries, heads * channels]."""
    images, queries, heads = call.weights.shape[:3]
    out = np.zeros((images, queries, heads * call.value.shape[3]), call.dtype)
    for image in range(images if out.size and call.weights.size else 0):
        cells = _cells(call.value[image], call.dtype)
        for samples in _chunks(call, image):
            weight = np.where(samples.finite, samples.weight, 0 if call.strict else np.nan)
            weight = np.where(samples.fits, weight, np.nan)
            factor, cell = (
                np.moveaxis(array, (0, 1), (2, 3)).reshape(len(weight), heads, -1)
                for array in (samples.weighted_shares(weight), samples.cell)
            )
            out[samples.index] = (for_summing(factor)[:, :, None] @ cells.take(cell, 0)).reshape(len(weight), -1)
    return out


@np.errstate(all="ignore")
def gradients(
    grad: Array, call: Sampling, of_value: bool, of_places: bool, of_weights: bool,
    take_pull: Callable[[Index, Array, Array], None] | None = None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Those that aren't wanted have no elements. `take_pull` is given the positions' gradient, and where it holds."""
    value, dtype = call.value, call.dtype
    value_grad, place_grad, weight_grad = (
        np.zeros(array.shape if wanted else 0, dtype)
        for array, wanted in ((value, of_value), (call.places, of_places), (call.weights, of_weights))
    )
    for image in range(len(value) if value.size and call.weights.size else 0):
        cells, waiting = _cells(value[image], dtype), []
        upstream = grad[image].astype(dtype).reshape(-1, *value.shape[2:])
        for samples in _chunks(call, image):
            here, weight = samples.index, samples.weight
            if of_value:
                waiting.append(_corner_terms(samples))
                if len(waiting) * weight.size >= SPREAD_SAMPLES or here[1].stop >= len(upstream):
                    targets, factors, sources = map(np.concatenate, zip(*waiting, strict=True))
                    table, rows = (array.reshape(-1, value.shape[3]) for array in (value_grad[image], upstream))
                    add_rows(table, targets, factors, rows, sources)
                    waiting.clear()
            if not (of_places or of_weights or take_pull):
                continue
            plain, x_slope, y_slope = _slopes(samples, cells, upstream[here[1]])
            pull = np.stack([x_slope, y_slope], -1) * weight[..., None]
            valid = (samples.fits & samples.finite)[..., None]
            if of_places:
                place_grad[here] = np.where(valid, pull * samples.unit, 0)
            if take_pull:
                take_pull(here, pull, valid)
            if of_weights and call.softmax:
                weight_grad[here] = weight * (plain - (weight * plain).sum((2, 3), np.float64, keepdims=True))
            elif of_weights:
                weight_grad[here] = plain
    return value_grad, place_grad, weight_grad


def _cells(maps: Array, dtype: np.dtype) -> Array:
    """[cells * heads + 1, channels] from one image's maps. The last row is zero."""
    channels = maps.shape[-1]
    return np.concatenate([maps.reshape(-1, channels), np.zeros((1, channels), dtype)], dtype=dtype)


def _chunks(call: Sampling, image: int) -> Iterator[Samples]:
    """The samples of one image, some queries at a time."""
    _, cells, heads, channels = call.value.shape
    shapes, starts = call.shapes.astype(np.int64), call.starts.astype(np.int64)
    fits = ((shapes >= 0) & (shapes <= MAX_SIDE)).all(1) & (starts >= 0) & (starts <= cells - shapes.prod(1))
    per_query = call.weights.shape[2:]
    height, width, start = (
        np.broadcast_to(a[:, None], per_query).copy() for a in np.where(fits, [*shapes.T, starts], 0)
    )
    sides, first_row = np.stack([width, height])[:, None], start * heads + np.arange(heads)[:, None, None]
    step = max(CHUNK_VALUES // (call.weights[0, 0].size * (channels + 8)), 1)  # a sample's indices weigh 8 channels

    def by_axis(pairs: Array) -> Array:
        """(x, y) first, and a value for each of a query's samples."""
        spread = np.broadcast_to(pairs, np.broadcast_shapes(pairs.shape, (1, *per_query, 2)))
        return np.moveaxis(spread, -1, 0).astype(np.float64, order="C")

    for first in range(0, call.weights.shape[1], step):
        index = image, slice(first, first + step)
        (anchor, unit), weight = call.frame(index), call.weights[index].astype(call.dtype)
        places, scale, origin = by_axis(call.places[index]), by_axis(unit), None if anchor is None else by_axis(anchor)
        finite = np.isfinite(places) & np.isfinite(scale)
        finite = finite if origin is None else finite & np.isfinite(origin)
        below, fraction = _split(places * scale, 0) if origin is None else _split(origin, places * scale)
        fraction = fraction.astype(call.dtype)
        near = (below >= -1) & (below < sides)
        if call.strict:
            near &= (below >= 0) | (fraction > 0)
        column, row = below = np.where(near, below, -2).astype(np.int64)
        x_on_map, y_on_map = np.stack([below >= 0, near & (below < sides - 1)], 1)
        on_map, corner = y_on_map[:, None] & x_on_map, (row * width + column) * heads + first_row
        upper = np.stack([corner, corner + heads])
        yield Samples(
            index, np.where(on_map, np.stack([upper, upper + width * heads]), cells * heads), on_map,
            np.where(near, fraction, 0), _softmax(weight) if call.softmax else weight, unit, fits[:, None],
            finite[0] & finite[1],
        )  # fmt: skip


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max((2, 3), keepdims=True))
    return powers / powers.sum((2, 3), np.float64, keepdims=True).astype(logits.dtype)


def _split(position: Array, shift: Array | float) -> tuple[Array, Array]:
    """The cell whose centre comes before a shifted position, and the way from there.

    Whole cells are taken out first, so that rounding doesn't lose a tiny shift from a centre, where the slope jumps.
    """
    whole = np.maximum(np.floor(position), -1)
    rest = position - (whole + 0.5) + shift
    carry = np.floor(rest)
    return whole + carry, rest - carry


def _corner_terms(samples: Samples) -> tuple[Array, Array, Array]:
    """For each corner that has weight: its cell, that weight, and its query and head as a row of the image's output."""
    factor, (queries, heads) = samples.weighted_shares(samples.weight), samples.weight.shape[:2]
    used = samples.on_map & (factor != 0)
    rows = np.repeat(samples.index[1].start * heads + np.arange(queries * heads), samples.weight[0, 0].size)
    return samples.cell[used], factor[used], np.tile(rows, 4)[used.ravel()]


def _slopes(samples: Samples, cells: Array, upstream: Array) -> list[Array]:
    """`upstream` times each sample's value, and times that value's slopes along x and y, summed over the channels.

    Cells are subtracted first, or a nearly flat map would leave only rounding. On a cell's centre the slope is that
    towards the next higher cell.
    """
    corners = cells.take(samples.cell, 0)
    corners[:, 1] -= corners[:, 0]
    corners[1] -= corners[0]
    sums = corners.reshape(4, *upstream.shape[:2], -1, upstream.shape[2]) @ for_summing(upstream)[..., None]
    upper_left, upper_step, left_step, twist = sums.reshape(4, *samples.weight.shape)
    (right, down), touches = samples.fraction, samples.on_map.any((0, 1))
    y_step = left_step + right * twist
    terms = upper_left + right * upper_step + down * y_step, upper_step + down * twist, y_step
    return [np.where(touches, term, 0) for term in terms]
