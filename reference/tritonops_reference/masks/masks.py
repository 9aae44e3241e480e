"""Instance masks: pasting them into an image, and their bounding boxes."""

from typing import NamedTuple

import numpy as np

from tritonops_reference.common.sums import add_rows
from tritonops_reference.common.types import Array, compute_type


class Stretch(NamedTuple):
    """Along one axis: the pixels that a box covers, and how each blends two cells of the padded mask."""

    pixels: slice
    before: Array
    after: Array
    share: Array  # of `after`


@np.errstate(all="ignore")
def paste_masks(masks: Array, boxes: Array, height: int, width: int, padding: int, threshold: float | None) -> Array:
    real = compute_type(masks, boxes).type
    shape = (len(masks), 1, height, width)
    result = np.zeros(shape, masks.dtype) if threshold is None else np.full(shape, real(threshold) < 0)
    for image, mask, box in zip(result[:, 0], masks[:, 0], boxes.astype(real), strict=True):
        y, x = _stretches(box, mask.shape, (height, width), padding)
        cells = np.pad(mask.astype(real), padding)
        rows = cells[:, x.before] * (1 - x.share) + cells[:, x.after] * x.share
        values = rows[y.before] * (1 - y.share[:, None]) + rows[y.after] * y.share[:, None]
        image[y.pixels, x.pixels] = values if threshold is None else values > real(threshold)
    return result


@np.errstate(all="ignore")
def paste_masks_backward(grad: Array, boxes: Array, rows: int, columns: int, padding: int) -> Array:
    result = np.zeros((len(grad), 1, rows, columns))
    for mask, image, box in zip(result[:, 0], grad[:, 0], boxes.astype(compute_type(grad, boxes)), strict=True):
        y, x = _stretches(box, mask.shape, image.shape, padding)
        spread = _spread(_spread(image[y.pixels, x.pixels], y, rows + 2 * padding).T, x, columns + 2 * padding).T
        mask[:] = spread[padding : padding + rows, padding : padding + columns]
    return result


def _spread(values: Array, stretch: Stretch, cells: int) -> Array:
    """The transpose of stretching along axis 0."""
    result, shares = np.zeros((cells, values.shape[1])), np.concatenate([1 - stretch.share, stretch.share])
    used = np.flatnonzero(shares > 0)
    targets = np.concatenate([stretch.before, stretch.after])[used]
    add_rows(result, targets, shares[used], np.ascontiguousarray(values), used % max(len(values), 1))
    return result


def _stretches(box: Array, cells: tuple[int, ...], pixels: tuple[int, ...], padding: int) -> list[Stretch]:
    """For y, then x. The box grows with the padding, and its corners are cut to whole pixels that belong to it."""
    real, low, high = box.dtype.type, box[1::-1], box[:1:-1]
    sizes = np.array(cells, real) + real(2 * padding)
    centre, reach = (high + low) / 2, (high - low) / 2 * (sizes / np.array(cells, real))
    firsts, lasts = np.trunc(centre - reach), np.trunc(centre + reach)
    if not np.isfinite(lasts - firsts).all():
        firsts, lasts = np.ones(2, real), np.zeros(2, real)
    stretches = []
    for first, last, size, extent in zip(firsts, lasts, sizes, pixels, strict=True):
        start = int(np.clip(first, 0, extent))
        stop = max(int(np.clip(last + 1, 0, extent)), start)
        whole, share = _positions(np.arange(start, stop, dtype=real) - first + 0.5, size, last - first + real(1))
        before, end = whole.clip(0, size - real(1)).astype(np.int64), int(size) - 1
        share = np.where((whole >= 0) & (before < end), share, 0)
        stretches.append(Stretch(slice(start, stop), before, np.minimum(before + 1, end), share))
    return stretches


def _positions(centres: Array, cells: Array, pixels: Array) -> tuple[Array, Array]:
    """`centres * cells / pixels - 0.5` as a whole number and a fraction, which gets back what float32 rounded off."""
    step = cells / pixels
    whole, fraction = np.divmod(step * centres - 0.5, 1)
    if centres.dtype == np.float64:
        return whole, fraction
    exact_step = np.float64(step)  # its products with float32 numbers are exact
    step_error = np.float32(cells - exact_step * pixels) / pixels
    product_error = (exact_step * centres.astype(np.float64) - step * centres).astype(np.float32)
    carry, fraction = np.divmod(fraction + (product_error + step_error * centres), 1)
    return whole + carry, fraction


def masks_to_boxes(masks: Array) -> Array:
    boxes = np.zeros((len(masks), 4), np.float32)
    for box, mask in zip(boxes, masks, strict=True):
        present = mask != 0
        columns, rows = np.flatnonzero(present.any(axis=0)), np.flatnonzero(present.any(axis=1))
        if len(rows):
            box[:] = columns[0], rows[0], columns[-1], rows[-1]
    return boxes
