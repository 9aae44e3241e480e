"""Masks to bits and back. Only the part of an image that can hold set pixels is computed."""

from typing import Any, NamedTuple

import numpy as np

from tritonops_reference.common.types import Array, compute_type
from tritonops_reference.masks._words import (
    PIXELS,
    empty_masks,
    extent,
    groups,
    pixels_of,
    records_of,
    span,
    write_pixels,
)


class Taps(NamedTuple):
    """Along one axis: the two cells that each pixel blends."""

    before: Array
    after: Array
    share: Array  # of `after`

    def reaching(self, cells: Array) -> Array:
        """Which pixels blend any of the flagged `cells`."""
        return cells[self.before] | cells[self.after]


@np.errstate(all="ignore")
def pack_masks(masks: Array, height: int, width: int, threshold: float, boxes: Array | None) -> Array:
    (count, rows, columns), level = masks.shape, compute_type(masks).type(threshold)
    packed = empty_masks(count, height, width)
    if not (count and height and width):
        return packed
    records, resizes = records_of(packed, height, width), (rows, columns) != (height, width)
    y_taps, x_taps = _taps(rows, height, level.dtype), _taps(columns, width, level.dtype)
    for group in groups(count, max(height * width, rows * columns)):
        box = None if boxes is None else boxes[group].astype(compute_type(boxes))
        in_rows, in_columns = _inside(box, 1, height), _inside(box, 0, width)
        wanted_rows, wanted_columns = in_rows.max(axis=0), in_columns.max(axis=0)
        if resizes and rows * columns < height * width:
            # Rounding can leave a blend a little above both of its cells, but not past zero.
            loud = _above(masks[group], level - abs(level) * 2**-18 - 1e-30 if level else level).max(axis=0)
            wanted_rows = wanted_rows & y_taps.reaching(loud.max(axis=1))
            wanted_columns = wanted_columns & x_taps.reaching(loud.max(axis=0))
        y, x = span(wanted_rows), span(wanted_columns)
        if resizes:
            pixels = _resized_above(masks[group], y_taps, x_taps, np.flatnonzero(wanted_rows), x, level)
        else:
            pixels = _above(masks[group, y, x], level)
        if box is not None:
            pixels = pixels & in_rows[:, y, None] & in_columns[:, None, x]
        write_pixels(records, group, y.start, x.start, pixels)
    return packed


def _above(values: Array, level: Any) -> Array:
    if values.dtype == bool and 0 <= level < 1:
        return values
    if values.dtype == np.uint8 and 0 <= level < 255:
        return values > np.uint8(level)
    return values.astype(level.dtype, copy=False) > level


def _inside(boxes: Array | None, axis: int, pixels: int) -> Array:
    """[n, pixels]: which lie inside each box, along x (0) or y (1)."""
    if boxes is None:
        return np.ones((1, pixels), bool)
    place = np.arange(pixels, dtype=boxes.dtype)
    boxes = np.where(np.isfinite(boxes).all(axis=1, keepdims=True), boxes, 0)
    return (boxes[:, axis, None] <= place) & (place < boxes[:, axis + 2, None])


def _taps(cells: int, pixels: int, dtype: np.dtype[Any]) -> Taps:
    step = dtype.type(cells) / dtype.type(pixels)
    place = np.maximum(step * (np.arange(pixels, dtype=dtype) + 0.5) - 0.5, 0)
    before = np.minimum(place.astype(np.int64), cells - 1)
    return Taps(before, np.minimum(before + 1, cells - 1), np.minimum(place - before.astype(dtype), 1))


def _resized_above(masks: Array, y: Taps, x: Taps, rows: Array, columns: slice, level: Any) -> Array:
    """Where the resized masks are above `level`, from the first of `rows` to the last. Those between are left clear."""
    left, right, x_share = (part[columns] for part in x)
    pixels = np.zeros((len(masks), np.ptp(rows) + 1 if len(rows) else 0, len(left)), bool)
    step = max(PIXELS // max(len(masks) * len(left), 1), 1)
    for strip in (rows[first : first + step] for first in range(0, len(rows), step)):
        needed, where = np.unique(np.concatenate([y.before[strip], y.after[strip]]), return_inverse=True)
        cells, share = masks.take(needed, axis=1).astype(level.dtype, copy=False), y.share[strip, None]
        lines = cells.take(left, axis=2) * (1 - x_share) + cells.take(right, axis=2) * x_share
        upper, lower = lines.take(where[: len(strip)], axis=1), lines.take(where[len(strip) :], axis=1)
        upper *= 1 - share
        lower *= share
        pixels[:, strip - rows[0]] = np.add(upper, lower, out=upper) > level
    return pixels


def unpack_masks(masks: Array, height: int, width: int) -> Array:
    records, dense = records_of(masks, height, width), np.zeros((len(masks), height, width), bool)
    for group in groups(len(dense), height * width):
        bands, columns = extent(records, group)
        target = dense[group, 32 * bands.start : 32 * bands.stop, columns]
        target[:] = pixels_of(records.words[group, bands, columns])[:, : target.shape[1]]
    return dense
