"""Masks to bits and back. A program packs one band, so it knows the band's span and area without atomics.

A resized value lives only in a register. Most of an image is far from its object, so the program first looks for the
cells that could raise a pixel above the threshold, and blends only the tiles that they reach.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.boxes._loading import load_four
from tritonops.kernels.common.arithmetic import all_finite, cdiv, divide, rounded, triton_dtype
from tritonops.kernels.common.bits import low_bits
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start
from tritonops.kernels.common.views import Matrices, Matrix
from tritonops.kernels.masks._words import band_grid, load_words, no_summary, record_of, store_summary, store_words
from tritonops.kernels.masks.outputs import empty_words

COLUMNS = tl.constexpr(256)
SCANNED_ROWS = tl.constexpr(4)


@triton.jit
def _window(boxes, mask, height, width) -> tuple[tl.tensor, ...]:
    """The first column and row inside the mask's box, and the first ones past it."""
    if boxes is None:
        return tl.full((), 0, tl.int32), tl.full((), 0, tl.int32), width, height
    else:
        DTYPE: tl.constexpr = tl.float64 if boxes.data.dtype.element_ty == tl.float64 else tl.float32
        x1, y1, x2, y2 = load_four(boxes.data + mask * boxes.row_stride, boxes.column_stride, None, DTYPE)
        finite = all_finite((x1, y1, x2, y2))
        return _edge(x1, width, finite), _edge(y1, height, finite), _edge(x2, width, finite), _edge(y2, height, finite)


@triton.jit
def _edge(place, pixels, finite) -> tl.tensor:
    return tl.ceil(tl.minimum(tl.maximum(tl.where(finite, place, 0), 0), pixels.to(place.dtype))).to(tl.int32)


@triton.jit
def _above(values, threshold) -> tl.tensor:
    if values.dtype.is_int() and values.dtype.primitive_bitwidth <= 16:  # the same verdict, without a conversion each
        return values.to(tl.int32) > tl.floor(tl.minimum(tl.maximum(threshold, -(2**16)), 2**16)).to(tl.int32)
    else:
        return values.to(threshold.dtype) > threshold


@triton.jit
def _thresholded(image, masks, top, x, height, width, threshold) -> tl.tensor:
    """The words of columns `x`. Past the last row, they repeat it."""
    word = tl.zeros(x.shape, tl.uint32)
    pixels = image + top.to(tl.int64) * masks.row_stride + x.to(tl.int64) * masks.column_stride
    for bit in tl.static_range(32):
        word |= _above(tl.load(pixels, x < width), threshold).to(tl.uint32) << bit
        pixels += tl.where(top + bit + 1 < height, masks.row_stride, 0)
    return word


@triton.jit
def _taps(pixel, step, cells) -> tuple[tl.tensor, ...]:
    """The two cells that a pixel blends along one axis, and the second's share."""
    place = tl.maximum(step * (pixel.to(step.dtype) + 0.5) - 0.5, 0)
    before = tl.minimum(place, (cells - 1).to(step.dtype)).to(tl.int32)
    return before, tl.minimum(before + 1, cells - 1), tl.minimum(place - before.to(step.dtype), 1)


@triton.jit
def _loud_columns(image, masks, first_row, last_row, columns, threshold) -> tuple[tl.tensor, tl.tensor]:
    """The first and last column in those rows with a cell that a blend, with its rounding, could leave above it."""
    quiet = tl.where(threshold == 0, 0, threshold - tl.abs(threshold) * 2.0**-18 - 1e-30)
    first, last = tl.full((COLUMNS,), columns, tl.int32), tl.full((COLUMNS,), -1, tl.int32)
    left = 0
    while left < columns:
        x = tl.multiple_of(left, COLUMNS) + tl.arange(0, COLUMNS)
        cells, loud, row = image + x.to(tl.int64) * masks.column_stride, x < 0, first_row
        while row <= last_row:
            for step in tl.static_range(SCANNED_ROWS):
                line = tl.minimum(row + step, last_row).to(tl.int64) * masks.row_stride
                loud |= tl.load(cells + line, x < columns).to(threshold.dtype) > quiet
            row += SCANNED_ROWS
        loud &= x < columns
        first, last = tl.where(loud, tl.minimum(first, x), first), tl.where(loud, x, last)
        left += COLUMNS
    return tl.min(first), tl.max(last)


@triton.jit
def _blend_row(lefts, rights, share, offset) -> tl.tensor:
    return tl.load(lefts + offset).to(share.dtype) * (1 - share) + tl.load(rights + offset).to(share.dtype) * share


