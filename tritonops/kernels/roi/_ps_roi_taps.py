"""One axis of a position-sensitive bin: the cells it reads, called taps, and their weights.

Every rule is separable, so a bin is two axes. An axis is `(origin, pitch, grid, skipped, points, share, errors)`:
it has `points` points, each weighing `share`. Under the rules of whole cells, they are the cells from `origin` on and
each is one tap. Under the others they are samples `skipped`, `skipped + 1`, ... of `grid`, and each has two taps.
`errors` has what rounding took from `origin` and `pitch`, and whether that is to be given back.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import all_finite, divide
from tritonops.kernels.common.exact import NEAR, at_least, cell_and_fraction, minus, multiple, over, plus, times
from tritonops.kernels.roi._bins import cell_range, round_half_away
from tritonops.kernels.roi._rois import load_roi, scaling_error


class Sizes(NamedTuple):
    images: Any
    height: Any
    width: Any
    rows: Any  # of bins
    columns: Any
    group_rows: Any
    group_columns: Any
    classes: Any  # of offsets
    class_depth: Any  # output channels of each
    parts: Any  # along a side, each with an offset
    samples: Any


@triton.jit
def load_bin(roi, offset_class, row, column, rois, trans, sizes, factor, std, RULE: tl.constexpr) -> tuple:
    """A bin, or a block of them, as `image, y_axis, x_axis, fill, y_reach, x_reach`.

    A bin that must output `fill` has no points. A reach is how far the bin moves for an offset of 1.
    `factor` and `std` are pairs.
    """
    DTYPE: tl.constexpr = factor[0].dtype
    SCALES_FIRST: tl.constexpr = RULE == "ps_roi_pool" or RULE == "ps_roi_align"
    height, width, rows, columns, samples = sizes.height, sizes.width, sizes.rows, sizes.columns, sizes.samples
    image, x1, y1, x2, y2, valid, fill = load_roi(rois, roi, sizes.images, factor[0] if SCALES_FIRST else 1, DTYPE)
    left = x1, scaling_error(rois, roi, 1, factor, valid)
    top = y1, scaling_error(rois, roi, 2, factor, valid)
    right = x2, scaling_error(rois, roi, 3, factor, valid)
    bottom = y2, scaling_error(rois, roi, 4, factor, valid)
    if trans is not None:
        offsets = trans.data + roi * trans.image_stride + 2 * offset_class * trans.channel_stride
        offsets += row.to(tl.int64) * sizes.parts // rows * trans.y_stride
        offsets += column.to(tl.int64) * sizes.parts // columns * trans.x_stride
        x_shift = multiple(std, tl.load(offsets).to(DTYPE))
        y_shift = multiple(std, tl.load(offsets + trans.channel_stride).to(DTYPE))
        finite = all_finite((x_shift[0], y_shift[0]))
        fill = tl.where(finite, fill, tl.where(valid, float("nan"), fill))
        valid = tl.where(valid, finite.to(tl.int32), 0) > 0
    else:
        x_shift = tl.zeros_like(x1), tl.zeros_like(x1)
        y_shift = x_shift
    y_axis, y_length = _axis(top, bottom, y_shift, row, rows, tl.where(valid, height, 0), factor, samples, RULE)
    x_axis, x_length = _axis(left, right, x_shift, column, columns, tl.where(valid, width, 0), factor, samples, RULE)
    return image, y_axis, x_axis, fill, y_length * std[0], x_length * std[0]


@triton.jit
def _axis(low, high, shift, index, bins, size, factor, samples, RULE: tl.constexpr) -> tuple[tl.tensor, ...]:
    DTYPE: tl.constexpr = low[0].dtype
    if RULE == "ps_roi_pool":
        first_edge = round_half_away(low[0]), 0.0
        length = tl.maximum(round_half_away(high[0]) - first_edge[0], 1), 0.0
    elif RULE == "ps_roi_align":
        first_edge = plus(low, (-0.5, 0.0))
        length = minus(plus(high, (-0.5, 0.0)), first_edge)
    else:
        first_edge, last_edge = (
            multiple(factor, round_half_away(low[0])),
            multiple(factor, round_half_away(high[0]) + 1),
        )
        if RULE == "deformable":
            first_edge, last_edge = plus(first_edge, (-0.5, 0.0)), plus(last_edge, (-0.5, 0.0))
        length = at_least(minus(last_edge, first_edge), (tl.full((), 0.1, DTYPE), 0.0))
    start = first_edge[0]
    pitch, pitch_error = over(length, bins.to(DTYPE))
    origin, origin_error = plus(multiple((pitch, pitch_error), index.to(DTYPE)), first_edge)
    limit = size.to(DTYPE)
    grid, skipped = samples.to(DTYPE), 0

    if RULE == "ps_roi_pool":
        origin, end_cell = cell_range(start, pitch, index, tl.maximum(size - 1, 0))
        points = end_cell - origin
        counted = points.to(DTYPE)
    elif RULE == "psroi_pooling":
        end = tl.minimum(tl.maximum(tl.ceil((index + 1).to(DTYPE) * pitch + start), 0), limit)
        origin = tl.minimum(tl.maximum(tl.floor(origin), 0), limit).to(tl.int32)
        points = end.to(tl.int32) - origin
        counted = points.to(DTYPE)
    elif RULE == "ps_roi_align":
        # Adaptive samples are at least half a cell apart, so few of a huge bin's are near the map. Skip the rest.
        counted = tl.where(samples > 0, grid, tl.maximum(tl.ceil(pitch), 0))
        grid = tl.maximum(counted, 1)
        spacing = tl.maximum(divide(pitch, grid), 0.5)
        skipped = tl.where(counted > 1, tl.minimum(tl.maximum(tl.floor((-1 - origin) / spacing) - 2, 0), counted), 0)
        near = tl.minimum(tl.minimum(tl.ceil((limit - origin) / spacing) + 2, counted) - skipped, 2 * limit + 8)
        skipped = tl.where(samples > 0, 0, skipped)
        points = tl.where(size > 0, tl.where(samples > 0, samples, tl.maximum(near, 0).to(tl.int32)), 0)
    else:
        origin, origin_error = plus((origin, origin_error), times(shift, length))
        pitch, pitch_error = over((pitch, pitch_error), grid)
        points = tl.where(size > 0, samples, 0) + 0 * index
        counted = tl.zeros(origin.shape, DTYPE)
        sample = tl.full((), 0, tl.int32)
        while sample < samples:
            position = origin + sample.to(DTYPE) * pitch
            counted += ((position >= -0.5) & (position <= limit - 0.5)).to(DTYPE)
            sample += 1
    errors = origin_error, pitch_error, tl.abs(start) + tl.abs(length[0]) < NEAR
    return (origin, pitch, grid, skipped, points, 1 / tl.maximum(counted, 1), errors), length[0]


@triton.jit
def _sample(axis, point, size, RULE: tl.constexpr, SLOPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The cell at or before a sample on the map, the fraction past it, and the sample's weight.

    That is 0 if it is too far off or past the last. A slope jumps at each cell, so which it takes is a decision.
    """
    origin, pitch, grid, skipped, points, share, errors = axis
    limit, start, step = size.to(pitch.dtype), (origin, errors[0]), (pitch, errors[1])
    if RULE == "ps_roi_align":
        position, error = plus(start, over(multiple(step, skipped + point.to(pitch.dtype) + 0.5), grid))
        counts = (position >= -1) & (position <= limit) & (point < points)
    else:
        position, error = plus(start, multiple(step, point.to(pitch.dtype)))
        counts = (position >= -0.5) & (position <= limit - 0.5) & (point < points)
    position = tl.where(counts, position, 0)
    if SLOPE:
        position = tl.maximum(tl.minimum(position, limit - 1), 0)
        cell, fraction = position.to(tl.int32), position - tl.floor(position)
    else:
        cell, fraction = cell_and_fraction(position, tl.where(counts, tl.where(errors[2], error, 0), 0), limit)
    return cell, fraction, tl.where(counts, share, 0)


