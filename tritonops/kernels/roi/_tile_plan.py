"""Shares out a backward pass in which programs own tiles of the map, and gather from the RoIs that reach them.

RoIs crowd on objects, so a few tiles can hold much of the work. A first launch plans. Each of its programs takes a
group of tiles that lie far apart, sets a bit for each RoI that reaches each, and splits the crowded ones into parts,
as far as the group's spare slots allow. Groups don't share slots, so the plan is the same in whatever order they run.

The second launch has a job for each slot and each tile, for every block of channels. A part leaves its sums in its
slot, and the last to finish adds all of them in their order. No program waits for another.

The workspace is int32. After the operator's own tables it holds:

- jobs [slots + tiles, 2]: the tile, or -1 for nothing to do, and `parts * 256 + part`;
- arrivals [slots, blocks]: at a tile's first slot, the number of its parts that have finished;
- hits [tiles, words];
- sums [blocks, slots, a program's sums].
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.exact import add_compensated

GROUP_TILES, GROUP_SLOTS = 32, 32  # at most; a tile can have no more parts than a word has bits
SUMS_BYTES = 64 << 20  # past this, groups get fewer slots
WORK_BYTES = 256 << 20  # of hits, tables and copies; more RoIs than fit are taken in several rounds

_TILES, _SLOTS = tl.constexpr(GROUP_TILES), tl.constexpr(GROUP_SLOTS)
_SCANNED = tl.constexpr(4)  # words of hits are made at once
WORDS = tl.constexpr(32)  # of hits are read at once
BLOCK_TERMS = tl.constexpr(256)


class Plan(NamedTuple):
    first_roi: Any  # of this round. Hits count from it.
    rois: Any
    tiles: Any
    groups: Any
    slots: Any  # of all groups
    blocks: Any  # of channels
    jobs_at: Any
    sums_at: Any


class Job(NamedTuple):
    block: Any
    tile: Any
    part: Any
    parts: Any
    slot: Any


class Round(NamedTuple):
    plan: Plan  # the first launch needs a program for each group
    words: int  # of the workspace
    grid: tuple[int]  # of the second launch


def between_rounds(like: Tensor) -> Tensor:
    """A tensor of the type in which sums pass from one round to the next, which is never a half type."""
    return like.new_empty(0, dtype=compute_dtype(like))


@functools.lru_cache(256)  # padded images come in few sizes, and the number of sampled RoIs seldom changes
def plan_rounds(
    count: int, tiles: int, blocks: int, sum_words: int, roi_load: int, part_load: int, table_words: int,
    other_bytes: int = 0,
) -> tuple[Round, ...]:  # fmt: skip
    """Usually one round, for all `count` RoIs. The first needs the largest workspace.

    Args:
        sum_words: The size of one program's sums.
        roi_load: The most that one RoI adds to a tile's load.
        table_words: What each RoI needs in the operator's tables.
        other_bytes: What else it needs during its round, outside the workspace.
    """
    step = max(8 * WORK_BYTES // (32 * table_words + 8 * other_bytes + tiles), 1)
    most_parts = min(count, step) * roi_load // part_load
    groups, slots = cdiv(tiles, GROUP_TILES), 0
    if most_parts > 1:
        groups = max(groups, min(cdiv(tiles, 4), 16))  # few tiles can't keep the device busy, so each gets more slots
        slots = groups * min(SUMS_BYTES // (4 * sum_words * blocks * groups), most_parts, GROUP_SLOTS)
    rounds = []
    for first in range(0, count, step):
        rois = min(count - first, step)
        jobs_at = rois * table_words
        sums_at = cdiv(jobs_at + 2 * (slots + tiles) + slots * blocks + tiles * cdiv(rois, 32), 32) * 32
        plan = Plan(first, rois, tiles, groups, slots, blocks, jobs_at, sums_at)
        rounds.append(Round(plan, sums_at + blocks * slots * sum_words, (blocks * (slots + tiles),)))
    return tuple(rounds)


@triton.jit
def _arrivals(work, plan) -> tl.tensor:
    return work + plan.jobs_at + 2 * (plan.slots + plan.tiles).to(tl.int64)


@triton.jit
def _hits(work, plan, tile) -> tl.tensor:
    return _arrivals(work, plan) + plan.slots * plan.blocks + tile.to(tl.int64) * tl.cdiv(plan.rois, 32)


@triton.jit
def tiles_of_group(plan, group) -> tl.tensor:
    """Neighbours, which are crowded together, go to different groups. Some numbers may be past the last tile."""
    return group + tl.arange(0, _TILES) * plan.groups


@triton.jit
def locate_tile(tile, height, width, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's image, first row and first column."""
    across, down = tl.maximum(tl.cdiv(width, WIDTH), 1), tl.maximum(tl.cdiv(height, HEIGHT), 1)
    return tile // across // down, tile // across % down * HEIGHT, tile % across * WIDTH


