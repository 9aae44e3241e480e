"""RoIAlign that takes the largest of a bin's samples."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.roi._bins import BATCH_VALUES, classify, roi_chunks
from tritonops_reference.roi._spans import Roi, Samples, samples_along, sound_rois


@np.errstate(all="ignore")
def roi_align_max(
    input: Array, rois: Array, bins_y: int, bins_x: int, scale: float, sampling_ratio: int, aligned: bool
) -> tuple[Array, Array]:
    """The maxima, and as [K, bins_y, bins_x, C] the place of each among its bin's samples on the map, or -1."""
    dtype, channels = compute_type(input, rois), input.shape[1]
    out = np.empty((len(rois), channels, bins_y, bins_x), input.dtype)
    out[:] = classify(rois, len(input), scale, dtype).fill[:, None, None, None]
    winners = np.full((len(rois), bins_y, bins_x, channels), -1)
    for roi, ys, xs in _grids(rois, input.shape, (bins_y, bins_x), scale, sampling_ratio, aligned, dtype):
        down, across = ys.exists.sum(1)[:, None], xs.exists.sum(1)
        exists = (ys.exists[:, None, :, None] & xs.exists[:, None, :])[..., None]
        cut = ((down < ys.total) | (across < xs.total))[..., None]
        starts_off_map = (ys.skips_first[:, None] | xs.skips_first)[..., None]
        top = ys.cell.min()
        for some in roi_chunks(channels, exists.size, BATCH_VALUES):
            lines = input[roi.image, some, top : ys.cell.max() + 2].transpose(2, 1, 0)
            values = _interpolate(
                np.moveaxis(_interpolate(lines, xs.cell, xs.fraction), 2, 0), ys.cell - top, ys.fraction
            )
            values = values.transpose(0, 2, 1, 3, 4)  # bins, then their samples, then channels
            values = np.where(exists & (values > -np.inf), values, -np.inf).reshape(bins_y, bins_x, -1, lines.shape[2])
            peak, (row, column) = values.max(2), np.divmod(values.argmax(2), xs.cell.shape[1])
            zero_wins = (cut & (peak < 0)) | (starts_off_map & (peak == 0))  # a sample off the map is 0
            out[roi.number, some] = np.where(zero_wins, 0, peak).transpose(2, 0, 1)
            winners[roi.number, :, :, some] = np.where(
                zero_wins | (peak == -np.inf), -1, row * across[:, None] + column
            )
    return out, winners


def _interpolate(values: Array, cell: Array, fraction: Array) -> Array:
    """Along the first axis. A cell without weight takes no part, even if it isn't finite."""
    fraction = fraction.reshape(*cell.shape, *[1] * (values.ndim - 1))
    following = np.where(fraction > 0, values[np.minimum(cell + 1, len(values) - 1)], 0)
    return (1 - fraction) * values[cell] + fraction * following


@np.errstate(all="ignore")
def roi_align_max_backward(
    grad: Array, rois: Array, winners: Array, shape: Sequence[int], channels_last: bool, scale: float,
    sampling_ratio: int, aligned: bool,
) -> Array:  # fmt: skip
    """Each upstream value goes to the four cells around the sample that won."""
    dtype, result = compute_type(grad, rois), np.zeros(shape)
    for roi, ys, xs in _grids(rois, shape, grad.shape[2:], scale, sampling_ratio, aligned, dtype):
        bin_y, bin_x, channel = won = np.nonzero(winners[roi.number] >= 0)
        row, column = np.divmod(winners[roi.number][won], xs.exists.sum(1)[bin_x])
        upstream = grad[roi.number, channel, bin_y, bin_x].astype(np.float64)
        y, lower = ys.cell[bin_y, row], ys.fraction[bin_y, row]
        x, right = xs.cell[bin_x, column], xs.fraction[bin_x, column]
        for dy, dx in np.ndindex(2, 2):
            weight = (lower if dy else 1 - lower) * (right if dx else 1 - right)
            cell = (channel * shape[2] + y + dy) * shape[3] + x + dx
            np.add.at(result[roi.image].reshape(-1), cell[weight > 0], (weight * upstream)[weight > 0])
    return result.astype(dtype, copy=False)


def _grids(
    rois: Array, shape: Sequence[int], bins: tuple[int, ...], scale: float, sampling_ratio: int, aligned: bool,
    dtype: np.dtype[Any],
) -> Iterator[tuple[Roi, Samples, Samples]]:  # fmt: skip
    """The RoIs that have a sample on the map, with those of their rows and their columns of bins."""
    for roi in sound_rois(rois, shape[0], bins, scale, sampling_ratio, aligned, dtype):
        ys, xs = (
            samples_along(roi, axis, roi.start[axis], np.arange(bins[axis]), bins[axis], shape[2 + axis], dtype)
            for axis in range(2)
        )
        if ys.cell.size and xs.cell.size:
            yield roi, ys, xs
