"""Multi-scale deformable attention: read each point of each query bilinearly, weigh it, and add them up.

Under MMCV's `strict` rule a sample counts only if it is finite and lies past -1. Any other reads 0 and has no slope.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tritonops_reference.common.types import Array, compute_type

CHUNK_VALUES = 2**18  # samples times channels that are worked on at once
MAX_SIDE = 2**24
SHORT_SUM = 128  # longer sums are taken in float64


@dataclass(frozen=True)
class Samples:
    """Those of some queries of one image. Arrays are [queries, heads, levels, points], then 2 x 2 cells or 2."""

    queries: slice
    cell: Array  # a row of `_cells`: the last, which is zero, if off the map
    on_map: Array
    y_share: Array
    x_share: Array
    valid: Array  # False gives NaN: the location isn't finite, or the level isn't within `value`

    @property
    def share(self) -> Array:
        return self.y_share[..., :, None] * self.x_share[..., None, :]

    def read(self, cells: Array) -> Array:
        """[queries, heads, levels * points * 4, channels]."""
        return cells.take(self.cell.reshape(*self.cell.shape[:2], -1), 0)


@np.errstate(all="ignore")
def ms_deform_attn(
    value: Array, spatial_shapes: Array, level_start_index: Array, sampling_locations: Array, attention_weights: Array,
    *, strict: bool = False,
) -> Array:  # fmt: skip
    shapes, starts, locations, weights = spatial_shapes, level_start_index, sampling_locations, attention_weights
    dtype = compute_type(value, locations, weights)
    images, queries, heads = weights.shape[:3]
    out = np.zeros((images, queries, heads * value.shape[3]), dtype)
    for image in range(images if out.size and weights.size else 0):
        cells = _cells(value[image], dtype)
        for samples in _chunks(value[image], shapes, starts, locations[image], dtype, strict):
            weight = np.where(samples.valid, weights[image, samples.queries], np.nan)
            factor = (samples.share * weight[..., None, None]).reshape(len(weight), heads, 1, -1)
            factor = _for_summing(factor)
            out[image, samples.queries] = (factor @ samples.read(cells)).reshape(len(weight), -1)
    return out


@np.errstate(all="ignore")
def ms_deform_attn_backward(
    grad: Array, value: Array, spatial_shapes: Array, level_start_index: Array,
    sampling_locations: Array, attention_weights: Array, wanted: Sequence[bool], *, strict: bool = False,
) -> tuple[Array, ...]:  # fmt: skip
    """The gradients of value, locations and weights. Those not `wanted` have no elements."""
    shapes, starts, locations, weights = spatial_shapes, level_start_index, sampling_locations, attention_weights
    dtype = compute_type(value, locations, weights)
    value_grad, location_grad, weight_grad = gradients = tuple(
        np.zeros(array.shape if needed else 0, dtype)
        for array, needed in zip((value, locations, weights), wanted, strict=True)
    )
    for image in range(len(value) if grad.size and weights.size else 0):
        cells = _cells(value[image], dtype)
        total = np.zeros(value[image].size if value_grad.size else 0)  # float64: a cell may sum thousands of samples
        for samples in _chunks(value[image], shapes, starts, locations[image], dtype, strict):
            here = image, samples.queries
            upstream, weight = grad[here].astype(dtype).reshape(-1, *value.shape[2:]), weights[here].astype(dtype)
            if value_grad.size:
                _spread(total, samples, weight, upstream)
            if not (location_grad.size or weight_grad.size):
                continue
            plain, x_slope, y_slope = _slopes(samples, cells, upstream)
            if location_grad.size:
                scale = weight[..., None] * shapes[:, None, ::-1].astype(dtype)
                location_grad[here] = np.where(samples.valid[..., None], np.stack([x_slope, y_slope], -1) * scale, 0)
            if weight_grad.size:
                weight_grad[here] = plain
        if value_grad.size:
            value_grad[image] = total.reshape(value.shape[1:])
    return gradients


strict_ms_deform_attn = partial(ms_deform_attn, strict=True)
strict_ms_deform_attn_backward = partial(ms_deform_attn_backward, strict=True)


def _for_summing(terms: Array) -> Array:
    """In a type that can add up the last axis."""
    return terms.astype(np.float64) if terms.shape[-1] > SHORT_SUM else terms


def _cells(maps: Array, dtype: np.dtype) -> Array:
    """[cells * heads + 1, channels] from one image's maps. The last row is zero."""
    channels = maps.shape[-1]
    return np.concatenate([maps.reshape(-1, channels), np.zeros((1, channels), dtype)], dtype=dtype)


