"""One axis of a position-sensitive bin: the cells it reads, called taps, and their weights.

Every rule is separable, so a bin is two axes. An axis is `(origin, pitch, grid, skipped, points, share, errors)`:
it has `points` points, each weighing `share`. Under the rules of whole cells, they are the cells from `origin` on and
each is one tap. Under the others they are samples `skipped`, `skipped + 1`, ... of `grid`, and each has two taps.
`errors` has what rounding took from `origin` and `pitch`, and whether that is to be given back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import all_finite, divide, triton_dtype
from tritonops.kernels.common.exact import NEAR, at_least, cell_and_fraction, minus, multiple, over, plus, times
from tritonops.kernels.common.views import Maps
from tritonops.kernels.roi._bins import cell_range, round_half_away
from tritonops.kernels.roi._rois import load_roi, scaling_error
from tritonops.kernels.roi._tile_plan import cells_between


@dataclass(frozen=True)
class Rule:
    """How an operator places its bins, and reads them."""

    scales_first: bool  # corners are scaled to the map as they come; else they are first rounded to the image's pixels
    sampled: bool  # a bin is the mean of bilinear samples; else of whole cells
    centred: bool = False  # samples lie at the centres of a bin's parts, and count as 0 off the map; else at the starts


RULES = {
    "ps_roi_pool": Rule(scales_first=True, sampled=False),
    "psroi_pooling": Rule(scales_first=False, sampled=False),
    "ps_roi_align": Rule(scales_first=True, sampled=True, centred=True),
    "deformable": Rule(scales_first=False, sampled=True),
}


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
    height, width, rows, columns, samples = sizes.height, sizes.width, sizes.rows, sizes.columns, sizes.samples
    scale = factor[0] if RULE.scales_first else 1
    image, x1, y1, x2, y2, valid, fill = load_roi(rois, roi, sizes.images, scale, DTYPE)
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
def reach_of(roi, rois, sizes, factor, shift, RULE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """As `write_plan` takes it, for bins that move by at most `shift` times their RoI's side."""
    scale = factor[0] if RULE.scales_first else 1
    image, x1, y1, x2, y2, valid, _fill = load_roi(rois, roi, sizes.images, scale, factor[0].dtype)
    rows = _cells_near(y1, y2, shift, sizes.height, factor, RULE)
    columns = _cells_near(x1, x2, shift, sizes.width, factor, RULE)
    return tl.where(valid, image, -1), rows[0], rows[1], columns[0], columns[1]


