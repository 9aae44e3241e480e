"""The greedy NMS core: exact, bounded in memory, and free of host syncs.

Candidates are taken a window at a time, with two launches for each:

1. `_mask_kernel` uses the whole device to compare each candidate with the boxes kept from earlier windows, which
   settles those pairs, and with the candidates before it in the window, which gives a triangle of bits.
2. `_scan_kernel` resolves the triangle with one program for each image, a tile at a time.

Between windows the kept boxes sit at the front of the candidates' own table. Once an image has `limit` of them, its
programs in the remaining launches return at once.
"""

import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._bits import low_bits, pack
from tritonops.kernels._candidates import TILE, Candidates
from tritonops.kernels._math import cdiv, rounded
from tritonops.kernels._rotated_suppression import rotated_suppressor_bits
from tritonops.kernels._suppression import FIELDS, load_entries, store_entries, suppressor_bits

WORDS = tl.constexpr(TILE.value // 32)
GROUP = tl.constexpr(64)  # a mask program compares its candidates with this many earlier ones
# Its candidates and warps. With rotated boxes it lasts as long as its busiest candidate, so it has few.
UPRIGHT_PROGRAM, ROTATED_PROGRAM = (256, 2), (32, 1)
MAX_WINDOW_TILES = 10  # one program reads a window's whole triangle, so wider windows are slower as well as larger
MAX_MASK_BYTES = 2**28
MAX_IMAGES = 8 * MAX_MASK_BYTES // TILE.value**2  # with more, windows of one tile would pass MAX_MASK_BYTES


@triton.jit
def _tile_of_mask(mask, image, window_tiles, tile) -> tl.tensor:
    """[words, TILE]: bit i of `[w, j]` says that the window's candidate 32 w + i would suppress the tile's jth."""
    return mask + (image * window_tiles + tile) * window_tiles * (WORDS * TILE)


@triton.jit(do_not_specialize=["tiles", "first_tile", "window_tiles", "limit"])
def _mask_kernel(
    table, labels, sources, suppressed, counts, mask, tiles, first_tile, window_tiles, limit, threshold: tl.float64,
    rectangles, INCLUSIVE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills the window's `mask`, and marks in `suppressed` what the boxes kept before the window suppress."""
    image, block, group = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    pitch, start, window = tiles.to(tl.int64) * TILE, first_tile * TILE, tl.num_programs(2) * GROUP
    kept = tl.load(counts + image, first_tile > 0, 0).to(tl.int32)
    in_triangle = group * GROUP < (block + 1) * COLUMNS
    if kept >= limit or not (in_triangle or group * GROUP < kept):
        return
    lanes = tl.arange(0, COLUMNS)[None, :]
    columns = start + block * COLUMNS + lanes
    source = tl.load(sources + image * pitch + columns)
    if tl.max(source) < 0:
        return
    table += image * FIELDS * pitch
    if labels is not None:
        labels += image * pitch
    bits = _tile_of_mask(mask, image, window_tiles, block * COLUMNS // TILE) + block * COLUMNS % TILE
    iou_threshold = rounded(threshold, table.dtype.element_ty)

    # This program takes its group of the window, then the same group of each `window` kept boxes. One loop serves
    # both, with the window at negative positions, so that the comparison is compiled once.
    position = group * GROUP - tl.where(in_triangle, window, 0)
    while position < kept:
        first = tl.multiple_of(tl.where(position < 0, start + window + position, position), 32)
        if rectangles is None:
            word = suppressor_bits(table, labels, pitch, first, columns, iou_threshold, INCLUSIVE)
        else:
            wanted = tl.where(source >= 0, low_bits(tl.where(position < 0, columns, kept) - first), 0)
            word = rotated_suppressor_bits(table, labels, rectangles, pitch, first, columns, wanted, iou_threshold)
        if position < 0:
            tl.store(bits + (first - start) // 32 * TILE + lanes, word & low_bits(columns - first))
        else:
            tl.store(suppressed + image * pitch + columns, 1, (word & low_bits(kept - first)) != 0)
        position += 32
        if position % GROUP == 0:
            position += window - GROUP


@triton.jit
def _resolve_tile(bits, kept_words, tile, alive) -> tl.tensor:
    """Which of a tile's `alive` candidates are kept, given their words of the mask and the earlier tiles' verdicts."""
    lanes, words = tl.arange(0, TILE), tl.arange(0, WORDS)
    bits += words[:, None] * TILE + lanes
    # The mask kernel writes no word that lies wholly past a candidate.
    inside = tl.load(bits + tile * (WORDS * TILE), (words[:, None] * 32 < lanes) & alive[None, :], 0)
    earlier = 0
    while earlier < tile:
        suppressors = tl.load(bits + earlier * (WORDS * TILE), alive[None, :], 0)
        alive &= tl.max(suppressors & tl.load(kept_words + earlier * WORDS + words)[:, None], 0) == 0
        earlier += 1

    # Greedy NMS is the one solution of "kept = alive and not suppressed by a kept earlier box". After n rounds at
    # least the first n flags are final; on real detections all are after a few.
    keep, changed = alive, True
    while changed:
        previous, keep = keep, alive & (tl.max(inside & pack(keep)[:, None], 0) == 0)
        changed = tl.max((keep != previous).to(tl.int32)) != 0
    return keep


# Loads from an unaligned `mask` aren't vectorised, so each thread gets one candidate and reduces its words alone.
@triton.jit(
    do_not_specialize=["tiles", "first_tile", "window_tiles", "limit", "width"], do_not_specialize_on_alignment=["mask"]
)
def _scan_kernel(
    table, labels, sources, suppressed, counts, mask, kept_words, indices, tiles, first_tile, window_tiles, limit, width
) -> None:
    """Appends the window's survivors to `indices[image]`. After the last window, pads it to `width`."""
    image, pitch = tl.program_id(0).to(tl.int64), tiles.to(tl.int64) * TILE
    table += image * FIELDS * pitch
    kept_words += image * window_tiles * WORDS
    indices += image * width
    lanes = tl.arange(0, TILE)
    is_last = first_tile + window_tiles == tiles
    kept = tl.load(counts + image, first_tile > 0, 0).to(tl.int32)

    tile, survivors = 0, 0
    while tile < window_tiles and kept < limit:
        rank = (first_tile + tile) * TILE + lanes
        source = tl.load(sources + image * pitch + rank)
        alive = (source >= 0) & (tl.load(suppressed + image * pitch + rank) == 0)
        box = load_entries(table + rank, pitch)
        if labels is not None:
            label = tl.load(labels + image * pitch + rank)
        # Empty tiles come in runs, behind a score threshold, so it is worth asking only after one.
        if survivors == 0:
            survivors = tl.max(alive.to(tl.int32))
        keep = alive
        if survivors != 0:
            keep = _resolve_tile(_tile_of_mask(mask, image, window_tiles, tile), kept_words, tile, alive)
        tl.store(kept_words + tile * WORDS + tl.arange(0, WORDS), pack(keep))
        # The next tile reads `kept_words`, and the stores below overwrite what other threads loaded above.
        tl.debug_barrier()
        slot = kept + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(indices + slot, source, keep & (slot < limit))
        if not is_last:
            store_entries(table + slot, pitch, box, keep)
            if labels is not None:
                tl.store(labels + image * pitch + slot, label, keep)
        survivors = tl.sum(keep.to(tl.int32))
        kept += survivors
        tile += 1

    kept = tl.minimum(kept, limit)
    tl.debug_barrier()
    tl.store(counts + image, kept)
    padding = kept.to(tl.int64)
    while is_last and padding < width:
        tl.store(indices + padding + lanes, -1, padding + lanes < width)
        padding += TILE


def _windows(images: int, tiles: int, limit: int) -> Iterator[tuple[int, int]]:
    """The first tile and the number of tiles of each window."""
    widest = max(1, min(MAX_WINDOW_TILES, math.isqrt(8 * MAX_MASK_BYTES // images) // TILE.value))
    # A small limit is usually reached early, so a short first window spares most of the comparisons.
    start = cdiv(3 * limit, TILE.value)
    if start <= min(widest, tiles // 2):
        yield 0, start
    else:
        start = 0
    for remaining in range(cdiv(tiles - start, widest), 0, -1):
        size = cdiv(tiles - start, remaining)
        yield start, size
        start += size


def suppress(candidates: Candidates, iou_threshold: float, max_output: int) -> tuple[Tensor, Tensor]:
    """The sources of the first `max_output` kept candidates, [B, max_output] padded with -1, and their number [B]."""
    images, pitch = candidates.sources.shape
    tiles, limit = pitch // TILE.value, min(max_output, candidates.length)
    windows = list(_windows(images, tiles, limit))
    widest = max(size for _, size in windows)
    new_empty = candidates.sources.new_empty
    indices, counts = new_empty(images, max_output, dtype=torch.int64), new_empty(images, dtype=torch.int64)
    kept_words = new_empty(images * widest * WORDS.value, dtype=torch.uint32)
    mask = new_empty(len(kept_words) * widest * TILE.value, dtype=torch.uint32)
    columns, warps = UPRIGHT_PROGRAM if candidates.rectangles is None else ROTATED_PROGRAM
    for first, size in windows:
        window = min(size * TILE.value, candidates.length - first * TILE.value)
        grid = (images, cdiv(window, columns), cdiv(window, GROUP.value))
        state = (*candidates.buffers, counts, mask)
        _mask_kernel[grid](
            *state, tiles, first, size, limit, iou_threshold, candidates.rectangles, candidates.inclusive, columns,
            num_warps=warps, enable_fp_fusion=False,
        )  # fmt: skip
        _scan_kernel[(images,)](*state, kept_words, indices, tiles, first, size, limit, max_output, num_warps=16)
    return indices, counts
