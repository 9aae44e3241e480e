"""The topology of marching cubes: which edges are crossed, and which of them each triangle joins.

It all follows from one bit a voxel, so after the pass that reads the volume a lane handles 32 voxels at once, and
spends time only on those near the surface. Voxels are packed in flat order, whatever the length of a row, and each
volume is padded to whole blocks of WORDS words. The workspace holds all these words, and then a record for each.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.bits import low_bits, popcount
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start
from tritonops_reference.meshes._triangles import EDGES, TRIANGLES

WORDS = tl.constexpr(128)
FACES = tl.constexpr(256)
# Five bits for each edge of a cell: its lower corner times 4, plus its axis.
EDGE_CODES = tl.constexpr(sum((4 * corner + axis) << 5 * i for i, (corner, axis) in enumerate(EDGES)))


@functools.cache
def _table(device: torch.device) -> Tensor:
    """For each case, four bits for each edge of its triangles, and their number from bit 60."""
    cases = [sum(edge << 4 * i for i, edge in enumerate(case)) | len(case) // 3 << 60 for case in TRIANGLES]
    return torch.tensor(cases, dtype=torch.int64, device=device)


@triton.jit
def _records_of(signs, blocks) -> tl.tensor:
    """`blocks` is that of the whole batch."""
    return signs + blocks.to(tl.int64) * WORDS


@triton.jit
def _shifted(signs, word, words, distance) -> tuple[tl.tensor, tl.tensor]:
    """The signs of the voxels `distance` further on, and of those one further still."""
    word += distance // 32
    low, high = tl.load(signs + word, word < words, 0), tl.load(signs + word + 1, word + 1 < words, 0)
    both = (high.to(tl.uint64) << 32 | low.to(tl.uint64)) >> tl.cast(distance % 32, tl.uint64)
    return both.to(tl.uint32), (both >> 1).to(tl.uint32)


@triton.jit
def _has_next(first, period, step) -> tl.tensor:
    """Which of the voxels from `first` aren't among the last `step` of their `period`: of their row, say."""
    start = -(first % period)
    result = tl.zeros(first.shape, tl.uint32)
    covered = period * 0
    while covered < period.to(tl.int64) + 31:
        result |= low_bits(start + covered + period - step) ^ low_bits(start + covered)
        covered += period
    return result


@triton.jit
def _survey(signs, word, words, width, area, voxels) -> tuple:
    """Words of: the signs of each voxel's cell, its crossed edges along each axis, and whether the cell is cut."""
    first = word * 32
    c0, c1 = _shifted(signs, word, words, 0)
    c2, c3 = _shifted(signs, word, words, width)
    c4, c5 = _shifted(signs, word, words, area)
    c6, c7 = _shifted(signs, word, words, area + width)
    present = low_bits(voxels - first)
    right, down = _has_next(first, width, 1) & present, _has_next(first, area, width) & present
    behind = low_bits(voxels - area - first)
    mixed = (c0 | c1 | c2 | c3 | c4 | c5 | c6 | c7) ^ (c0 & c1 & c2 & c3 & c4 & c5 & c6 & c7)
    crossed = ((c0 ^ c1) & right, (c0 ^ c2) & down, (c0 ^ c4) & behind)
    return (c0, c1, c2, c3, c4, c5, c6, c7), crossed, mixed & right & down & behind


@triton.jit
def _take_lowest(todo, cut, corners, table) -> tuple[tl.tensor, ...]:
    """The lowest bit of `todo`, and the case and number of triangles of its cell."""
    bit = todo ^ (todo & (todo - 1))
    case = tl.zeros(todo.shape, tl.int32)
    for corner in tl.static_range(8):
        case |= tl.where((corners[corner] & bit) != 0, 1 << corner, 0)
    return bit, case, (tl.load(table + case, (cut & bit) != 0, 0) >> 60).to(tl.int32)


@kernel(threads=64)
def _count_kernel(signs, table, totals, words, width, area, voxels) -> None:
    """Each word's record: its crossed edges, then the block's vertices and faces before it, in 16 bits each."""
    volume, start = list_and_start(words, WORDS)
    word = start.to(tl.int64) + tl.arange(0, WORDS)
    corners, crossed, cut = _survey(signs + volume * words, word, words, width.to(tl.int64), area.to(tl.int64), voxels)
    counts = popcount(crossed[0]) + popcount(crossed[1]) + popcount(crossed[2])
    todo = cut
    while tl.max(todo) != 0:
        bit, _, triangles = _take_lowest(todo, cut, corners, table)
        counts += triangles << 16
        todo ^= bit

    records = _records_of(signs, tl.num_programs(0)) + 4 * (volume * words + word)
    before = (tl.cumsum(counts, 0) - counts).to(tl.uint32)
    fields = tl.join(tl.join(crossed[0], crossed[2]), tl.join(crossed[1], before))
    tl.store(records[:, None] + tl.arange(0, 4), tl.reshape(fields, (WORDS, 4)))
    # Each row of `totals` starts with a zero, so that its running sum is every block's start and, last, the total.
    block, row, total = tl.program_id(0), tl.num_programs(0).to(tl.int64) + 1, tl.sum(counts)
    tl.store(totals + 1 + block, total & 0xFFFF)
    tl.store(totals + row + 1 + block, total >> 16)
    tl.store(totals + row * tl.arange(0, 2), 0, block == 0)


