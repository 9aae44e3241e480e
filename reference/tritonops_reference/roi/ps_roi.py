"""Position-sensitive RoI pooling under four rules, which differ in where a bin lies and which points of it count.

Under each, an output is a weighted sum of cells, and a cell's weight is that of its row times that of its column.
The inputs' type decides which cells and samples count. Positions and weights are found in float64.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tritonops_reference.common.sums import add_rows, for_summing
from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.roi._bins import (
    BATCH_VALUES,
    NEAR,
    cell_ranges,
    classify,
    for_gathering,
    like_bins,
    refined,
    roi_chunks,
    round_half_away,
)


class Rule(NamedTuple):
    scales_first: bool  # corners are scaled to the map as they come; else they are first rounded to the image's pixels
    sampled: bool  # a bin is the mean of bilinear samples; else of whole cells
    centred: bool = False  # samples lie at the centres of a bin's parts; else at their starts


RULES = {
    "ps_roi_pool": Rule(scales_first=True, sampled=False),
    "ps_roi_align": Rule(scales_first=True, sampled=True, centred=True),
    "psroi_pooling": Rule(scales_first=False, sampled=False),
    "deformable": Rule(scales_first=False, sampled=True),
}


class Options(NamedTuple):
    rule: Rule
    bins: Sequence[int]
    groups: Sequence[int]
    scale: float
    samples: int  # along a side of a bin; 0 where its size decides
    trans_std: float


class Taps(NamedTuple):
    """The rows or the columns that a batch of bins reads, as [bins, taps]."""

    cell: Array
    weight: Array


class Batch(NamedTuple):
    """Bins with equally many taps."""

    place: tuple[Array, ...]  # RoI, class, row and column
    plane: Array  # [3, bins]: image, class and group
    y: Taps
    x: Taps
    y_slope: Taps  # with the weights' derivatives in the bin's position
    x_slope: Taps
    length: Array  # the RoI's height and width


@np.errstate(all="ignore")
def ps_roi(
    data: Array, rois: Array, trans: Array | None,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, sampling_ratio: int, trans_std: float,
) -> Array:  # fmt: skip
    options, dtype = (
        Options(RULES[rule], bins, groups, scale, sampling_ratio, trans_std),
        _compute_type(data, rois, trans),
    )
    out = np.empty((len(rois), data.shape[1] // (options.groups[0] * options.groups[1]), *options.bins), data.dtype)
    pooled = _by_bin(out, trans)
    cells = for_gathering(_by_group(data, trans, options), pooled[..., :1].size)
    for chunk, fill, batches in _chunks(data.shape, rois, trans, options, dtype):
        pooled[chunk] = fill[..., None]
        for batch in batches:
            pooled[chunk][batch.place] = _weighted_sum(cells, batch.plane, batch.y, batch.x, dtype)
    return out


@np.errstate(all="ignore")
def ps_roi_backward(
    grad: Array, rois: Array, trans: Array | None, shape: Sequence[int], channels_last: bool,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, sampling_ratio: int, trans_std: float,
) -> Array:  # fmt: skip
    """Each upstream value is spread over its bin's cells by their weights."""
    options, dtype = (
        Options(RULES[rule], bins, groups, scale, sampling_ratio, trans_std),
        _compute_type(grad, rois, trans),
    )
    result, upstream = np.zeros(shape, dtype), _by_bin(grad, trans)
    if not result.size:
        return result
    cells = _by_group(result, trans, options)
    *steps, channel_step = (stride // result.itemsize for stride in cells.strides)
    # Row i of this view holds the channels of the cell whose first channel is element i.
    reach = (cells.shape[-1] - 1) * channel_step + 1
    table = sliding_window_view(result.reshape(-1), reach, writeable=True)[:, ::channel_step]
    for chunk, _, batches in _chunks(shape, rois, trans, options, dtype):
        terms, rows = [], upstream[chunk].astype(dtype, order="C")
        for batch in batches:
            weight = batch.y.weight[:, :, None] * batch.x.weight[:, None]
            used, sources = np.flatnonzero(weight > 0), np.ravel_multi_index(batch.place, rows.shape[:-1])
            targets = _offsets(steps, batch.plane, batch.y, batch.x)
            terms.append((targets.take(used), weight.take(used).astype(dtype), sources[used // weight[0].size]))
            if sum(len(term[0]) for term in terms) > BATCH_VALUES:
                _spread(table, rows, terms)
        _spread(table, rows, terms)
    return result


def _spread(table: Array, rows: Array, terms: list[tuple[Array, Array, Array]]) -> None:
    """Empties `terms`, which are cells, their weights and their bins."""
    if terms:
        targets, weights, sources = map(np.concatenate, zip(*terms, strict=True))
        add_rows(table, targets, weights, rows.reshape(-1, table.shape[1]), sources)
        terms.clear()


@np.errstate(all="ignore")
def ps_roi_trans_backward(
    grad: Array, data: Array, rois: Array, trans: Array,
    rule: str, bins: Sequence[int], groups: Sequence[int], scale: float, sampling_ratio: int, trans_std: float,
) -> Array:  # fmt: skip
    """An offset's gradient sums the slopes of the bins that it moves, times how far it moves them."""
    options, dtype = (
        Options(RULES[rule], bins, groups, scale, sampling_ratio, trans_std),
        _compute_type(data, rois, trans),
    )
    result, upstream, parts = np.zeros(trans.shape), _by_bin(grad, trans), trans.shape[2]
    cells = for_gathering(_by_group(data, trans, options), upstream[..., :1].size)
    for chunk, _, batches in _chunks(data.shape, rois, trans, options, dtype):
        for batch in batches:
            roi, offset_class, row, column = batch.place
            part = row * parts // options.bins[0], column * parts // options.bins[1]
            for axis, (y, x) in enumerate([(batch.y_slope, batch.x), (batch.y, batch.x_slope)]):
                slope = _weighted_sum(cells, batch.plane, y, x, np.dtype(np.float64))
                change = np.where(slope == 0, 0, slope * upstream[chunk][batch.place]).sum(1)
                reach = batch.length[:, axis] * options.trans_std
                np.add.at(result[chunk], (roi, 2 * offset_class + 1 - axis, *part), change * reach)
    return result.astype(dtype, copy=False)


def _compute_type(data: Array, rois: Array, trans: Array | None) -> np.dtype[Any]:
    return compute_type(data, rois) if trans is None else compute_type(data, rois, trans)


def _classes(trans: Array | None) -> int:
    return 1 if trans is None else trans.shape[1] // 2


def _by_group(data: Array, trans: Array | None, options: Options) -> Array:
    """A view of a map as [image, class, group, y, x, channel of the class]."""
    images, channels, height, width = data.shape
    classes, groups = _classes(trans), options.groups[0] * options.groups[1]
    return np.moveaxis(data.reshape(images, classes, channels // (classes * groups), groups, height, width), 2, -1)


def _by_bin(pooled: Array, trans: Array | None) -> Array:
    """A view of an output as [RoI, class, row, column, channel of the class]."""
    count, depth, rows, columns = pooled.shape
    return np.moveaxis(pooled.reshape(count, _classes(trans), depth // _classes(trans), rows, columns), 2, -1)


def _offsets(steps: Sequence[int], plane: Array, y: Taps, x: Taps) -> Array:
    """[bins, y taps, x taps], given the `steps` between images, classes, groups, rows and columns."""
    rows = (np.array(steps[:3]) @ plane)[:, None] + y.cell * steps[3]
    return rows[:, :, None] + (x.cell * steps[4])[:, None]


def _weighted_sum(cells: Array, plane: Array, y: Taps, x: Taps, dtype: np.dtype[Any]) -> Array:
    """[bins, channels]. A cell without weight has no say, even if it holds NaN."""
    if cells.flags.c_contiguous:
        steps = [math.prod(cells.shape[axis + 1 : -1]) for axis in range(5)]
        values = cells.reshape(-1, cells.shape[-1]).take(_offsets(steps, plane, y, x), 0)
    else:
        values = cells[(*plane[:, :, None, None], y.cell[:, :, None], x.cell[:, None])]
    weight = for_summing((y.weight[:, :, None] * x.weight[:, None]).reshape(len(values), 1, -1).astype(dtype))
    values = values.reshape(len(values), -1, cells.shape[-1]).astype(weight.dtype, copy=False)
    sums = weight @ values
    if np.isnan(sums).any():
        sums = weight @ np.where(weight.swapaxes(1, 2) == 0, 0, values)
    return sums[:, 0]


def _merged(taps: Taps) -> Taps:
    """A tap for each cell, if that makes fewer: close samples share their cells."""
    first, last = taps.cell.min(1, keepdims=True), taps.cell.max(1, keepdims=True)
    if (width := int((last - first).max()) + 1) >= taps.cell.shape[1]:
        return taps
    slots = np.arange(len(first))[:, None] * width + taps.cell - first
    weight = np.bincount(slots.ravel(), taps.weight.ravel(), len(first) * width).reshape(-1, width)
    return Taps(np.minimum(first + np.arange(width), last), weight)


def _chunks(
    shape: Sequence[int], rois: Array, trans: Array | None, options: Options, dtype: np.dtype[Any]
) -> Iterator[tuple[slice, Array, Iterator[Batch]]]:
    """For each chunk of RoIs: the output [RoI, class, row, column] of bins with nothing to pool, and the other bins."""
    for chunk in roi_chunks(len(rois), _classes(trans) * options.bins[0] * options.bins[1]):
        bins = _Bins(shape, rois[chunk], None if trans is None else trans[chunk], options, dtype)
        yield chunk, bins.fill.reshape(-1, _classes(trans), *options.bins), bins.batches()


class _Bins:
    """Every bin of some RoIs, in a flat list. Pairs are (y, x)."""

    def __init__(
        self, shape: Sequence[int], boxes: Array, trans: Array | None, options: Options, dtype: np.dtype[Any]
    ) -> None:
        self.rule, self.size = options.rule, np.array(shape[2:])
        self.class_depth = shape[1] // (options.groups[0] * options.groups[1] * _classes(trans))
        scales_first = self.rule.scales_first
        rois = classify(boxes, shape[0], options.scale if scales_first else 1, dtype)
        self.place = np.indices((len(boxes), _classes(trans), *options.bins)).reshape(4, -1)
        roi, offset_class, index, bins = self.place[0], self.place[1], self.place[2:].T, np.array(options.bins)
        group = index * options.groups // bins
        self.plane = np.stack([rois.image[roi], offset_class, group[:, 0] * options.groups[1] + group[:, 1]])
        self.fill, valid = rois.fill[roi], rois.valid[roi]

        start, self.length = (pair[roi] for pair in self._extent(rois.low, rois.high, dtype.type(options.scale)))
        self.side = self.length / bins.astype(dtype)
        self.corner = index.astype(dtype) * self.side + start
        self.near = np.abs(start) + np.abs(self.length) < NEAR
        corners = boxes[:, [[2, 1], [4, 3]]].astype(dtype) * np.full(
            2, options.scale if scales_first else 1, np.float64
        )
        extent = self._extent(corners[:, 0], corners[:, 1], options.scale)
        exact_start, self.exact_length = (pair[roi] for pair in extent)
        self.exact_side = self.exact_length / bins
        self.exact_corner = index * self.exact_side + exact_start
        if trans is not None:
            part = index * trans.shape[2] // bins
            offset = trans[roi[:, None], 2 * offset_class[:, None] + [1, 0], part[:, :1], part[:, 1:]]
            shift = offset.astype(dtype) * dtype.type(options.trans_std)
            self.corner += shift * self.length
            self.exact_corner += offset.astype(np.float64) * options.trans_std * self.exact_length
            lost = valid & ~np.isfinite(shift).all(1)
            self.fill[lost], valid[lost] = np.nan, False

        # Of its cells, or of its `grid` samples, a bin visits `counts`, from number `first` on.
        if scales_first and not self.rule.sampled:
            self.first, counts = cell_ranges(start, self.length, index, bins, np.maximum(self.size - 1, 0))
        elif not self.rule.sampled:
            self.first = np.clip(np.floor(self.corner), 0, self.size).astype(np.intp)
            counts = np.clip(np.ceil((index + 1).astype(dtype) * self.side + start), 0, self.size) - self.first
        elif options.samples:
            self.grid, self.first = np.full_like(start, options.samples), np.zeros_like(start)
            counts = self.grid
        else:
            # These samples are half a cell to one cell apart, so even a huge bin has few that are near the map.
            self.grid = np.maximum(np.ceil(self.side), 0)
            density = np.where(self.grid > 1, self.grid / self.side, 2)
            self.first = np.clip(np.floor((-1 - self.corner) * density) - 2, 0, self.grid)
            end = np.minimum(np.ceil((self.size - self.corner) * density) + 2, self.grid)
            counts = np.clip(end - self.first, 0, 2 * self.size + 8)
        self.counts = counts.astype(np.intp) * (valid[:, None] & (self.size > 0))

    def _extent(self, low: Array, high: Array, scale: Any) -> tuple[Array, Array]:
        """Where the RoIs start on the map, and their lengths."""
        if self.rule.scales_first and self.rule.sampled:
            return low - 0.5, (high - 0.5) - (low - 0.5)
        low, high = round_half_away(low), round_half_away(high)
        if self.rule.scales_first:
            return low, np.maximum(high - low, 1)
        half = 0.5 if self.rule.sampled else 0
        start, end = low * scale - half, (high + 1) * scale - half
        return start, np.maximum(end - start, 0.1)

    def batches(self) -> Iterator[Batch]:
        taps = self._sample_taps if self.rule.sampled else self._cell_taps
        for bins, down, across in like_bins(self.counts, self.class_depth):
            (y, y_slope), (x, x_slope) = taps(bins, 0, down), taps(bins, 1, across)
            yield Batch(
                tuple(self.place[:, bins]), self.plane[:, bins], y, x, y_slope, x_slope, self.exact_length[bins]
            )

    def _cell_taps(self, bins: Array, axis: int, count: int) -> tuple[Taps, Taps]:
        cell = self.first[bins, axis, None] + np.arange(count)
        return Taps(cell, np.full(cell.shape, 1 / count)), Taps(cell, np.zeros(cell.shape))

    def _sample_taps(self, bins: Array, axis: int, count: int) -> tuple[Taps, Taps]:
        """Two taps for each sample: the cell at or below it, and the cell at or above."""
        corner, side, grid, first = (a[bins, axis, None] for a in (self.corner, self.side, self.grid, self.first))
        number, size = first + np.arange(count, dtype=side.dtype), int(self.size[axis])
        if self.rule.centred:  # a sample off the map counts as 0
            position = corner + (number + 0.5) * side / grid
            on_map = (position >= -1) & (position <= size)
            share, steps = on_map / grid.astype(np.float64), number.astype(np.float64) + 0.5
        else:  # a sample off the map doesn't count
            position = corner + number * (side / grid)
            on_map = (position >= -0.5) & (position <= size - 0.5)
            share, steps = on_map / np.maximum(on_map.sum(1, keepdims=True), 1), number.astype(np.float64)
        exact = self.exact_corner[bins, axis, None] + steps * self.exact_side[bins, axis, None] / grid
        exact = refined(position, exact, self.near[bins, axis, None])
        position, exact = (np.clip(np.where(on_map, each, 0), 0, size - 1) for each in (position, exact))
        cell, slope_cell = (np.hstack([np.floor(each), np.ceil(each)]).astype(np.intp) for each in (exact, position))
        # A slope jumps at each cell, so which it takes is a decision.
        fraction, slope = exact - np.floor(exact), share * (position > np.floor(position))
        weight = np.hstack([share * (1 - fraction), share * fraction])
        return _merged(Taps(cell, weight)), Taps(slope_cell, np.hstack([-slope, slope]))
