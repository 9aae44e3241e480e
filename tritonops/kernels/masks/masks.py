"""Instance masks. Pasting is bound by writing the image, so a tile that its box misses does nothing else."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.arithmetic import all_finite, cdiv, divide, rounded, triton_dtype
from tritonops.kernels.common.exact import add_compensated, product_error
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrices, Matrix

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(128)
CELLS, SUMMED_ROWS, BANDS = tl.constexpr(16), tl.constexpr(8), tl.constexpr(64)


@triton.jit
def _span(low, high, cells, padding) -> tuple[tl.tensor, ...]:
    """The first and last pixel of a side that has grown with the padding, and the padded mask's cells per pixel.

    That step is followed by what float32 rounded off it.
    """
    size = (cells + 2 * padding).to(low.dtype)
    centre, reach = (high + low) * 0.5, (high - low) * 0.5 * divide(size, cells.to(low.dtype))
    first, last = _truncate(centre - reach), _truncate(centre + reach)
    pixels = last - first + 1
    step = divide(size, pixels)
    if step.dtype == tl.float64:
        step_rest = tl.zeros_like(step)
    else:
        step_rest = divide(size - step * pixels - product_error(step, pixels, step * pixels), pixels)
    return first, last, step, step_rest


@triton.jit
def _truncate(x) -> tl.tensor:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def _load_spans(boxes, index, rows, columns, padding, DTYPE: tl.constexpr) -> tuple:
    x1, y1, x2, y2 = load_four(boxes.data + index * boxes.row_stride, boxes.column_stride, None, DTYPE)
    y_span, x_span = _span(y1, y2, rows, padding), _span(x1, x2, columns, padding)
    return y_span, x_span, all_finite((y_span[1] - y_span[0], x_span[1] - x_span[0]))


@triton.jit
def _taps(pixel, span, cells, padding) -> tuple[tl.tensor, ...]:
    """Whether the box covers each pixel, the two cells of the unpadded mask that it blends, and the second's share."""
    first, last, step, step_rest = span
    place, end = pixel.to(first.dtype), cells + 2 * padding - 1
    covered = (place >= first) & (place <= last)
    centre = place - first + 0.5
    product = step * centre
    whole = tl.floor(product - 0.5)
    share = product - 0.5 - whole
    if share.dtype != tl.float64:  # far into a large mask, the product has rounded away part of the share
        share += product_error(step, centre, product) + step_rest * centre
        whole, share = whole + tl.floor(share), share - tl.floor(share)
    before = tl.where(covered, tl.minimum(tl.maximum(whole, 0), end.to(whole.dtype)), 0).to(tl.int32)
    share = tl.where(covered & (whole >= 0) & (before < end), share, 0)
    return covered, before - padding, tl.minimum(before + 1, end) - padding, share


@triton.jit
def _blend_row(masks, mask, row, rows, x_taps, columns) -> tl.tensor:
    _, left, right, share = x_taps
    cells, exists = (
        masks.data + mask * masks.image_stride + row.to(tl.int64) * masks.y_stride,
        (row >= 0) & (row < rows),
    )
    first = tl.load(cells + left.to(tl.int64) * masks.x_stride, exists & (left >= 0) & (left < columns), 0)
    second = tl.load(cells + right.to(tl.int64) * masks.x_stride, exists & (right >= 0) & (right < columns), 0)
    return first.to(share.dtype) * (1 - share) + second.to(share.dtype) * share


