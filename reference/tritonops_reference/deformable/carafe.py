"""CARAFE: upsampling in which each output position weighs the cells around its source with a mask of its own.

Arrays are viewed as [N, groups, planes, position in a cell, H, W], and taken one tap of the masks at a time.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tritonops_reference.common.types import Array, compute_type

Window = tuple[Any, slice, slice]

CACHED_VALUES = 1 << 16  # the sums of as many planes as stay in the cache


@np.errstate(all="ignore")
def carafe(features: Array, masks: Array, side: int, groups: int, scale: int) -> Array:
    dtype = compute_type(features, masks)
    cells, weights = _by_cell(features, groups, 1, dtype), _by_cell(masks, groups, scale, dtype)
    out = np.zeros((*cells.shape[:3], *weights.shape[3:]), dtype)
    taps = list(_taps(side, *features.shape[2:]))
    step = max(CACHED_VALUES // max(math.prod(out.shape[3:]), 1), 1)
    for image, group in np.ndindex(cells.shape[:2]):
        for first in range(0, cells.shape[2], step):
            some = image, group, slice(first, first + step)
            for tap, centres, sources in taps:
                out[some][centres] += weights[image, group, tap][centres] * cells[some][sources]
    return _as_map(out, scale)


@np.errstate(all="ignore")
def carafe_backward(
    grad: Array, features: Array, masks: Array, side: int, groups: int, scale: int, wanted: Sequence[bool]
) -> tuple[Array, Array]:
    dtype = compute_type(features, masks)
    cells, weights = _by_cell(features, groups, 1, np.float64), _by_cell(masks, groups, scale, np.float64)
    upstream = _by_cell(grad, groups, scale, np.float64)
    cells_grad, weights_grad = np.zeros_like(cells), np.zeros_like(weights)
    for tap, centres, sources in _taps(side, *features.shape[2:]):
        if wanted[0]:
            cells_grad[:, :, :, 0][sources] += np.einsum(
                "ngcpyx,ngpyx->ngcyx", upstream[centres], weights[:, :, tap][centres]
            )
        if wanted[1]:
            weights_grad[:, :, tap][centres] = np.einsum(
                "ngcpyx,ngcyx->ngpyx", upstream[centres], cells[:, :, :, 0][sources]
            )
    nothing = np.zeros(0, dtype)
    return (
        _as_map(cells_grad, 1).astype(dtype) if wanted[0] else nothing,
        _as_map(weights_grad, scale).astype(dtype) if wanted[1] else nothing.copy(),
    )


def _taps(side: int, height: int, width: int) -> Iterator[tuple[int, Window, Window]]:
    """Each tap, the cells for which it falls on the map, and those on which it falls."""
    for tap, (down, across) in enumerate(np.array(list(np.ndindex(side, side))) - side // 2):
        if abs(down) < height and abs(across) < width:
            centres = ..., _shifted(-down, height), _shifted(-across, width)
            yield tap, centres, (..., _shifted(down, height), _shifted(across, width))


def _shifted(by: int, size: int) -> slice:
    return slice(max(by, 0), size + min(by, 0))


def _by_cell(maps: Array, groups: int, scale: int, dtype: Any) -> Array:
    images, planes, height, width = len(maps), maps.shape[1] // groups, maps.shape[2] // scale, maps.shape[3] // scale
    split = maps.reshape(images, groups, planes, height, scale, width, scale).transpose(0, 1, 2, 4, 6, 3, 5)
    return np.ascontiguousarray(split, dtype).reshape(images, groups, planes, scale * scale, height, width)


def _as_map(cells: Array, scale: int) -> Array:
    images, groups, planes, _, height, width = cells.shape
    split = cells.reshape(images, groups * planes, scale, scale, height, width).transpose(0, 1, 4, 2, 5, 3)
    return split.reshape(images, groups * planes, height * scale, width * scale)
