"""Turned copies of a convolution's filters. Both passes gather, so no table of indices can cause a race."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv, triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix

INPUTS, ENTRIES = tl.constexpr(64), tl.constexpr(16)


class Sizes(NamedTuple):
    inputs: Any
    entries: Any  # of a filter
    rotations: Any


@triton.jit
def _own_block(sizes) -> tuple[tl.tensor, ...]:
    """One output of the result, a block of its inputs [I, 1] and of their entries [1, E], and which of these exist."""
    input_blocks, entry_blocks = tl.cdiv(sizes.inputs, INPUTS), tl.cdiv(sizes.entries, ENTRIES)
    rest, entry = tl.program_id(0) // entry_blocks, tl.program_id(0) % entry_blocks * ENTRIES + tl.arange(0, ENTRIES)
    input, entry = rest % input_blocks * INPUTS + tl.arange(0, INPUTS)[:, None], entry[None, :]
    return (rest // input_blocks).to(tl.int64), input, entry, (input < sizes.inputs) & (entry < sizes.entries)


@kernel()
def rotated_filter_kernel(out, weight, indices, sizes) -> None:
    turned, input, entry, wanted = _own_block(sizes)
    output, rotation = turned // sizes.rotations, turned % sizes.rotations
    source, first = tl.full((1, ENTRIES), -1, tl.int32), 0
    while first < sizes.entries:
        some = first + tl.arange(0, ENTRIES)[:, None]
        at = indices.data + some.to(tl.int64) * indices.row_stride + rotation * indices.column_stride
        lands = tl.load(at, some < sizes.entries, 0).to(tl.int64) == entry + 1
        source = tl.maximum(source, tl.max(tl.where(lands, some, -1), 0, keep_dims=True))
        first += ENTRIES
    filters = weight.data + (output * sizes.inputs + input) * weight.row_stride
    values = tl.load(filters + source.to(tl.int64) * weight.column_stride, wanted & (source >= 0), 0)
    tl.store(out + (turned * sizes.inputs + input) * sizes.entries + entry, values, wanted)


@kernel()
def rotated_filter_backward_kernel(out, grad, indices, sizes, DTYPE: tl.constexpr) -> None:
    output, input, entry, wanted = _own_block(sizes)
    total, rotation = tl.zeros((INPUTS, ENTRIES), DTYPE), tl.full((), 0, tl.int64)
    while rotation < sizes.rotations:
        at = indices.data + entry.to(tl.int64) * indices.row_stride + rotation * indices.column_stride
        target = tl.load(at, entry < sizes.entries, 0).to(tl.int64) - 1
        filters = grad.data + ((output * sizes.rotations + rotation) * sizes.inputs + input) * grad.row_stride
        inside = wanted & (target >= 0) & (target < sizes.entries)
        total += tl.load(filters + target * grad.column_stride, inside, 0).to(DTYPE)
        rotation += 1
    tl.store(out + (output * sizes.inputs + input) * sizes.entries + entry, total, wanted)


def _arguments(weight: Tensor, values: Tensor, indices: Tensor) -> tuple[int, tuple[Matrix, Matrix, Sizes]]:
    """The programs that cover `weight`, and `values` and `indices` as matrices with a side of a filter's entries."""
    table = indices.flatten(0, 2)
    sizes, rows = Sizes(weight.shape[1], *table.shape), values.reshape(-1, len(table))
    programs = weight.shape[0] * cdiv(sizes.inputs, INPUTS.value) * cdiv(sizes.entries, ENTRIES.value)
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