def _chunks(
    maps: Array, shapes: Array, starts: Array, locations: Array, dtype: np.dtype, strict: bool
) -> Iterator[Samples]:
    """The samples of one image, some queries at a time."""
    cells, heads, channels = maps.shape
    shapes, starts = shapes.astype(np.int64), starts.astype(np.int64)
    fits = ((shapes >= 0) & (shapes <= MAX_SIDE)).all(1) & (starts >= 0) & (starts <= cells - shapes.prod(1))
    height, width, start = np.where(fits, [*shapes.T, starts], 0)[..., None]
    head = np.arange(heads)[:, None, None, None]
    step = max(CHUNK_VALUES // (locations[0].size // 2 * (channels + 8)), 1)  # a sample's indices weigh 8 channels

    for first in range(0, len(locations), step):
        queries = slice(first, first + step)
        x, y = np.moveaxis(locations[queries].astype(dtype), -1, 0)
        row, y_on_map, y_share = _axis(y, height, strict)
        column, x_on_map, x_share = _axis(x, width, strict)
        on_map = y_on_map[..., :, None] & x_on_map[..., None, :]
        cell = ((start[..., None] + row * width[..., None]) * heads + head)[..., :, None] + heads * column[..., None, :]
        valid = fits[:, None] & (strict | np.isfinite(x) & np.isfinite(y))
        yield Samples(queries, np.where(on_map, cell, cells * heads), on_map, y_share, x_share, valid)


def _axis(location: Array, size: Array, strict: bool) -> tuple[Array, Array, Array]:
    """The two cells around each location, whether they are on the map, and their shares."""
    position = location.astype(np.float64) * size - 0.5  # exact, so it never crosses a centre, where the slope jumps
    position = np.where((position > -1 if strict else position >= -1) & (position < size), position, -2)
    below = np.floor(position)
    cell, fraction = np.stack([below, below + 1], -1).astype(np.int64), (position - below).astype(location.dtype)
    return cell, (cell >= 0) & (cell < size[..., None]), np.stack([1 - fraction, fraction], -1)


def _spread(total: Array, samples: Samples, weight: Array, upstream: Array) -> None:
    """Adds each sample's gradient to its four cells in `total`, which is one image's maps, flattened."""
    factor = samples.share * weight[..., None, None]
    used = samples.on_map & (factor != 0)
    channels = upstream.shape[-1]
    terms = np.repeat(upstream.reshape(-1, channels).astype(total.dtype), used.sum((2, 3, 4, 5)).ravel(), 0)
    terms *= factor[used][:, None]
    np.add.at(total, (samples.cell[used][:, None] * channels + np.arange(channels)).ravel(), terms.ravel())


def _slopes(samples: Samples, cells: Array, upstream: Array) -> list[Array]:
    """`upstream` times each sample's value, and times that value's slopes along x and y, summed over the channels.

    Cells are subtracted first, or a nearly flat map would leave only rounding. On a cell's centre the slope is that
    towards the next higher cell.
    """
    upper_left, upper_right, lower_left, lower_right = (
        cells.take(samples.cell[..., row, column], 0) for row in (0, 1) for column in (0, 1)
    )
    down, right = samples.y_share[..., 1:], samples.x_share[..., 1:]
    upper_step = upper_right - upper_left
    twist = lower_right - lower_left - upper_step
    y_step = lower_left - upper_left + right * twist
    terms = upper_left + right * upper_step + down * y_step, upper_step + down * twist, y_step
    touches = samples.on_map.any((-2, -1))
    return [np.where(touches, np.einsum("qhlpc,qhc->qhlp", term, _for_summing(upstream)), 0) for term in terms]
