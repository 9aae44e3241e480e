"""Turned copies of a convolution's filters. Both passes gather, so no table of indices can cause a race."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix

FILTERS, ENTRIES = tl.constexpr(32), tl.constexpr(16)


class Sizes(NamedTuple):
    filters: Any  # outputs * inputs
    inputs: Any
    entries: Any  # of a filter
    rotations: Any


@triton.jit
def _own_block(program, sizes) -> tuple[tl.tensor, tl.tensor]:
    blocks = tl.cdiv(sizes.entries, ENTRIES)
    return program // blocks * FILTERS + tl.arange(0, FILTERS), program % blocks * ENTRIES + tl.arange(0, ENTRIES)


@triton.jit
def _turned_row(filter, rotation, sizes) -> tl.tensor:
    """In the result, as [outputs, rotations, inputs]."""
    return ((filter // sizes.inputs).to(tl.int64) * sizes.rotations + rotation) * sizes.inputs + filter % sizes.inputs


@kernel()
def rotated_filter_kernel(out, weight, indices, sizes) -> None:
    rotation = (tl.program_id(0) % sizes.rotations).to(tl.int64)
    filter, entry = _own_block(tl.program_id(0) // sizes.rotations, sizes)
    source, first = tl.full((ENTRIES,), -1, tl.int32), 0
    while first < sizes.entries:
        some = first + tl.arange(0, ENTRIES)
        at = indices.data + some.to(tl.int64) * indices.row_stride + rotation * indices.column_stride
        lands = tl.load(at, some < sizes.entries, 0).to(tl.int64)[None, :] == entry[:, None] + 1
        source = tl.maximum(source, tl.max(tl.where(lands, some[None, :], -1), 1))
        first += ENTRIES
    wanted = (filter < sizes.filters)[:, None] & (entry < sizes.entries)[None, :]
    at = (
        weight.data
        + filter.to(tl.int64)[:, None] * weight.row_stride
        + source.to(tl.int64)[None, :] * weight.column_stride
    )
    values = tl.load(at, wanted & (source >= 0)[None, :], 0)
    tl.store(out + _turned_row(filter, rotation, sizes)[:, None] * sizes.entries + entry[None, :], values, wanted)


@kernel()
def rotated_filter_backward_kernel(out, grad, indices, sizes, DTYPE: tl.constexpr) -> None:
    filter, entry = _own_block(tl.program_id(0), sizes)
    wanted = (filter < sizes.filters)[:, None] & (entry < sizes.entries)[None, :]
    total, rotation = tl.zeros((FILTERS, ENTRIES), DTYPE), tl.full((), 0, tl.int64)
    while rotation < sizes.rotations:
        at = indices.data + entry.to(tl.int64) * indices.row_stride + rotation * indices.column_stride
        target = tl.load(at, entry < sizes.entries, 0).to(tl.int64)[None, :] - 1
        source = (
            grad.data + _turned_row(filter, rotation, sizes)[:, None] * grad.row_stride + target * grad.column_stride
        )
        total += tl.load(source, wanted & (target >= 0) & (target < sizes.entries), 0).to(DTYPE)
        rotation += 1
    tl.store(out + filter.to(tl.int64)[:, None] * sizes.entries + entry[None, :], total, wanted)


def _arguments(weight: Tensor, values: Tensor, indices: Tensor) -> tuple[int, tuple[Matrix, Matrix, Sizes]]:
    """The programs that cover `weight`, and `values` and `indices` as matrices with a side of a filter's entries."""
    table = indices.flatten(0, 2)
    sizes, rows = (
        Sizes(weight.shape[0] * weight.shape[1], weight.shape[1], *table.shape),
        values.reshape(-1, len(table)),
    )
    programs = cdiv(sizes.filters, FILTERS.value) * cdiv(sizes.entries, ENTRIES.value)
    return programs, (Matrix(rows, *rows.stride()), Matrix(table, *table.stride()), sizes)


def active_rotated_filter(input: Tensor, indices: Tensor) -> Tensor:
    outputs, inputs, orientations, height, width = input.shape
    out = input.new_empty(outputs * indices.shape[3], inputs * orientations, height, width)
    if out.numel():
        programs, arguments = _arguments(input, input, indices)
        rotated_filter_kernel.launch((programs * indices.shape[3],), out, *arguments)
    return out


def active_rotated_filter_backward(grad: Tensor, indices: Tensor) -> Tensor:
    orientations, height, width, rotations = indices.shape
    out = grad.new_empty(grad.shape[0] // rotations, grad.shape[1] // orientations, orientations, height, width)
    if out.numel():
        programs, arguments = _arguments(out, grad, indices)
        rotated_filter_backward_kernel.launch((programs,), out, *arguments, triton_dtype(grad))
    return out
