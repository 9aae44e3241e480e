"""Greedy NMS a window of candidates at a time, with two launches for each:

1. `mask_kernel` uses the whole device to compare each candidate with the boxes kept from earlier windows, which
   settles those pairs, and with the candidates before it in the window, which gives a triangle of bits.
2. `scan_kernel` resolves the triangle with one program for each image, a tile at a time.

Between windows the kept boxes sit at the front of the candidates' own table. Once an image has `limit` of them, its
programs in the remaining launches return at once.
"""

import triton.language as tl

from tritonops.kernels.common.arithmetic import rounded
from tritonops.kernels.common.bits import low_bits, pack
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.nms._candidates import TILE, load_slots, numbers_in, slots_of
from tritonops.kernels.nms._resolution import append_kept, pad_indices, resolve_tile, spared_by_earlier, sweep
from tritonops.kernels.nms._triangle import GROUP, WORDS, mask_of, suppressors, tile_of_mask


@kernel(aligned=["masks_at"])
def mask_kernel(
    workspace, counts, length, masks_at, first_tile, tiles, limit, threshold: tl.float64, DTYPE: tl.constexpr,
    LABELLED: tl.constexpr, INCLUSIVE: tl.constexpr, ROTATED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills the window's mask, and marks as suppressed what the boxes kept before the window suppress."""
    workspace = numbers_in(workspace, DTYPE)
    image, block, group = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    start, window = first_tile * TILE, tl.num_programs(2) * GROUP
    kept = tl.load(counts + image, first_tile > 0, 0).to(tl.int32)
    in_triangle = group * GROUP < (block + 1) * COLUMNS
    if kept >= limit or not (in_triangle or group * GROUP < kept):
        return
    slots, lanes = slots_of(workspace, image, length), tl.arange(0, COLUMNS)[None, :]
    columns = start + block * COLUMNS + lanes
    source = tl.load(slots.sources + columns)
    if tl.max(source) < 0:
        return
    mask, _ = mask_of(workspace + masks_at, image, tiles)
    bits = tile_of_mask(mask, block * COLUMNS // TILE) + block * COLUMNS % TILE
    iou_threshold = rounded(threshold, DTYPE)

    # This program takes its group of the window, then the same group of each `window` kept boxes. One loop serves
    # both, with the window at negative positions, so that the comparison is compiled once.
    position = group * GROUP - tl.where(in_triangle, window, 0)
    while position < kept:
        first = tl.multiple_of(tl.where(position < 0, start + window + position, position), 32)
        wanted = tl.where(source >= 0, low_bits(tl.where(position < 0, columns, kept) - first), 0)
        word = suppressors(
            workspace, length, slots, first, columns, wanted, iou_threshold, LABELLED, INCLUSIVE, ROTATED
        )
        if position < 0:
            tl.store(bits + (first - start) // 32 * TILE + lanes, word, first - start < (block + 1) * COLUMNS)
        else:
            tl.store(slots.suppressed + columns, 1, word != 0)
        position += 32
        if position % GROUP == 0:
            position += window - GROUP


@kernel(threads=TILE.value, aligned=["masks_at"], all_registers=True)
def scan_kernel(
    workspace, counts, indices, length, masks_at, first_tile, tiles, limit, width, threshold: tl.float64,
    DTYPE: tl.constexpr, LABELLED: tl.constexpr, INCLUSIVE: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Appends the window's survivors to `indices[image]`. After the last window, pads it to `width`.

    With SWEEP this window is the last: an image that is still short goes on alone.
    """
    workspace = numbers_in(workspace, DTYPE)
    image = tl.program_id(0).to(tl.int64)
    slots = slots_of(workspace, image, length)
    mask, kept_words = mask_of(workspace + masks_at, image, tiles)
    indices += image * width
    end = (first_tile + tiles) * TILE
    kept = tl.load(counts + image, first_tile > 0, 0).to(tl.int32)

    tile, has_work = 0, False
    while tile < tiles and kept < limit:
        start = (first_tile + tile) * TILE
        rank = start + tl.arange(0, TILE)
        candidates = load_slots(slots, rank, LABELLED)
        keep = (candidates[0] >= 0) & (tl.load(slots.suppressed + rank) == 0)
        # Empty tiles come in runs, behind a score threshold, so it is worth asking only after one.
        if not has_work:
            has_work = tl.max(keep.to(tl.int32)) != 0
        if has_work:
            bits = tile_of_mask(mask, tile)
            if tile > 0:
                keep = spared_by_earlier(bits, kept_words, tile * WORDS, slots.suppressed + start, keep)
            keep = resolve_tile(bits + tile * (WORDS * TILE), keep)
        tl.store(kept_words + tile * WORDS + tl.arange(0, WORDS), pack(keep))
        before, kept = kept, append_kept(slots, candidates, keep, kept, indices, limit, end < length, LABELLED)
        has_work = kept != before
        tile += 1

    tl.debug_barrier()
    if SWEEP:
        iou_threshold = rounded(threshold, DTYPE)
        kept = sweep(slots, mask, end, kept, indices, limit, iou_threshold, TILE, LABELLED, INCLUSIVE)
    kept = tl.minimum(kept, limit)
    tl.store(counts + image, kept)
    if SWEEP or end >= length:
        pad_indices(indices, kept, width, TILE)
