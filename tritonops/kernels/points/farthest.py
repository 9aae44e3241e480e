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
from tritonops.kernels.points._clouds import bits_of, load_points, squared_distance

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
def farthest_kernel(out, workspace, source, count, samples, MATRIX: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """`source` has each cloud's points, or the `MATRIX` of their distances."""
    DTYPE: tl.constexpr = workspace.dtype.element_ty
    cloud, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    length = tl.cdiv(count, BLOCK).to(tl.int64) * BLOCK
    planes = workspace + cloud * length * (1 if MATRIX else 4)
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
            point = load_points(source, cloud, index, index < count, DTYPE)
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
        tl.store(out + cloud * samples + step, chosen)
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


def _sample(source: Tensor, samples: int, matrix: bool) -> Tensor:
    clouds, count, _ = source.shape
    out = source.new_empty(clouds, samples, dtype=torch.int32)
    if samples > count:
        out.fill_(0 if count else -1)
    if clouds and count and samples:
        block = SMALL_BLOCK if count <= SMALL_BLOCK else LARGE_BLOCK
        workspace = source.new_empty(
            clouds, 1 if matrix else 4, cdiv(count, block) * block, dtype=compute_dtype(source)
        )
        farthest_kernel.launch(
            (clouds,), out, workspace, Matrices(source, *source.stride()), count, samples, matrix, block,
            threads=block // POINTS_PER_THREAD,
        )  # fmt: skip
    return out


def farthest_points(points: Tensor, samples: int) -> Tensor:
    return _sample(points, samples, matrix=False)


def farthest_by_distances(distances: Tensor, samples: int) -> Tensor:
    return _sample(distances, samples, matrix=True)