@kernel(threads=256, aligned=["width"])  # for vector stores
def _paste_kernel(
    masks, boxes, out, rows, columns, padding, height, width, threshold: tl.float64,
    DTYPE: tl.constexpr, THRESHOLD: tl.constexpr,
) -> None:  # fmt: skip
    """Writes ROWS rows of one image."""
    mask, top = list_and_start(height, ROWS)
    y_span, x_span, finite = _load_spans(boxes, mask, rows, columns, padding, DTYPE)
    y = top + tl.arange(0, ROWS)[:, None]
    covered_rows, upper, lower, share = _taps(y, y_span, rows, padding)
    reached = finite and y_span[0] < top + ROWS and y_span[1] >= top
    out += (mask * height + y) * width
    left = 0
    while left < width:
        x = tl.multiple_of(left, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        inside = (y < height) & (x < width)
        if reached and x_span[0] < left + COLUMNS and x_span[1] >= left:
            x_taps = _taps(x, x_span, columns, padding)
            values = _blend_row(masks, mask, upper, rows, x_taps, columns) * (1 - share)
            values += _blend_row(masks, mask, lower, rows, x_taps, columns) * share
            _store_pixels(out + x, tl.where(covered_rows & x_taps[0], values, 0), inside, threshold, THRESHOLD)
        else:
            _store_pixels(out + x, tl.zeros((ROWS, COLUMNS), DTYPE), inside, threshold, THRESHOLD)
        left += COLUMNS


@triton.jit
def _store_pixels(out, values, mask, threshold, THRESHOLD: tl.constexpr) -> None:
    tl.store(out, values > rounded(threshold, values.dtype) if THRESHOLD else values, mask)


@triton.jit
def _weight(taps, cell) -> tl.tensor:
    covered, before, after, share = taps
    return tl.where(covered, tl.where(before == cell, 1 - share, 0) + tl.where(after == cell, share, 0), 0)


@triton.jit
def _pixel_range(span, low_cell, high_cell, extent) -> tuple[tl.tensor, tl.tensor]:
    """Pixels from the first to before the second include all that blend the padded mask's cells in that range."""
    first, last, step, _ = span
    slack = 2 + 1e-6 * (tl.abs(first) + tl.abs(last))
    start, stop = first + (low_cell - 0.5) / step - slack, first + (high_cell + 1.5) / step + slack
    start, stop, limit = tl.maximum(start, first), tl.minimum(stop, last + 1), extent.to(first.dtype)
    return tl.minimum(tl.maximum(start, 0), limit).to(tl.int32), tl.minimum(tl.maximum(stop, 0), limit).to(tl.int32)


@kernel(threads=32)
def _paste_backward_kernel(grad, boxes, result, rows, columns, padding, height, width, DTYPE: tl.constexpr) -> None:
    """CELLS cells of a mask's row gather from the pixels that blend them.

    Every thread works out the weights of the same rows of pixels, so few threads each take several columns.
    """
    line, first_cell = list_and_start(columns, CELLS)
    mask, row, cell = line // rows, (line % rows).to(tl.int32), first_cell + tl.arange(0, CELLS)
    y_span, x_span, finite = _load_spans(boxes, mask, rows, columns, padding, DTYPE)
    image, total = grad.data + mask * grad.image_stride, tl.zeros((CELLS,), DTYPE)
    if finite and y_span[0] <= y_span[1] and x_span[0] <= x_span[1]:
        top, bottom = _pixel_range(y_span, row + padding, row + padding, height)
        left, right = _pixel_range(x_span, first_cell + padding, first_cell + padding + CELLS - 1, width)
        total_lost = total
        while left < right:
            x = left + tl.arange(0, COLUMNS)
            sums, start = tl.zeros((COLUMNS,), DTYPE), top
            lost = sums
            while start < bottom:
                y = start + tl.arange(0, SUMMED_ROWS)[:, None]
                weight = _weight(_taps(y, y_span, rows, padding), row)
                pixels = image + y.to(tl.int64) * grad.y_stride + x.to(tl.int64) * grad.x_stride
                terms = tl.load(pixels, (weight > 0) & (y < bottom) & (x < right), 0).to(DTYPE) * weight
                sums, lost = add_compensated(sums, lost, tl.sum(terms, 0))
                start += SUMMED_ROWS
            weights = _weight(_taps(x[None, :], x_span, columns, padding), cell[:, None])
            shares = tl.where(weights > 0, weights * sums[None, :], 0)
            total, total_lost = add_compensated(total, total_lost, tl.sum(shares, 1))
            left += COLUMNS
    tl.store(result + line * columns + cell, total, cell < columns)


@kernel(aligned=["masks.data", "masks.batch_stride", "masks.row_stride", "width"], unit=["masks.column_stride"])
def _extent_kernel(masks, extents, height, width) -> None:
    """For ROWS rows of a mask, how far its pixels reach from the right, bottom, left and top; 0 if there are none."""
    mask, top = list_and_start(height, ROWS)
    y = top + tl.arange(0, ROWS)[:, None]
    lines = masks.data + mask * masks.batch_stride + y.to(tl.int64) * masks.row_stride
    from_right, from_left = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS, COLUMNS), tl.int32)
    left = 0
    while left < width:
        x = tl.multiple_of(left, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(lines + x.to(tl.int64) * masks.column_stride, (y < height) & (x < width), 0)
        present = (values.to(tl.float32) if values.dtype.is_bf16() else values) != 0
        from_right, from_left = (
            tl.maximum(from_right, tl.where(present, width - x, 0)),
            tl.where(present, x + 1, from_left),
        )
        left += COLUMNS
    occupied = tl.max(from_left, 1, keep_dims=True) > 0
    extents += 4 * tl.program_id(0).to(tl.int64)
    tl.store(extents, tl.max(from_right))
    tl.store(extents + 1, tl.max(tl.where(occupied, height - y, 0)))
    tl.store(extents + 2, tl.max(from_left))
    tl.store(extents + 3, tl.max(tl.where(occupied, y + 1, 0)))


@kernel(threads=32)
def _bounds_kernel(extents, boxes, bands, height, width) -> None:
    """One mask's box, from the extents of its bands of rows."""
    mask, side = tl.program_id(0).to(tl.int64), tl.arange(0, 4)
    reaches = tl.zeros((BANDS, 4), tl.int32)
    first = 0
    while first < bands:
        band = first + tl.arange(0, BANDS)[:, None]
        reaches = tl.maximum(reaches, tl.load(extents + 4 * (mask * bands + band) + side[None, :], band < bands, 0))
        first += BANDS
    reach = tl.max(reaches, 0)
    bound = tl.where(side < 2, tl.where(side == 0, width, height) - reach, reach - 1)
    tl.store(boxes + 4 * mask + side, tl.where(reach > 0, bound, 0))


def paste_masks(masks: Tensor, boxes: Tensor, height: int, width: int, padding: int, threshold: float | None) -> Tensor:
    count, _, rows, columns = masks.shape
    out = masks.new_empty(count, 1, height, width, dtype=masks.dtype if threshold is None else torch.bool)
    if count and height and width:
        _paste_kernel.launch(
            list_grid(count, height, ROWS.value), Maps(masks, *masks.stride()), Matrix(boxes, *boxes.stride()), out,
            rows, columns, padding, height, width, threshold or 0.0, triton_dtype(masks, boxes), threshold is not None,
            threads=tuning().paste_masks_threads,
        )  # fmt: skip
    return out


def paste_masks_backward(grad: Tensor, boxes: Tensor, rows: int, columns: int, padding: int) -> Tensor:
    count, _, height, width = grad.shape
    if not grad.numel():
        return grad.new_zeros(count, 1, rows, columns)
    result = grad.new_empty(count, 1, rows, columns)
    _paste_backward_kernel.launch(
        list_grid(count * rows, columns, CELLS.value), Maps(grad, *grad.stride()), Matrix(boxes, *boxes.stride()),
        result, rows, columns, padding, height, width, triton_dtype(grad, boxes),
    )  # fmt: skip
    return result


def masks_to_boxes(masks: Tensor) -> Tensor:
    count, height, width = masks.shape
    if not masks.numel():
        return masks.new_zeros(count, 4, dtype=torch.float32)
    bands = cdiv(height, ROWS.value)
    extents = masks.new_empty(count, bands, 4, dtype=torch.int32)
    _extent_kernel.launch((count * bands,), Matrices(masks, *masks.stride()), extents, height, width)
    boxes = masks.new_empty(count, 4, dtype=torch.float32)
    _bounds_kernel.launch((count,), extents, boxes, bands, height, width)
    return boxes
