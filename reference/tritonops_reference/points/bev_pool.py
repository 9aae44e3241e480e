"""Features summed into the cells of a grid. A point off the grid is dropped."""

import math
from collections.abc import Sequence

import numpy as np

from tritonops_reference.common.sums import sum_rows
from tritonops_reference.common.types import Array, compute_type

COLUMNS = 3, 2, 0, 1  # of the coordinates, in the order of the grid's axes


def bev_pool(feats: Array, coords: Array, size: Sequence[int]) -> Array:
    inside, cells = _cells(coords, size)
    sums = np.zeros((math.prod(size), feats.shape[1]), compute_type(feats))
    sum_rows(sums, cells, feats, inside)
    return np.moveaxis(sums.reshape(*size, feats.shape[1]), 4, 1)


def bev_pool_backward(grad: Array, coords: Array) -> Array:
    size, channels = (grad.shape[0], *grad.shape[2:]), grad.shape[1]
    inside, cells = _cells(coords, size)
    rows = np.zeros((math.prod(size) + 1, channels), grad.dtype)  # the last is for the points off the grid
    rows[:-1].reshape(*size, channels)[...] = np.moveaxis(grad, 1, 4)
    sources = np.full(len(coords), -1)
    sources[inside] = cells
    return rows.take(sources, 0)


def _cells(coords: Array, size: Sequence[int]) -> tuple[Array, Array]:
    """The points on the grid, and their places in it once it is flattened."""
    cells, inside = np.zeros(len(coords), np.int64), np.ones(len(coords), bool)
    for column, side in zip(COLUMNS, size, strict=True):
        coordinate = coords[:, column].astype(np.int64)
        inside &= (coordinate >= 0) & (coordinate < side)
        cells = cells * side + coordinate
    return np.flatnonzero(inside), cells[inside]
