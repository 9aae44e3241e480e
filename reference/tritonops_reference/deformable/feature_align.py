"""Adds to each cell of a map the samples at its box's centre, and perhaps its corners, as in R3Det."""

from collections.abc import Iterator

import numpy as np

from tritonops_reference.common.sin_cos import sin_cos
from tritonops_reference.common.types import Array, compute_type

CORNERS = (0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5), (0.5, -0.5)  # in widths and heights


@np.errstate(all="ignore")
def rotated_feature_align(features: Array, boxes: Array, scale: float, points: int) -> Array:
    cells = _rows(features).astype(compute_type(features, boxes), copy=False)
    out = cells.copy()
    for y, x in _points(boxes, scale, points):
        out[~(np.isfinite(y) & np.isfinite(x))] = np.nan
        for reader, source, weight in _taps(y, x, *features.shape[2:]):
            out[reader] += weight.astype(out.dtype)[:, None] * cells[source]
    return out.reshape(*boxes.shape[:3], features.shape[1]).transpose(0, 3, 1, 2)


@np.errstate(all="ignore")
def rotated_feature_align_backward(grad: Array, boxes: Array, channels_last: bool, scale: float, points: int) -> Array:
    result = grad.transpose(1, 0, 2, 3).astype(np.float64, order="C")
    planes = result.reshape(len(result), boxes[..., 0].size)
    taps = [tap for y, x in _points(boxes, scale, points) for tap in _taps(y, x, *grad.shape[2:])]
    reader, source, weight = map(np.concatenate, zip(*taps, strict=True))
    for plane in planes:
        plane += np.bincount(source, weight * plane[reader], len(plane))
    return result.transpose(1, 0, 2, 3).astype(compute_type(grad, boxes), copy=False)


def _rows(maps: Array) -> Array:
    """[cells of all images, C]."""
    images, channels, height, width = maps.shape
    return np.ascontiguousarray(maps.transpose(0, 2, 3, 1)).reshape(images * height * width, channels)


def _points(boxes: Array, scale: float, points: int) -> Iterator[tuple[Array, Array]]:
    """The row and the column of each cell's point, for one point after another."""
    numbers = boxes.reshape(-1, 5).T.astype(np.float64)
    y, x, width, height = numbers[:4] * scale
    yield y, x
    if points > 1:
        sin, cos = sin_cos(numbers[4])
        for widths, heights in CORNERS:
            along, across = width * widths, height * heights
            yield y + sin * along + cos * across, x + cos * along - sin * across


def _taps(y: Array, x: Array, height: int, width: int) -> Iterator[tuple[Array, Array, Array]]:
    """For each corner of the bilinear samples: the cells that read, those that they read, and the weights."""
    reader = np.flatnonzero((y >= -1) & (y <= height) & (x >= -1) & (x <= width))
    (lower, top), (right, left) = np.modf(y[reader].clip(0, height - 1)), np.modf(x[reader].clip(0, width - 1))
    first = (reader // max(height * width, 1) * height + top.astype(np.intp)) * width + left.astype(np.intp)
    for down, across in np.ndindex(2, 2):
        weight = (lower if down else 1 - lower) * (right if across else 1 - right)
        yield reader[weight > 0], first[weight > 0] + down * width + across, weight[weight > 0]