@triton.jit
def _cells_near(low, high, shift, size, factor, RULE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    extent = _extent((low, tl.zeros_like(low)), (high, tl.zeros_like(low)), factor, RULE)
    start, length = extent[0][0], extent[1][0]
    margin = tl.abs(length) * shift + 1e-5 * (tl.abs(start) + tl.abs(length) * (1 + shift) + 1)
    first, last = start + tl.minimum(length, 0) - margin, start + tl.maximum(length, 0) + margin
    known = all_finite((first, last))
    return cells_between(tl.where(known, first, 0), tl.where(known, last, size), size)


@triton.jit
def bins_of(section, sections, bins) -> tuple[tl.tensor, ...]:
    """The first, and the number, of the bins i with `i * sections // bins == section`."""
    first = (section * bins + sections - 1) // sections
    return first, ((section + 1) * bins + sections - 1) // sections - first


@triton.jit
def _axis(low, high, shift, index, bins, size, factor, samples, RULE: tl.constexpr) -> tuple[tl.tensor, ...]:
    DTYPE: tl.constexpr = low[0].dtype
    start, length = _extent(low, high, factor, RULE)
    pitch = over(length, bins.to(DTYPE))
    origin = plus(multiple(pitch, index.to(DTYPE)), start)
    near = tl.abs(start[0]) + tl.abs(length[0]) < NEAR
    if RULE.centred:
        axis = _centred_samples(origin, pitch, samples, size, near)
    elif RULE.sampled:
        axis = _leading_samples(plus(origin, times(shift, length)), pitch, samples, size, index, near)
    else:
        if RULE.scales_first:
            first, end = cell_range(start[0], pitch[0], index, tl.maximum(size - 1, 0))
        else:
            limit = size.to(DTYPE)
            first = tl.minimum(tl.maximum(tl.floor(origin[0]), 0), limit).to(tl.int32)
            end = tl.minimum(tl.maximum(tl.ceil((index + 1).to(DTYPE) * pitch[0] + start[0]), 0), limit).to(tl.int32)
        share = 1 / tl.maximum((end - first).to(DTYPE), 1)
        axis = first, pitch[0], samples.to(DTYPE), 0, end - first, share, (origin[1], pitch[1], near)
    return axis, length[0]


@triton.jit
def _extent(low, high, factor, RULE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where a RoI starts on the map, and its length, as pairs. Samples count from the centre of the first cell."""
    if not RULE.scales_first:
        start, end = multiple(factor, round_half_away(low[0])), multiple(factor, round_half_away(high[0]) + 1)
        if RULE.sampled:
            start, end = plus(start, (-0.5, 0.0)), plus(end, (-0.5, 0.0))
        length = at_least(minus(end, start), (tl.full((), 0.1, low[0].dtype), 0.0))
    elif RULE.sampled:
        start = plus(low, (-0.5, 0.0))
        length = minus(plus(high, (-0.5, 0.0)), start)
    else:
        start = round_half_away(low[0]), 0.0
        length = tl.maximum(round_half_away(high[0]) - start[0], 1), 0.0
    return start, length


@triton.jit
def _centred_samples(corner, side, samples, size, near) -> tuple[tl.tensor, ...]:
    """Adaptive samples are at least half a cell apart, so few of a huge bin's are near the map. This skips the rest."""
    origin, pitch, limit = corner[0], side[0], size.to(side[0].dtype)
    counted = tl.where(samples > 0, samples.to(pitch.dtype), tl.maximum(tl.ceil(pitch), 0))
    grid = tl.maximum(counted, 1)
    spacing = tl.maximum(divide(pitch, grid), 0.5)
    skipped = tl.where(counted > 1, tl.minimum(tl.maximum(tl.floor((-1 - origin) / spacing) - 2, 0), counted), 0)
    visited = tl.minimum(tl.minimum(tl.ceil((limit - origin) / spacing) + 2, counted) - skipped, 2 * limit + 8)
    skipped = tl.where(samples > 0, 0, skipped)
    points = tl.where(size > 0, tl.where(samples > 0, samples, tl.maximum(visited, 0).to(tl.int32)), 0)
    return origin, pitch, grid, skipped, points, 1 / grid, (corner[1], side[1], near)


@triton.jit
def _leading_samples(corner, side, samples, size, index, near) -> tuple[tl.tensor, ...]:
    """Only those on the map count towards the mean."""
    origin, grid, limit = corner[0], samples.to(side[0].dtype), size.to(side[0].dtype)
    pitch, pitch_error = over(side, grid)
    counted = tl.zeros(origin.shape, pitch.dtype)
    sample = tl.full((), 0, tl.int32)
    while sample < samples:
        position = origin + sample.to(pitch.dtype) * pitch
        counted += ((position >= -0.5) & (position <= limit - 0.5)).to(pitch.dtype)
        sample += 1
    points = tl.where(size > 0, samples, 0) + 0 * index
    return origin, pitch, grid, 0, points, 1 / tl.maximum(counted, 1), (corner[1], pitch_error, near)


@triton.jit
def _sample(axis, point, size, RULE: tl.constexpr, SLOPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The cell at or before a sample on the map, the fraction past it, and the sample's weight.

    That is 0 if it is too far off or past the last. A slope jumps at each cell, so which it takes is a decision.
    """
    origin, pitch, grid, skipped, points, share, errors = axis
    limit, start, step = size.to(pitch.dtype), (origin, errors[0]), (pitch, errors[1])
    if RULE.centred:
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
    return axis[4] * (2 if RULE.sampled else 1)


@triton.jit
def tap(axis, number, size, RULE: tl.constexpr, SLOPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tap's cell and weight, or with `SLOPE` the weight's derivative. The cell is on the map unless that is 0."""
    if RULE.sampled:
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
    if RULE.sampled:
        last = (points - 1).to(pitch.dtype)
        if RULE.centred:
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
def cell_weights(axis, wanted, cell, size, RULE: tl.constexpr) -> tl.tensor:
    """For a vector of bins: the total weight of each `wanted` one's taps on each of the cells [1, N, 1]."""
    origin, pitch, _grid, _skipped, points, share, _errors = axis
    if RULE.sampled:
        weights = tl.zeros((1, cell.shape[1], wanted.shape[0]), pitch.dtype)
        point, most = tl.full((), 0, tl.int32), tl.max(tl.where(wanted, points, 0))
        while point < most:
            below, fraction, weight = _sample(axis, point, size, RULE, False)
            weights += tl.where(
                cell == below, weight * (1 - fraction), tl.where(cell == below + 1, weight * fraction, 0)
            )
            point += 1
    else:
        weights = tl.where((cell >= origin) & (cell < origin + points), share, 0)
    return weights


def sizes_of(
    shape: Sequence[int], trans: Tensor | None, bins: Sequence[int], groups: Sequence[int], samples: int
) -> Sizes:
    images, channels, height, width = shape
    classes, parts = (1, 1) if trans is None else (trans.shape[1] // 2, trans.shape[2])
    class_depth = channels // (groups[0] * groups[1] * classes)
    return Sizes(images, height, width, bins[0], bins[1], groups[0], groups[1], classes, class_depth, parts, samples)


def offsets_of(trans: Tensor | None) -> Maps | None:
    return None if trans is None else Maps(trans, *trans.stride())


def dtype_of(data: Tensor, rois: Tensor, trans: Tensor | None) -> tl.dtype:
    return triton_dtype(data, rois) if trans is None else triton_dtype(data, rois, trans)