@triton.jit
def cells_between(low, high, size) -> tuple[tl.tensor, tl.tensor]:
    """The cells [first, end) that bilinear samples in [low, high] may read. Those within a cell of the map count."""
    limit = size.to(low.dtype)
    first = tl.where(low > limit, limit, tl.maximum(tl.minimum(low, limit - 1), 0))
    end = tl.where(high < -1, 0, tl.minimum(tl.floor(tl.maximum(high, 0)) + 2, limit))
    return first.to(tl.int32), end.to(tl.int32)


@triton.jit
def write_plan(
    work, plan, group, corners, arguments, bins, REACH: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PART_LOAD: tl.constexpr, ROI_LOAD: tl.constexpr,
) -> None:  # fmt: skip
    """Plans one group, whose tiles have the `corners` (plane, first row, first column).

    `REACH(roi, arguments)` gives a block of RoIs' planes or else -1, their rows [first, end) and their columns. A
    tile's load is its share of their `bins`. Each RoI that reaches it adds `ROI_LOAD`.
    """
    tile = tiles_of_group(plan, group)
    plane, top, left = corners[0][:, None, None], corners[1][:, None, None], corners[2][:, None, None]
    hits, words = _hits(work, plan, tile)[:, None], tl.cdiv(plan.rois, 32)
    bit = tl.arange(0, 32)[None, None, :]
    loads = tl.zeros((_TILES, _SCANNED, 32), tl.float32)
    first_word = 0
    while first_word < words:
        roi = (first_word + tl.arange(0, _SCANNED)[None, :, None]) * 32 + bit
        owner, first_y, end_y, first_x, end_x = REACH(tl.minimum(roi, plan.rois - 1).to(tl.int64), arguments)
        owner = tl.where(roi < plan.rois, owner, -1).to(tl.int32)
        density = bins / tl.maximum((end_y - first_y).to(tl.float32) * (end_x - first_x), 1)
        down = tl.minimum(end_y, top + HEIGHT) - tl.maximum(first_y, top)
        across = tl.minimum(end_x, left + WIDTH) - tl.maximum(first_x, left)
        hit = (owner == plane) & (tl.minimum(down, across) > 0)
        loads += tl.where(hit, ROI_LOAD + density * (down * across), 0)
        word = first_word + tl.arange(0, _SCANNED)[None, :]
        tl.store(hits + word, tl.sum(tl.where(hit, 1 << bit, 0), 2), (tile < plan.tiles)[:, None] & (word < words))
        first_word += _SCANNED

    # Short of slots, the crowded tiles share them by load. One whose share is under two stays whole.
    room = plan.slots // plan.groups
    parts = tl.ceil(tl.minimum(tl.sum(tl.sum(loads, 2), 1) / PART_LOAD, 2.0**20)).to(tl.int32)
    parts = tl.where((parts > 1) & (tile < plan.tiles), parts, 0)
    parts = tl.minimum(parts, parts * room // tl.maximum(tl.sum(parts), 1))
    parts = tl.where(parts > 1, parts, 0)
    jobs = work + plan.jobs_at
    tl.store(jobs + 2 * (plan.slots + tile).to(tl.int64), tl.where(parts > 0, -1, tile), tile < plan.tiles)
    tl.store(jobs + 2 * (plan.slots + tile).to(tl.int64) + 1, 256, tile < plan.tiles)

    slot = tl.arange(0, _SLOTS)
    part = slot[:, None] - (tl.cumsum(parts, 0) - parts)[None, :]
    taken = (part >= 0) & (part < parts[None, :])
    jobs += 2 * (group * room + slot)
    tl.store(jobs, tl.max(tl.where(taken, tile[None, :], -1), 1), slot < room)
    tl.store(jobs + 1, tl.max(tl.where(taken, parts[None, :] * 256 + part, 0), 1), slot < room)
    counter = 0
    while counter < room * plan.blocks:
        some = counter + tl.arange(0, 256)
        tl.store(_arrivals(work, plan) + group * room * plan.blocks + some, 0, some < room * plan.blocks)
        counter += 256


@triton.jit
def take_job(work, plan) -> Job:
    """This program's. Blocks of channels vary slowest, so the programs in flight share a part of the gradient."""
    block, number = tl.program_id(0) // (plan.slots + plan.tiles), tl.program_id(0) % (plan.slots + plan.tiles)
    entry = work + plan.jobs_at + 2 * number.to(tl.int64)
    share = tl.load(entry + 1)
    return Job(block, tl.load(entry), share & 255, share >> 8, number)


@triton.jit
def own_hits(work, plan, job, first_word) -> tl.tensor:
    """`WORDS` words of the tile's hits. Parts take bits in turn, and the first turn moves from word to word."""
    word = first_word + tl.arange(0, WORDS)
    hits = tl.load(_hits(work, plan, job.tile) + word, word < tl.cdiv(plan.rois, 32), other=0)
    if job.parts > 1:
        bit = tl.arange(0, 32)
        hits &= tl.sum(tl.where(bit % job.parts == 0, 1 << bit, 0)) << ((job.part + word) % job.parts)
    return hits


@triton.jit
def fold_long_sums(earlier, sums, terms) -> tuple[tl.tensor, ...]:
    """Once the sums have `BLOCK_TERMS` terms, moves them to the `earlier` ones, and leaves what rounding lost."""
    if terms >= BLOCK_TERMS:
        earlier, sums = add_compensated(earlier, 0.0, sums)
        terms = tl.zeros_like(terms)
    return earlier, sums, terms


@triton.jit
def join_parts(work, plan, job, sums) -> tuple[tl.tensor, tl.tensor]:
    """From this job's sums, a 3-D block: the tile's, and whether this program has them and must store them."""
    complete = job.parts == 1
    if job.parts > 1:
        first_slot = job.slot - job.part
        place = tl.arange(0, sums.shape[0])[:, None, None] * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :, None]
        place = place * sums.shape[2] + tl.arange(0, sums.shape[2])[None, None, :]
        slots = (work + plan.sums_at).to(tl.pointer_type(sums.dtype))
        slots += (job.block * plan.slots + first_slot) * sums.numel
        tl.store(slots + job.part * sums.numel + place, sums)
        tl.debug_barrier()  # one thread reports for all
        arrived = tl.atomic_add(_arrivals(work, plan) + first_slot * plan.blocks + job.block, 1, sem="acq_rel")
        tl.debug_barrier()
        complete = arrived == job.parts - 1
        sums = tl.zeros_like(sums)
        part = tl.where(complete, 0, job.parts)
        while part < job.parts:
            sums += tl.load(slots + part * sums.numel + place, cache_modifier=".cg")
            part += 1
    return sums, complete


@triton.jit
def store_tile(tile, sums, ADD: tl.constexpr) -> None:
    """`tile` is `(maps, image, channel, y, x, exists, height, width)`. `channel` is int64, and `exists` for those that
    do. With `ADD` the sums join what is there."""
    maps, image, channel, y, x, exists, height, width = tile
    cells = y.to(tl.int64) * maps.y_stride + x.to(tl.int64) * maps.x_stride
    out = maps.data + image.to(tl.int64) * maps.image_stride + channel * maps.channel_stride + cells
    inside = exists & ((y < height) & (x < width))
    if ADD:
        sums += tl.load(out, inside).to(sums.dtype)
        tl.debug_barrier()
    tl.store(out, sums, inside)
