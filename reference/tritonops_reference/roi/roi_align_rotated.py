"""RoIAlign of rotated boxes.

A RoI's output is `weights @ cells`, with a row of bilinear weights for each bin, and its gradient the same product
transposed. RoIs are taken one at a time, and large ones a strip of samples at a time.
The inputs' type decides which samples count. Their positions, weights and sums are float64.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tritonops_reference.common.sin_cos import sin_cos
from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.roi._bins import classify, for_gathering, refined

STRIP_SAMPLES = 1024
FEW_SAMPLES = 64
NEAR = 2.0**23  # RoIs that reach further keep their float32 positions

Strip = tuple[Array, tuple[Array, Array], Array]  # bins, cells as (y, x), and weights [bins, cells]


@np.errstate(all="ignore")
def roi_align_rotated(
    input: Array, rois: Array, bins: Sequence[int], scale: float, sampling_ratio: int, aligned: bool, clockwise: bool
) -> Array:
    sampling = scale, sampling_ratio, aligned, clockwise
    dtype, (rows, columns), channels = compute_type(input, rois), bins, input.shape[1]
    cells = for_gathering(input.transpose(0, 2, 3, 1), len(rois) * rows * columns)
    out = np.empty((len(rois), channels, rows, columns), input.dtype)
    for pooled, (image, fill, strips) in zip(out, _rois(rois, input.shape, bins, dtype, *sampling), strict=True):
        total = np.full((rows * columns, channels), fill, np.float64)
        for some_bins, where, weights in strips:
            total[some_bins] += _product(weights, cells[image][where].astype(np.float64))
        pooled[:] = total.T.reshape(pooled.shape)
    return out


@np.errstate(all="ignore")
def roi_align_rotated_backward(
    grad: Array, rois: Array, shape: Sequence[int], channels_last: bool,
    scale: float, sampling_ratio: int, aligned: bool, clockwise: bool,
) -> Array:  # fmt: skip
    sampling = scale, sampling_ratio, aligned, clockwise
    dtype, (images, channels, height, width), bins = compute_type(grad, rois), shape, grad.shape[2:]
    cells = np.zeros((images, height, width, channels))
    for upstream, (image, _, strips) in zip(grad, _rois(rois, shape, bins, dtype, *sampling), strict=True):
        by_bin = upstream.reshape(channels, bins[0] * bins[1]).T.astype(np.float64)
        for some_bins, where, weights in strips:
            cells[image][where] += _product(weights.T, by_bin[some_bins])
    return cells.astype(dtype, copy=False).transpose(0, 3, 1, 2)


def _rois(
    rois: Array, shape: Sequence[int], bins: Sequence[int], dtype: np.dtype[Any],
    scale: float, sampling_ratio: int, aligned: bool, clockwise: bool,
) -> Iterator[tuple[int, float, Iterator[Strip]]]:  # fmt: skip
    """Each RoI's image, its output where nothing is pooled, and its strips."""
    images, centres, sizes, valid, fills = classify(rois[:, :5], shape[0], scale, dtype)
    angles = rois[:, 5].astype(dtype)
    fills[valid & ~np.isfinite(angles)] = np.nan
    valid &= np.isfinite(angles) & (shape[2] * shape[3] > 0)
    turns = np.stack(sin_cos(-angles if clockwise else angles), 1)
    exact = np.hstack([rois[:, [2, 1, 4, 3]].astype(dtype) * np.full(4, scale, np.float64), turns])
    boxes = np.hstack([centres, sizes, turns.astype(dtype)])
    if not aligned:
        for each in boxes, exact:
            each[:, 2:4] = np.maximum(each[:, 2:4], 1)
    y, x, h, w = np.abs(boxes[:, :4]).T
    near = x + y + w + h < NEAR
    for each in boxes, exact:
        each[:, :2] -= 0.5 * aligned
    for image, fill, sound, *box in zip(images, fills, valid, boxes, exact, near, strict=True):
        yield image, fill, _strips(box, bins, shape[2:], sampling_ratio) if sound else iter(())


