"""Points sorted by their integer coordinates, so that each voxel is a run of entries, with its points in input order.

A point's coordinates share the 63 bits of a key evenly, and one sort orders the keys. Whether they all fitted is read
back with the number of voxels. If not, the points are sorted again, a column at a time.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.views import Matrix

BLOCK = 256
TOO_WIDE = tl.constexpr(2**63 - 1)  # the key of coordinates that don't fit. That of a point in no voxel is -1.


class VoxelRuns(NamedTuple):
    order: Tensor  # the point at each entry
    ranks: Tensor  # each entry's voxel, counted from 1. The points in none come first, and have 0.
    coors: Tensor  # [voxels, columns]
    owners: Tensor  # each point's voxel, or -1
    spans: Tensor  # [voxels, 2]: a voxel's first entry, and the one after its last


def voxel_runs(coors: Tensor) -> VoxelRuns:
    """There must be points. It syncs once, or twice if a coordinate is too wide."""
    (count, columns), view = coors.shape, Matrix(coors, *coors.stride())
    programs, keys = (cdiv(count, BLOCK),), coors.new_empty(count, dtype=torch.int64)
    _pack_kernel.launch(programs, view, keys, count, columns, 63 // columns, BLOCK)
    sorted_keys, order = keys.sort(stable=True)
    ranks, voxels, fitted = _ranks(view, sorted_keys, order)
    if not fitted:
        for column in *coors.unbind(1)[::-1], keys.clamp(max=0):
            order = order[column[order].sort(stable=True).indices]
        ranks, voxels, _ = _ranks(view, keys[order], order)

    owners, spans = ranks.new_empty(count), ranks.new_empty(voxels, 2)
    runs = VoxelRuns(order, ranks, coors.new_empty(voxels, columns), owners, spans)
    _describe_kernel.launch(programs, view, runs, count, columns, BLOCK)
    return runs


def _ranks(view: Matrix, keys: Tensor, order: Tensor) -> tuple[Tensor, int, bool]:
    count, columns = view.data.shape
    marks = keys.new_empty(count + 1, dtype=torch.int32)
    _open_kernel.launch((cdiv(count, BLOCK),), view, keys, order, marks, count, columns, BLOCK)
    ranks = marks.cumsum(0, dtype=torch.int32)
    voxels, with_last_mark = ranks[-2:].tolist()
    return ranks, voxels, with_last_mark == voxels


@kernel()
def _pack_kernel(coors, keys, count, columns, bits, BLOCK: tl.constexpr) -> None:
    point = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = coors.data + point.to(tl.int64) * coors.row_stride
    key, union = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int64)
    while columns > 0:
        coordinate = tl.load(source, point < count, 0).to(tl.int64)
        key, union = key << bits | coordinate, union | coordinate
        source += coors.column_stride
        columns -= 1
    tl.store(keys + point, tl.where(union < 0, -1, tl.where(union >> bits == 0, key, TOO_WIDE)), point < count)


@kernel()
def _open_kernel(coors, keys, order, marks, count, columns, BLOCK: tl.constexpr) -> None:
    """Marks the first entry of each voxel. One more mark says whether the last key is too wide."""
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = entry < count
    key = tl.load(keys + entry, present, -1)
    opens = key != tl.load(keys + entry - 1, present & (entry > 0), -1)
    unsure = (key == TOO_WIDE) & ~opens
    own = coors.data + tl.load(order + entry, unsure, 0) * coors.row_stride
    previous = coors.data + tl.load(order + entry - 1, unsure, 0) * coors.row_stride
    while columns > 0:
        opens |= tl.load(own, unsure, 0) != tl.load(previous, unsure, 0)
        own, previous = own + coors.column_stride, previous + coors.column_stride
        columns -= 1
    tl.store(marks + entry, opens.to(tl.int32), present)
    tl.store(marks + entry + 1, (key == TOO_WIDE).to(tl.int32), entry + 1 == count)


@kernel()
def _describe_kernel(coors, runs, count, columns, BLOCK: tl.constexpr) -> None:
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = entry < count
    point, rank = tl.load(runs.order + entry, present, 0), tl.load(runs.ranks + entry, present, 0)
    opens = rank != tl.load(runs.ranks + entry - 1, present & (entry > 0), 0)
    closes = (rank > 0) & (rank != tl.load(runs.ranks + entry + 1, entry + 1 < count, 0))
    voxel = rank.to(tl.int64) - 1
    tl.store(runs.owners + point, rank - 1, present)
    tl.store(runs.spans + 2 * voxel, entry, opens)
    tl.store(runs.spans + 2 * voxel + 1, entry + 1, closes)
    source, column = coors.data + point * coors.row_stride, 0
    while column < columns:
        tl.store(runs.coors + voxel * columns + column, tl.load(source, opens), opens)
        source += coors.column_stride
        column += 1