@triton.jit
def tap_count(axis, RULE: tl.constexpr) -> tl.tensor:
    return axis[4] * (2 if RULE == "ps_roi_align" or RULE == "deformable" else 1)


@triton.jit
def tap(axis, number, size, RULE: tl.constexpr, SLOPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tap's cell and weight, or with `SLOPE` the weight's derivative. The cell is on the map unless that is 0."""
    if RULE == "ps_roi_align" or RULE == "deformable":
        below, fraction, weight = _sample(axis, number // 2, size, RULE, SLOPE)
        if SLOPE:
            weight = tl.where(fraction > 0, weight, 0) * (2 * (number % 2) - 1)
        else:
            weight *= tl.where(number % 2 + 0 * axis[4] == 1, fraction, 1 - fraction)
        cell = below + number % 2
    else:
        cell, weight = axis[0] + number, tl.where(number < axis[4], axis[5], 0)
    return cell, weight


@triton.jit
def may_reach(axis, first_cell, end_cell, RULE: tl.constexpr) -> tl.tensor:
    """True if any tap is among the cells [first_cell, end_cell), and seldom otherwise."""
    origin, pitch, grid, skipped, points, _share, errors = axis
    if RULE == "ps_roi_align" or RULE == "deformable":
        last = (points - 1).to(pitch.dtype)
        if RULE == "ps_roi_align":
            one, other = divide((skipped + 0.5) * pitch, grid), divide((skipped + last + 0.5) * pitch, grid)
        else:
            one, other = 0 * last, last * pitch
        slack = 1e-6 * (tl.abs(origin) + tl.abs(other)) + 2 * tl.abs(errors[0])  # more than rounding moves a sample
        slack = tl.where(errors[2], slack, 0)
        near = origin + tl.maximum(one, other) + slack >= first_cell - 1
        near &= origin + tl.minimum(one, other) - slack <= end_cell
    else:
        near = (origin + points > first_cell) & (origin < end_cell)
    return near & (points > 0)


@triton.jit
def cell_weights(axis, cell, size, RULE: tl.constexpr) -> tl.tensor:
    """The total weight of one bin's taps on each of a block of cells."""
    origin, pitch, _grid, _skipped, points, share, _errors = axis
    if RULE == "ps_roi_align" or RULE == "deformable":
        weights = tl.zeros(cell.shape, pitch.dtype)
        point = tl.full((), 0, tl.int32)
        while point < points:
            below, fraction, weight = _sample(axis, point, size, RULE, False)
            weights += weight * tl.where(cell == below, 1 - fraction, tl.where(cell == below + 1, fraction, 0))
            point += 1
    else:
        weights = tl.where((cell >= origin) & (cell < origin + points), share, 0)
    return weights