@kernel(threads=64)
def _list_kernel(signs, table, starts, edges, faces, words, width, area, voxels) -> None:
    """Lists the crossed edges, and leaves in each face's first index its voxel, case and place in the case."""
    block, row = tl.program_id(0), tl.num_programs(0).to(tl.int64) + 1
    vertex, face = tl.load(starts + block), tl.load(starts + row + block)
    if vertex == tl.load(starts + block + 1) and face == tl.load(starts + row + block + 1):
        return
    volume, start = list_and_start(words, WORDS)
    word = start.to(tl.int64) + tl.arange(0, WORDS)
    corners, crossed, cut = _survey(signs + volume * words, word, words, width.to(tl.int64), area.to(tl.int64), voxels)
    before = tl.load(_records_of(signs, row - 1) + 4 * (volume * words + word) + 3).to(tl.int32)
    edges, faces = edges + vertex + (before & 0xFFFF), faces + 3 * (face + (before >> 16))

    todo = crossed[0] | crossed[1] | crossed[2] | cut
    while tl.max(todo) != 0:
        bit, case, triangles = _take_lowest(todo, cut, corners, table)
        voxel = word * 32 + popcount(bit - 1)
        for axis in tl.static_range(3):
            here = (crossed[axis] & bit) != 0
            tl.store(edges, 3 * (volume * voxels + voxel) + axis, here)
            edges += here.to(tl.int32)
        for i in tl.static_range(5):
            tl.store(faces + 3 * i, (volume * words * 32 + voxel) << 11 | (case << 3 | i), triangles > i)
        faces += 3 * triangles
        todo ^= bit


@kernel()
def _faces_kernel(signs, table, starts, faces, count, volumes, blocks, width, area) -> None:
    """A vertex's index is the number of crossed edges before its own."""
    face = tl.program_id(0).to(tl.int64) * FACES + tl.arange(0, FACES)
    code = tl.load(faces + 3 * tl.minimum(face, count - 1), face < count, 0)
    cell, records = code >> 11, _records_of(signs, volumes * blocks)
    triangle = tl.load(table + (code >> 3 & 255)) >> 12 * (code & 7)
    mesh_start = tl.load(starts + (cell // (32 * WORDS)).to(tl.int32) // blocks * blocks)
    tl.debug_barrier()
    for i in tl.static_range(3):
        edge = (tl.full((), EDGE_CODES, tl.int64) >> 5 * (triangle >> 4 * i & 15)).to(tl.int32)
        voxel = cell + (edge >> 2 & 1) + (edge >> 3 & 1) * width + (edge >> 4 & 1) * area
        record, place = records + 4 * (voxel >> 5), (voxel & 31).to(tl.int32)
        index = tl.load(starts + voxel // (32 * WORDS)) - mesh_start + (tl.load(record + 3) & 0xFFFF).to(tl.int64)
        for axis in tl.static_range(3):
            index += popcount(tl.load(record + axis) & low_bits(tl.where((edge & 3) > axis, place + 1, place)))
        tl.store(faces + 3 * face + i, index, face < count)


def empty_workspace(like: Tensor, blocks: int) -> Tensor:
    """For a batch of so many blocks in all. The caller fills in the signs."""
    return like.new_empty(5 * WORDS.value * blocks, dtype=torch.uint32)


def triangulate(signs: Tensor, shape: torch.Size, blocks: int) -> tuple[Tensor, Tensor, list[list[int]]]:
    """The crossed edges and faces of volumes of `blocks` each, and where each mesh's start. It makes one host sync."""
    volumes, depth, height, width = shape
    grid, area, table = (volumes * blocks,), height * width, _table(signs.device)
    sizes = (blocks * WORDS.value, width, area, depth * area)
    totals = table.new_empty(2, volumes * blocks + 1)
    _count_kernel.launch(grid, signs, table, totals, *sizes)
    starts = totals.cumsum(1)
    mesh_starts = starts[:, ::blocks].tolist()
    count = mesh_starts[1][-1]
    edges, faces = table.new_empty(mesh_starts[0][-1]), table.new_empty(count, 3)
    if count:
        _list_kernel.launch(grid, signs, table, starts, edges, faces, *sizes)
        _faces_kernel.launch(
            (cdiv(count, FACES.value),), signs, table, starts, faces, count, volumes, blocks, width, area
        )
    return edges, faces, mesh_starts
