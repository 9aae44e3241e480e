"""The features of the points in each cell of each box, without atomics and without a list of any box's points.

Forward, a program owns a slab of one box's cells. It walks the cloud and queues the points that fall in its slab. It
pools those a batch at a time: each is linked to the one before it in its cell, and following links that double in
reach leaves the batch's result for a cell with the cell's last point, in at most 7 steps however they crowd.

A cell takes its points in order, so the index of its last one says which it took. Backward, each point therefore finds
its own cells again, and adds up their gradients in the order of the boxes.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.boxes._containers import containers_at, holding_bits, holds, load_containers, offset_in
from tritonops.kernels.common.arithmetic import INFINITY, cdiv, divide, rounded, triton_dtype
from tritonops.kernels.common.bits import lowest_bit
from tritonops.kernels.common.exact import add_compensated
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Matrices, Matrix
from tritonops.kernels.points._clouds import load_points
from tritonops.kernels.points._hits import BLOCK, STEPS, THREADS, append_hits, index_at, noted

BATCH, WIDTH = tl.constexpr(128), tl.constexpr(16)  # the points and channels that are pooled at once
QUEUE = tl.constexpr(2 * BLOCK.value)  # a ring, with room for a block beside a batch
FILLED = tl.constexpr(1024)
PROGRAMS_PER_PROCESSOR = 4
LANES = tl.constexpr(32)  # the points of a backward program, and the boxes that it prepares at once


class Grid(NamedTuple):
    """The cells of a box along each of its axes."""

    x: Any
    y: Any
    z: Any


class Cells(NamedTuple):
    """Each has a row for every cell of every box."""

    pooled: Any
    counts: Any
    lasts: Any
    winners: Any  # None for a mean
    sums: Any  # [cells, 2, channels]: the sum so far and what it lost. None for a maximum.
    members: Any  # None unless they are wanted


@triton.jit
def _cell_along(offset, half, cells) -> tl.tensor:
    size = tl.cast(cells, offset.dtype)
    position = divide(offset + half, divide(half + half, size))
    return tl.where(position >= 1, tl.minimum(position, size - 1), 0).to(tl.int32)


@triton.jit
def _cell_of(box, point, grid) -> tl.tensor:
    along, across, up = offset_in(box, point)
    column = _cell_along(along, box.half_dx, grid.x) * grid.y + _cell_along(across, box.half_dy, grid.y)
    return column * grid.z + _cell_along(up, box.half_dz, grid.z)


@triton.jit
def _fill(target, begin, end, value) -> None:
    place = tl.arange(0, FILLED)
    while begin < end:
        left = tl.minimum(end - begin, FILLED).to(tl.int32)
        tl.store(target + begin + place, tl.full((FILLED,), value, tl.int32), place < left)
        begin += FILLED


@triton.jit
def _company(cell) -> tuple[tl.tensor, ...]:
    """For each point of a batch: how many before it share its cell, the last of those or -1, and the last of all."""
    lane = tl.arange(0, BATCH)[None, :]
    rank, link, tail = tl.zeros_like(cell), tl.full(cell.shape, -1, tl.int32), tl.zeros_like(cell)
    start = 0
    while start < BATCH:
        other = start + tl.arange(0, 32)
        mate = tl.where(tl.gather(cell, other, 0)[:, None] == cell[None, :], other[:, None], -1)
        earlier = tl.where(other[:, None] < lane, mate, -1)
        rank += tl.sum(tl.where(earlier >= 0, 1, 0), 0)
        link, tail = tl.maximum(link, tl.max(earlier, 0)), tl.maximum(tail, tl.max(mate, 0))
        start += 32
    return rank, link, tail


@triton.jit
def _linked(link, values) -> tl.tensor:
    """The rows of `values` that the links name."""
    return tl.gather(values, tl.broadcast_to(tl.maximum(link, 0)[:, None], values.shape), 0)


@triton.jit
def _doubled(link) -> tl.tensor:
    return tl.where(link >= 0, tl.gather(link, tl.maximum(link, 0), 0), -1)


@triton.jit
def _sums_so_far(value, link, reach) -> tl.tensor:
    """For each point, over it and those before it in its cell, which are at most `reach` links away."""
    while reach > 0:
        value = tl.where((link >= 0)[:, None], _linked(link, value) + value, value)
        link, reach = _doubled(link), reach >> 1
    return value


@triton.jit
def _maxima_so_far(value, index, link, reach) -> tuple[tl.tensor, tl.tensor]:
    """Likewise, with the first point that has each."""
    value, winner = tl.where(value == value, value, -INFINITY), tl.broadcast_to(index[:, None], value.shape)
    while reach > 0:
        earlier = _linked(link, value)
        wins = (link >= 0)[:, None] & (earlier >= value)
        value, winner = tl.where(wins, earlier, value), tl.where(wins, _linked(link, winner), winner)
        link, reach = _doubled(link), reach >> 1
    return value, winner


@triton.jit
def _pool_batch(cells, first_cell, cell, index, features, channels, capacity) -> None:
    """Adds the points `index` to their `cell`s, of which -1 is none."""
    DTYPE: tl.constexpr = tl.float64 if features.data.dtype.element_ty == tl.float64 else tl.float32
    row, lane = first_cell + cell, tl.arange(0, BATCH)
    before = tl.load(cells.counts + row, cell >= 0, capacity)
    rank, link, tail = _company(cell)
    count = before + rank + 1
    taken = count <= capacity
    last = taken & ((count == capacity) | (tail == lane))
    reach = tl.max(tl.where(taken, rank, 0))
    tl.debug_barrier()
    tl.store(cells.counts + row, count, last)
    tl.store(cells.lasts + row, index, last)
    if cells.members is not None:
        tl.store(cells.members + row * capacity + (count - 1), index, taken)

    source = (features.data + index.to(tl.int64) * features.row_stride)[:, None]
    start = 0
    while start < channels:
        channel = (start + tl.arange(0, WIDTH))[None, :]
        present = channel < channels
        value = tl.load(source + channel.to(tl.int64) * features.column_stride, taken[:, None] & present, 0).to(DTYPE)
        at, stores, goes_on = (row * channels)[:, None] + channel, last[:, None] & present, (before > 0)[:, None]
        if cells.winners is None:
            sums = cells.sums + (2 * row * channels)[:, None] + channel
            total, lost = tl.load(sums, stores & goes_on, 0), tl.load(sums + channels, stores & goes_on, 0)
            total, lost = add_compensated(total, lost, _sums_so_far(value, link, reach))
            tl.debug_barrier()
            tl.store(sums, total, stores)
            tl.store(sums + channels, lost, stores)
            tl.store(cells.pooled + at, divide(total, count.to(DTYPE)[:, None]), stores)
        else:
            best = tl.load(cells.pooled + at, stores & goes_on, 0).to(DTYPE)
            best = tl.where(tl.load(cells.winners + at, stores & goes_on, -1) >= 0, best, -INFINITY)
            value, winner = _maxima_so_far(value, index, link, reach)
            tl.debug_barrier()
            tl.store(cells.pooled + at, value, stores & (value > best))
            tl.store(cells.winners + at, winner, stores & (value > best))
        start += WIDTH


@kernel(threads=THREADS.value, unit=["features.column_stride"])
def pool_cells_kernel(
    cells, queues, boxes, points, features, grid, box_count, slabs, point_count, channels, capacity,
    margin: tl.float64, DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    job = tl.program_id(0).to(tl.int64)
    queue, plane_cells = queues + job * QUEUE, grid.y * grid.z
    while job < box_count * tl.cast(slabs, tl.int64):
        box = load_containers(boxes, 0, job // slabs, DTYPE)
        slab, first_cell = (job % slabs).to(tl.int32), job // slabs * grid.x * plane_cells
        first_plane, end_plane = slab * grid.x // slabs, (slab + 1) * grid.x // slabs
        begin, end = first_cell + first_plane * plane_cells, first_cell + end_plane * plane_cells
        _fill(cells.counts, begin, end, 0)
        _fill(cells.lasts, begin, end, -1)
        _fill(cells.pooled, begin * channels, end * channels, 0)
        if cells.winners is not None:
            _fill(cells.winners, begin * channels, end * channels, -1)

        start = 0
        queued, pooled = start, start
        while start < point_count:
            hits = tl.zeros((THREADS,), tl.uint32)
            for step in tl.static_range(STEPS):
                index = index_at(start, step)
                offset = offset_in(box, load_points(points, 0, index, index < point_count, DTYPE))
                plane = _cell_along(offset[0], box.half_dx, grid.x)
                own = holds(box, offset, rounded(margin, DTYPE)) & (plane >= first_plane) & (plane < end_plane)
                hits = noted(hits, own)
            start, queued = start + BLOCK, append_hits(queue, queued, point_count, hits, start, QUEUE - 1)
            while queued - pooled >= tl.where(start < point_count, BATCH, 1):
                tl.debug_barrier()
                entry = pooled + tl.arange(0, BATCH)
                member = tl.load(queue + (entry & (QUEUE - 1)), entry < queued, 0)
                cell = tl.where(
                    entry < queued, _cell_of(box, load_points(points, 0, member, entry < queued, DTYPE), grid), -1
                )
                _pool_batch(cells, first_cell, cell, member, features, channels, capacity)
                pooled += BATCH
        job += tl.num_programs(0)


@kernel(threads=32)
def pool_cells_backward_kernel(
    out, grad, counts, lasts, winners, boxes, points, grid, box_count, point_count, channels, margin: tl.float64,
    DTYPE: tl.constexpr,
) -> None:  # fmt: skip
    SUMS: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    block, first_channel = list_and_start(channels, WIDTH)
    lane, channel = tl.arange(0, LANES), (first_channel + tl.arange(0, WIDTH))[None, :]
    index = block * LANES + lane
    point = load_points(points, 0, index, index < point_count, DTYPE)
    total = tl.zeros((LANES, WIDTH), SUMS)
    lost = total
    chunk = 0
    while chunk < box_count:
        prepared = load_containers(boxes, 0, tl.minimum(chunk + lane, box_count - 1).to(tl.int64), DTYPE)
        pending, part = holding_bits(prepared, box_count - chunk, point, rounded(margin, DTYPE)), tl.zeros_like(total)
        while tl.max(pending) != 0:
            box, inside = lowest_bit(pending), pending != 0
            row = (chunk + box).to(tl.int64) * (grid.x * grid.y * grid.z)
            row += _cell_of(containers_at(prepared, box), point, grid)
            at, wanted = (row * channels)[:, None] + channel, inside[:, None] & (channel < channels)
            share = tl.load(grad + at, wanted, 0).to(SUMS)
            if winners is None:
                weight = 1 / tl.load(counts + row, inside, 1).to(SUMS)
                part += tl.where((index <= tl.load(lasts + row, inside, -1))[:, None], share * weight[:, None], 0)
            else:
                part += tl.where(tl.load(winners + at, wanted, -1) == index.to(tl.int32)[:, None], share, 0)
            pending &= pending - 1
        total, lost = add_compensated(total, lost, part)
        chunk += LANES
    tl.store(out + (index * channels)[:, None] + channel, total, (index < point_count)[:, None] & (channel < channels))


def _as_one_cloud(rows: Tensor) -> Matrices:
    return Matrices(rows, 0, *rows.stride())


def roiaware_pool3d(
    boxes: Tensor, points: Tensor, features: Tensor, size: list[int], capacity: int, takes_max: bool, margin: float,
    lists_members: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    (point_count, channels), shape = features.shape, (boxes.shape[0], *size)
    pooled, counts = features.new_empty(*shape, channels), features.new_empty(shape, dtype=torch.int32)
    lasts, winners = counts.new_empty(shape), counts.new_empty(*shape, channels if takes_max else 0)
    members = counts.new_zeros(*shape, capacity) if lists_members else counts.new_empty(*shape, 0)
    if box_count := shape[0]:
        sums = None if takes_max else features.new_empty(counts.numel(), 2, channels, dtype=compute_dtype(features))
        cells = Cells(pooled, counts, lasts, winners if takes_max else None, sums, members if lists_members else None)
        # Every slab reads the whole cloud, so boxes are split only as far as there are processors to spare.
        resident = PROGRAMS_PER_PROCESSOR * tuning().processors
        slabs = max(min(resident // box_count, size[0]), 1)
        programs = min(box_count * slabs, 4 * resident)
        pool_cells_kernel.launch(
            (programs,), cells, counts.new_empty(programs, QUEUE.value), _as_one_cloud(boxes), _as_one_cloud(points),
            Matrix(features, *features.stride()), Grid(*size), box_count, slabs, point_count, channels, capacity,
            margin, triton_dtype(boxes, points),
        )  # fmt: skip
    return pooled, counts, lasts, winners, members


def roiaware_pool3d_backward(
    grad: Tensor, boxes: Tensor, points: Tensor, counts: Tensor, lasts: Tensor, winners: Tensor | None, margin: float
) -> Tensor:
    (box_count, *size, channels), point_count = grad.shape, points.shape[0]
    out = grad.new_empty(point_count, channels)
    if out.numel():
        by_cell = [None if tensor is None else tensor.contiguous() for tensor in (grad, counts, lasts, winners)]
        pool_cells_backward_kernel.launch(
            list_grid(cdiv(point_count, LANES.value), channels, WIDTH.value), out, *by_cell, _as_one_cloud(boxes),
            _as_one_cloud(points), Grid(*size), box_count, point_count, channels, margin, triton_dtype(boxes, points),
        )  # fmt: skip
    return out
