"""Farthest point sampling. Each sample depends on the last, so one program takes a whole cloud through all steps.

A point's gap is the `bits_of` its distance to the nearest sample so far, or one of two marks below every distance. The
first block of a cloud stays in registers. The others are read at each step from a copy with a plane for each
coordinate, padded to whole blocks, so that their loads are vectors without masks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.common.arithmetic import INFINITY, all_finite, cdiv
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrices
from tritonops.kernels.points._clouds import Stack, bits_of, extent_of_cloud, load_points, squared_distance, stack_of

NOT_FINITE, TAKEN = tl.constexpr(-1), tl.constexpr(-2)
SMALL_BLOCK, LARGE_BLOCK, POINTS_PER_THREAD = 1024, 4096, 4


@triton.jit
def _load_entries(matrices, cloud, row, column, count, DTYPE: tl.constexpr) -> tl.tensor:
    at = matrices.data + cloud * matrices.batch_stride + row.to(tl.int64) * matrices.row_stride
    return tl.load(at + column.to(tl.int64) * matrices.column_stride, column < count, 0).to(DTYPE)


@triton.jit
def _gaps_in_row(matrices, cloud, row, column, count, DTYPE: tl.constexpr) -> tl.tensor:
    distance = _load_entries(matrices, cloud, row, column, count, DTYPE)
    return bits_of(tl.where(distance > 0, distance, tl.where(distance <= 0, 0, INFINITY).to(DTYPE)))


@triton.jit
def _load_planes(planes, length, index) -> tuple[tl.tensor, ...]:
    return tl.load(planes + length + index), tl.load(planes + 2 * length + index), tl.load(planes + 3 * length + index)


@kernel()
def farthest_kernel(out, workspace, source, stack, count, samples, MATRIX: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """`source` has each cloud's points, or the `MATRIX` of their distances. A `stack` divides `count` and `samples`."""
    DTYPE: tl.constexpr = workspace.dtype.element_ty
    cloud, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if stack is None:
        first, first_block = 0, cloud * tl.cdiv(count, BLOCK)
        out += cloud * samples
    else:
        first, count = extent_of_cloud(stack.point_counts, cloud, count)
        first_sample, samples = extent_of_cloud(stack.row_counts, cloud, samples)
        first_block = first // BLOCK + cloud  # a spare block for each cloud leaves room for its padding
        out += first_sample
    length = tl.cdiv(count, BLOCK).to(tl.int64) * BLOCK
    planes = workspace + first_block * (BLOCK * (1 if MATRIX else 4))
    unreached = bits_of(tl.full((BLOCK,), INFINITY, DTYPE))
    gaps = planes.to(tl.pointer_type(unreached.dtype))

    # Each lane keeps its widest gap, and the start of the first block that has it.
    widest, widest_start = tl.full((BLOCK,), TAKEN, unreached.dtype), tl.zeros((BLOCK,), tl.int32)
    start = 0
    while start < count:
        index = start + lane
        if MATRIX:
            finite = all_finite((_load_entries(source, cloud, index, index, count, DTYPE),))
        else:
            point = load_points(source, cloud, first + index, index < count, DTYPE)
            finite = all_finite(point)
            for axis in tl.static_range(3):
                tl.store(planes + (axis + 1) * length + index, tl.where(finite, point[axis], 0))
        gap = tl.where(index < count, tl.where(finite, unreached, NOT_FINITE), TAKEN)
        tl.store(gaps + index, gap)
        widest, widest_start = tl.maximum(widest, gap), tl.where(gap > widest, start, widest_start)
        start += BLOCK
    tl.debug_barrier()
    held_gap = tl.load(gaps + lane)
    if not MATRIX:
        held = _load_planes(planes, length, lane)

    step = 0
    while step < tl.minimum(samples, count):
        chosen = tl.min(tl.where(widest == tl.max(widest), widest_start + lane, count))
        tl.store(out + step, first + chosen)
        if MATRIX:
            held_gap = tl.minimum(held_gap, _gaps_in_row(source, cloud, chosen, lane, count, DTYPE))
        else:
            sample = _load_planes(planes, length, chosen)
            held_gap = tl.minimum(held_gap, bits_of(squared_distance(held, sample)))
        held_gap = tl.where(lane == chosen, TAKEN, held_gap)
        if chosen >= BLOCK:
            tl.debug_barrier()  # another thread has stored this gap
            tl.store(gaps + chosen, TAKEN)
            tl.debug_barrier()

        widest, widest_start = held_gap, tl.zeros((BLOCK,), tl.int32)
        block = 1
        while block * BLOCK < count:
            index = block * BLOCK + lane
            if MATRIX:
                gap = _gaps_in_row(source, cloud, chosen, index, count, DTYPE)
            else:
                gap = bits_of(squared_distance(_load_planes(planes, length, index), sample))
            gap = tl.minimum(gap, tl.load(gaps + index))
            tl.store(gaps + index, gap)
            widest, widest_start = tl.maximum(widest, gap), tl.where(gap > widest, block * BLOCK, widest_start)
            block += 1
        step += 1
    while step < samples:
        tl.store(out + step + lane, tl.where(count > 0, first, -1), step + lane < samples)
        step += BLOCK


def _launch(out: Tensor, source: Matrices, stack: Stack | None, clouds: int, count: int, matrix: bool) -> None:
    block = SMALL_BLOCK if count <= SMALL_BLOCK * (1 if stack is None else clouds) else LARGE_BLOCK
    blocks = clouds * cdiv(count, block) if stack is None else count // block + clouds
    workspace = out.new_empty(blocks, 1 if matrix else 4, block, dtype=compute_dtype(source.data))
    farthest_kernel.launch(
        (clouds,), out, workspace, source, stack, count, out.shape[-1], matrix, block,
        threads=block // POINTS_PER_THREAD,
    )  # fmt: skip


def _sample(source: Tensor, samples: int, matrix: bool) -> Tensor:
    clouds, count, _ = source.shape
    out = source.new_empty(clouds, samples, dtype=torch.int32)
    if not count:
        return out.fill_(-1)
    if clouds and samples:
        _launch(out, Matrices(source, *source.stride()), None, clouds, count, matrix)
    return out


def farthest_points(points: Tensor, samples: int) -> Tensor:
    return _sample(points, samples, matrix=False)


def farthest_by_distances(distances: Tensor, samples: int) -> Tensor:
    return _sample(distances, samples, matrix=True)


def stacked_farthest_points(points: Tensor, point_counts: Tensor, sample_counts: Tensor, samples: int) -> Tensor:
    out, stack = points.new_full((samples,), -1, dtype=torch.int32), stack_of(point_counts, sample_counts)
    if stack.clouds and points.shape[0] and samples:
        _launch(out, Matrices(points, 0, *points.stride()), stack, stack.clouds, points.shape[0], matrix=False)
    return out