@triton.jit
def _resized(image, masks, top, x_taps, y_step, rows, threshold) -> tl.tensor:
    """The words of the columns with `x_taps`. A row of cells is blended once for all the pixels that need it."""
    left, right, x_share = x_taps
    lefts, rights = image + left.to(tl.int64) * masks.column_stride, image + right.to(tl.int64) * masks.column_stride
    word, upper, lower, held = tl.zeros(left.shape, tl.uint32), tl.zeros_like(x_share), tl.zeros_like(x_share), -2
    for bit in tl.range(32):
        before, after, share = _taps(top + bit, y_step, rows)
        if before != held:
            if before == held + 1:
                upper = lower
            else:
                upper = _blend_row(lefts, rights, x_share, before.to(tl.int64) * masks.row_stride)
            lower, held = _blend_row(lefts, rights, x_share, after.to(tl.int64) * masks.row_stride), before
        word |= tl.where(upper * (1 - share) + lower * share > threshold, tl.full((), 1, tl.uint32) << bit, 0)
    return word


@kernel(
    threads=64, aligned=["masks.data", "masks.batch_stride", "masks.row_stride", "columns"],
    unit=["masks.column_stride"],
)  # fmt: skip
def _pack_kernel(
    masks, boxes, words, rows, columns, height, width, threshold: tl.float64, DTYPE: tl.constexpr, RESIZE: tl.constexpr
) -> None:
    mask, top = list_and_start(height, 32)
    image, level = masks.data + mask * masks.batch_stride, rounded(threshold, DTYPE)
    x1, y1, x2, y2 = _window(boxes, mask, height, width)
    wanted_rows = low_bits(y2 - top) ^ low_bits(tl.minimum(y1, y2) - top)
    if RESIZE:
        y_step, x_step = divide(rows.to(DTYPE), height.to(DTYPE)), divide(columns.to(DTYPE), width.to(DTYPE))
        first_row, last_row = _taps(top, y_step, rows)[0], _taps(top + 31, y_step, rows)[1]
        scanned = tl.where(wanted_rows != 0, last_row, -1)
        first_loud, last_loud = _loud_columns(image, masks, first_row, scanned, columns, level)

    record, summary = record_of(words, mask, height, width), no_summary(width, COLUMNS)
    left = 0
    while left < width:
        x, word = tl.multiple_of(left, COLUMNS) + tl.arange(0, COLUMNS), tl.zeros((COLUMNS,), tl.uint32)
        if wanted_rows != 0 and left < x2 and left + COLUMNS > x1:
            if RESIZE:
                first_cell, last_cell = _taps(left, x_step, columns)[0], _taps(left + COLUMNS - 1, x_step, columns)[1]
                if first_cell <= last_loud and last_cell >= first_loud:
                    word = _resized(image, masks, top, _taps(x, x_step, columns), y_step, rows, level)
            else:
                word = _thresholded(image, masks, top, x, rows, columns, level)
        word = tl.where((x >= x1) & (x < x2), word & wanted_rows, 0)
        summary = store_words(record, top // 32, x, word, summary, height, width)
        left += COLUMNS
    store_summary(record, top // 32, summary, height)


@kernel(threads=64, aligned=["width"])
def _unpack_kernel(words, out, height, width) -> None:
    mask, top = list_and_start(height, 32)
    x = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    word = load_words(record_of(words, mask, height, width), top // 32, x, height, width)
    pixels = out + (mask * height + top) * width + x
    for bit in tl.static_range(32):
        tl.store(pixels + bit * width, (word >> bit) & 1 != 0, (x < width) & (top + bit < height))


def pack_masks(masks: Tensor, height: int, width: int, threshold: float, boxes: Tensor | None) -> Tensor:
    count, rows, columns = masks.shape
    words = empty_words(masks, count, height, width)
    if count and height:
        _pack_kernel.launch(
            band_grid(count, height), Matrices(masks, *masks.stride()),
            None if boxes is None else Matrix(boxes, *boxes.stride()), words, rows, columns, height, width, threshold,
            triton_dtype(masks), width > 0 and (rows != height or columns != width),
        )  # fmt: skip
    return words


def unpack_masks(masks: Tensor, height: int, width: int) -> Tensor:
    count = masks.shape[0]
    out = masks.new_empty(count, height, width, dtype=torch.bool)
    if count and height and width:
        grid = (*band_grid(count, height), cdiv(width, COLUMNS.value))
        _unpack_kernel.launch(grid, masks.contiguous(), out, height, width)
    return out