def _strips(box: Sequence[Array], bins: Sequence[int], extent: Sequence[int], sampling_ratio: int) -> Iterator[Strip]:
    """u runs along the RoI's width and v along its height, from its centre."""
    (rounded, exact, near), (rows, columns), (height, width) = box, bins, extent
    cy, cx, h, w, sin, cos = rounded
    dx, dy, radius = width / 2 - float(cx), height / 2 - float(cy), (width + height) / 2 + 4
    column, u, u_share, across = _samples(w, columns, sampling_ratio, dx * float(cos) - dy * float(sin), radius)
    row, v, v_share, down = _samples(h, rows, sampling_ratio, dx * float(sin) + dy * float(cos), radius)
    step = max(STRIP_SAMPLES // max(len(u), 1), 1)
    for start in range(0, len(v), step):
        strip = slice(start, start + step)
        x, y = _turned(rounded, u, v[strip, None])
        counted = (x >= -1) & (x <= width) & (y >= -1) & (y <= height)
        if not counted.any():
            continue
        exact_x, exact_y = _turned(exact, u_share * exact[3], v_share[strip, None] * exact[2])
        x, y = refined(x, exact_x, near), refined(y, exact_y, near)
        owner = (row[strip, None] * columns + column)[counted]
        (ys, y_weights), (xs, x_weights) = _neighbours(y[counted], height), _neighbours(x[counted], width)
        cells, tap = np.unique((ys[:, None] * width + xs).ravel(), return_inverse=True)
        owners, slot = np.unique(owner, return_inverse=True)
        places, shares = np.tile(slot, 4) * len(cells) + tap, (y_weights[:, None] * x_weights).ravel() / across / down
        weights = np.bincount(places, shares, len(owners) * len(cells)).reshape(len(owners), -1)
        yield owners, np.divmod(cells, width), weights


def _turned(box: Array, u: Array, v: Array) -> tuple[Array, Array]:
    cy, cx, _, _, sin, cos = box
    return cx + u * cos + v * sin, cy - u * sin + v * cos


def _samples(
    length: Any, bins: int, sampling_ratio: int, middle: float, radius: float
) -> tuple[Array, Array, Array, float]:
    """Along one side, the samples' bins, positions and float64 shares of the side, and how many a bin has.

    Of adaptive samples, only those within `radius` of `middle`.
    """
    real = length.dtype.type
    bin_size = length / real(bins)
    samples = real(sampling_ratio) if sampling_ratio > 0 else max(np.ceil(bin_size), real(0))
    edges = -length / real(2) + np.arange(bins, dtype=real)[:, None] * bin_size
    if samples <= FEW_SAMPLES:
        index = np.arange(int(samples), dtype=real)
    else:  # they are about a cell apart, and may be billions
        spacing = bin_size / samples
        first = np.floor((real(middle - radius) - edges) / spacing).clip(0, samples)
        index = first + np.arange(int(min(samples, 2 * radius / spacing + 2)), dtype=real)
    positions = edges + (index + real(0.5)) * bin_size / samples
    near = (index < samples) & ((np.abs(positions.astype(np.float64) - middle) <= radius) | (sampling_ratio > 0))
    shares = (np.arange(bins)[:, None] + (index.astype(np.float64) + 0.5) / samples) / bins - 0.5
    return near.nonzero()[0], positions[near], shares[near], float(samples)


def _neighbours(positions: Array, size: int) -> tuple[Array, Array]:
    """[2, N] twice: the cells on either side of each position, and their weights."""
    positions = positions.clip(0, size - 1)
    before = positions.astype(np.intp)
    fractions = positions - before
    return np.stack([before, np.minimum(before + 1, size - 1)]), np.stack([1 - fractions, fractions])


def _product(weights: Array, values: Array) -> Array:
    """`weights @ values`, where a value with the weight 0 takes no part even if it is infinite or NaN."""
    result = weights @ values
    return result if np.isfinite(result.sum()) else np.stack([row[row > 0] @ values[row > 0] for row in weights])
