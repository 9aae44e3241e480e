"""Greedy NMS of many labelled candidates, where each bucket of labels is a problem of its own.

A second record gets the candidates bucket by bucket, each bucket still by score. Only pairs within a bucket are
compared, by the whole device, so one large class is no bottleneck. Then the buckets are resolved side by side.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import rounded
from tritonops.kernels.common.bits import low_bits, pack
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.nms._candidates import TILE, load_slots, numbers_in, pad_candidates, slots_of, store_slots
from tritonops.kernels.nms._labels import BUCKETS, list_bucket
from tritonops.kernels.nms._resolution import pad_indices, resolve_tile, spared_by_earlier
from tritonops.kernels.nms._triangle import GROUP, WORDS, mask_of, suppressors, tile_of_mask

BOUNDS = tl.constexpr(2 * BUCKETS.value)  # elements of the workspace for each image, behind the second records
COLLECTED = tl.constexpr(4096)


@triton.jit
def _bounds_of(segments, image, length, bucket) -> tl.tensor:
    """Where the two ends of a bucket's slots are noted. Images lie along the grid's axis 0."""
    bounds = slots_of(segments, tl.num_programs(0).to(tl.int64), length).table + image * BOUNDS
    return bounds.to(tl.pointer_type(tl.int32), bitcast=True) + 2 * bucket


@kernel(threads=TILE.value, aligned=["segments_at"])
def regroup_kernel(workspace, length, segments_at, DTYPE: tl.constexpr) -> None:
    """In the second record a slot's source is its rank in the first, and `suppressed` is where its bucket starts."""
    workspace = numbers_in(workspace, DTYPE)
    image, bucket = tl.program_id(0).to(tl.int64), tl.program_id(1)
    by_score, by_bucket = slots_of(workspace, image, length), slots_of(workspace + segments_at, image, length)
    start, stop = list_bucket(by_score.labels, 1, length, bucket, by_bucket.sources)
    bounds = _bounds_of(workspace + segments_at, image, length, bucket)
    tl.store(bounds, start)
    tl.store(bounds + 1, stop)
    first = start
    while first < stop:
        slot = first + tl.arange(0, TILE)
        rank = tl.load(by_bucket.sources + slot, slot < stop, 0)
        source, label, entries = load_slots(by_score, rank, True)
        tl.debug_barrier()
        store_slots(by_bucket, slot, tl.where(source >= 0, rank, -1), label, entries, slot < stop, start)
        first += TILE
    if bucket == 0:
        pad_candidates(by_bucket, length)


@kernel(aligned=["segments_at", "masks_at"])
def segment_mask_kernel(
    workspace, length, segments_at, masks_at, threshold: tl.float64, DTYPE: tl.constexpr, INCLUSIVE: tl.constexpr,
    ROTATED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The programs along axis 2 share the rows, from the start of the block's first bucket."""
    workspace = numbers_in(workspace, DTYPE)
    image, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slots, lanes = slots_of(workspace + segments_at, image, length), tl.arange(0, COLUMNS)[None, :]
    columns = block * COLUMNS + lanes
    position = tl.load(slots.suppressed + block * COLUMNS) // GROUP * GROUP + tl.program_id(2) * GROUP
    if position >= (block + 1) * COLUMNS:
        return
    source = tl.load(slots.sources + columns)
    mask, _ = mask_of(workspace + masks_at, image, tl.cdiv(length, TILE))
    bits = tile_of_mask(mask, block * COLUMNS // TILE) + block * COLUMNS % TILE
    iou_threshold = rounded(threshold, DTYPE)
    while position < (block + 1) * COLUMNS:
        first = tl.multiple_of(position, 32)
        wanted = tl.where(source >= 0, low_bits(columns - first), 0)
        word = suppressors(workspace, length, slots, first, columns, wanted, iou_threshold, True, INCLUSIVE, ROTATED)
        tl.store(bits + first // 32 * TILE + lanes, word)
        position += 32
        if position % GROUP == 0:
            position += (tl.num_programs(2) - 1) * GROUP


@kernel(threads=TILE.value, aligned=["segments_at", "masks_at"], all_registers=True)
def segment_scan_kernel(workspace, length, segments_at, masks_at, DTYPE: tl.constexpr) -> None:
    """Marks in the first record what a bucket suppresses. Words that weren't written meet no kept box of this one."""
    workspace = numbers_in(workspace, DTYPE)
    image, bucket = tl.program_id(0).to(tl.int64), tl.program_id(1)
    by_score, by_bucket = slots_of(workspace, image, length), slots_of(workspace + segments_at, image, length)
    bounds = _bounds_of(workspace + segments_at, image, length, bucket)
    start, stop = tl.load(bounds), tl.load(bounds + 1)
    mask, kept_words = mask_of(workspace + masks_at, image, tl.cdiv(length, TILE))
    first_tile = start // TILE
    kept_words += (first_tile + bucket) * WORDS  # two buckets that share a tile each have their own words for it
    tile = first_tile
    while tile * TILE < stop and start < stop:
        slot = tile * TILE + tl.arange(0, TILE)
        rank = tl.load(by_bucket.sources + slot, (slot >= start) & (slot < stop), -1)
        bits, keep = tile_of_mask(mask, tile), rank >= 0
        if tile > first_tile:
            earlier, room = bits + first_tile * (WORDS * TILE), by_bucket.suppressed + tile * TILE
            keep = spared_by_earlier(earlier, kept_words, (tile - first_tile) * WORDS, room, keep)
        keep = resolve_tile(bits + tile * (WORDS * TILE), keep)
        tl.store(kept_words + (tile - first_tile) * WORDS + tl.arange(0, WORDS), pack(keep))
        tl.store(by_score.suppressed + rank, 1, (rank >= 0) & ~keep)
        tl.debug_barrier()
        tile += 1


@kernel(threads=TILE.value)
def collect_kernel(workspace, counts, indices, length, limit, width, DTYPE: tl.constexpr) -> None:
    """Reports the candidates that are left, by score."""
    workspace = numbers_in(workspace, DTYPE)
    image = tl.program_id(0).to(tl.int64)
    slots = slots_of(workspace, image, length)
    indices += image * width
    first, kept = 0, 0
    while first < length and kept < limit:
        rank = first + tl.arange(0, COLLECTED)
        source = tl.load(slots.sources + rank, rank < slots.pitch, -1)
        keep = (source >= 0) & (tl.load(slots.suppressed + rank, rank < slots.pitch, 0) == 0)
        slot = kept + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(indices + slot, source, keep & (slot < limit))
        kept += tl.sum(keep.to(tl.int32))
        first += COLLECTED
    kept = tl.minimum(kept, limit)
    tl.store(counts + image, kept)
    pad_indices(indices, kept, width, COLLECTED)
