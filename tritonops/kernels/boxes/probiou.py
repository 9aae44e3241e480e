"""ProbIoU, for all pairs or row by row. The arithmetic of one pair is in `_gaussians`.

Preparing a box takes float64. So for a matrix a program is one warp, in which each lane prepares one box of either set,
and the boxes of one set are then handed round.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes import _gaussians
from tritonops.kernels.boxes._gaussian_gradient import by_numbers, probiou_gradient
from tritonops.kernels.boxes._gaussians import Gaussians, gaussians_of, load_five
from tritonops.kernels.boxes._matrices import as_matrices, column_chunks, matrix_sizes, row_starts, unravel_program
from tritonops.kernels.common.arithmetic import cdiv, rounded
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix

LANES = tl.constexpr(32)
PAIRS = tl.constexpr(128)


@kernel(threads=32)
def _probiou_kernel(first, second, out, rows, columns, eps: tl.float64) -> None:
    """A lane owns a column of the tile."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    batch, row_tile, column_tile = unravel_program(tl.cdiv(rows, LANES), tl.cdiv(columns, LANES))
    lanes, first_row = tl.arange(0, LANES), row_tile * LANES
    column = column_tile * LANES + lanes
    a = gaussians_of(_load(first, batch, tl.minimum(first_row + lanes, rows - 1), DTYPE))
    b = gaussians_of(_load(second, batch, tl.minimum(column, columns - 1), DTYPE))
    out += (batch * rows + first_row) * columns + column
    rounded_eps, lane = rounded(eps, DTYPE), 0
    while lane < tl.minimum(rows - first_row, LANES):
        tl.store(out, _gaussians.probiou(_from_lane(a, lane), b, rounded_eps), column < columns)
        out += columns
        lane += 1


@kernel(threads=32)
def _probiou_backward_kernel(grad, first, second, sums, rows, columns, chunks, chunk_columns, eps: tl.float64) -> None:
    """A lane owns a row, and sums its gradient over one chunk of columns into `sums` [batch, chunks, rows, 5]."""
    DTYPE: tl.constexpr = sums.dtype.element_ty
    batch, chunk, row_tile = unravel_program(chunks, tl.cdiv(rows, LANES))
    lanes = tl.arange(0, LANES)
    row = row_tile * LANES + lanes
    box, grad_rows = _load(first, batch, tl.minimum(row, rows - 1), DTYPE), row_starts(grad, batch, row)
    a, rounded_eps, zero = gaussians_of(box), rounded(eps, DTYPE), tl.zeros((LANES,), DTYPE)
    total = zero, zero, zero, zero, zero
    start = chunk * chunk_columns
    end = tl.minimum(start + chunk_columns, columns)
    while start < end:
        b = gaussians_of(_load(second, batch, tl.minimum(start + lanes, end - 1), DTYPE))
        lane = 0
        while lane < tl.minimum(end - start, LANES):
            upstream = tl.load(grad_rows + (start + lane) * grad.column_stride, row < rows, 0)
            term = probiou_gradient(a, _from_lane(b, lane), upstream, rounded_eps)
            total = total[0] + term[0], total[1] + term[1], total[2] + term[2], total[3] + term[3], total[4] + term[4]
            lane += 1
        start += LANES
    _store(sums + ((batch * chunks + chunk) * rows + row) * 5, by_numbers(total, box, a), row < rows)


@kernel()
def _paired_probiou_kernel(grad, first, second, out, pairs, eps: tl.float64) -> None:
    """Stores each pair's IoU or, given `grad`, the gradient of its first box."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    pair = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    row = tl.minimum(pair, pairs - 1)
    box = load_five(first.data + row * first.row_stride, first.column_stride, None, DTYPE)
    a = gaussians_of(box)
    b = gaussians_of(load_five(second.data + row * second.row_stride, second.column_stride, None, DTYPE))
    if grad is None:
        tl.store(out + pair, _gaussians.probiou(a, b, rounded(eps, DTYPE)), pair < pairs)
    else:
        gradient = probiou_gradient(a, b, tl.load(grad + row), rounded(eps, DTYPE))
        _store(out + pair * 5, by_numbers(gradient, box, a), pair < pairs)


@triton.jit
def _load(boxes, batch, index, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    return load_five(row_starts(boxes, batch, index), boxes.column_stride, None, DTYPE)


@triton.jit
def _store(at, numbers, mask) -> None:
    for i in tl.static_range(5):
        tl.store(at + i, numbers[i], mask)


@triton.jit
def _from_lane(boxes, lane) -> Gaussians:
    """Within a warp, a gather is a shuffle."""
    index = tl.full((LANES,), lane, tl.int32)
    return Gaussians(
        tl.gather(boxes.x, index, 0),
        tl.gather(boxes.y, index, 0),
        tl.gather(boxes.long, index, 0),
        tl.gather(boxes.short, index, 0),
        tl.gather(boxes.cos_head, index, 0),
        tl.gather(boxes.cos_tail, index, 0),
        tl.gather(boxes.sin_head, index, 0),
        tl.gather(boxes.sin_tail, index, 0),
    )


def probiou(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    batch, rows, columns = matrix_sizes(boxes1, boxes2)
    out = boxes1.new_empty(*batch, rows, columns, dtype=compute_dtype(boxes1, boxes2))
    if programs := math.prod(batch) * cdiv(rows, LANES.value) * cdiv(columns, LANES.value):
        first, second = as_matrices(boxes1, batch), as_matrices(boxes2, batch)
        _probiou_kernel.launch((programs,), first, second, out, rows, columns, eps)
    return out


def probiou_backward(grad: Tensor, boxes: Tensor, others: Tensor, eps: float) -> Tensor:
    *batch, rows, columns = grad.shape
    if not grad.numel():
        return grad.new_zeros(*batch, rows, 5)
    row_programs = math.prod(batch) * cdiv(rows, LANES.value)
    chunks, chunk_columns = column_chunks(row_programs, columns, LANES.value, min_tiles=1, terms_per_tile=LANES.value)
    sums = grad.new_empty(*batch, chunks, rows, 5)
    _probiou_backward_kernel.launch(
        (row_programs * chunks,), as_matrices(grad, batch), as_matrices(boxes, batch), as_matrices(others, batch),
        sums, rows, columns, chunks, chunk_columns, eps,
    )  # fmt: skip
    return sums.sum(-3) if chunks > 1 else sums.squeeze(-3)


def paired_probiou(boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    if boxes1.shape != boxes2.shape:
        boxes1, boxes2 = torch.broadcast_tensors(boxes1, boxes2)
    out = boxes1.new_empty(boxes1.shape[:-1], dtype=compute_dtype(boxes1, boxes2))
    return _fill_pairs(out, None, boxes1, boxes2, eps)


def paired_probiou_backward(grad: Tensor, boxes: Tensor, others: Tensor, eps: float) -> Tensor:
    out = grad.new_empty(*grad.shape, 5)
    return _fill_pairs(out, grad.contiguous(), boxes.expand_as(out), others.expand_as(out), eps)


def _fill_pairs(out: Tensor, grad: Tensor | None, boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
    if pairs := boxes1.numel() // 5:
        first, second = boxes1.reshape(pairs, 5), boxes2.reshape(pairs, 5)
        _paired_probiou_kernel.launch(
            (cdiv(pairs, PAIRS.value),), grad, Matrix(first, *first.stride()), Matrix(second, *second.stride()), out,
            pairs, eps,
        )  # fmt: skip
    return out
