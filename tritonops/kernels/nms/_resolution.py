"""What one program does with the comparisons: decide which candidates of a tile are kept, and hand those on.

A tile's mask is [words, tile size]: bit i of `[w, j]` says that candidate 32 w + i would suppress the tile's jth.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.bits import low_bits, pack
from tritonops.kernels.nms._candidates import load_slots, store_slots
from tritonops.kernels.nms._suppression import store_entries, suppressor_bits

STEP = tl.constexpr(32)  # words of earlier tiles that are read at once
MAX_ROUNDS = tl.constexpr(16)  # about as long as going word by word takes


@triton.jit
def spared_by_earlier(bits, kept_words, words, room, mask) -> tl.tensor:
    """Which of a tile's candidates in `mask` no kept box of the `words` before the tile suppresses.

    One program reads the whole triangle here, so it loads vectors and reduces only once. The verdicts pass through
    `room`, or Triton would give what follows the same layout, in which every round has to reduce across warps.
    """
    lanes = tl.arange(0, mask.numel)
    hits = tl.zeros((STEP, mask.numel), tl.uint32)
    first = 0
    while first < words:
        word = first + tl.arange(0, STEP)
        suppressors = tl.load(bits + (word[:, None] * mask.numel + lanes), (word < words)[:, None])
        hits |= suppressors & tl.load(kept_words + word, word < words, 0)[:, None]
        first += STEP
    tl.debug_barrier()
    tl.store(room + lanes, tl.max(hits, 0).to(tl.int32), mask)
    tl.debug_barrier()
    return tl.load(room + lanes, mask, 1) == 0


@triton.jit
def resolve_tile(bits, alive) -> tl.tensor:
    """Which `alive` candidates are kept, given the tile's comparisons with itself."""
    SIZE: tl.constexpr = alive.numel
    lanes, words = tl.arange(0, SIZE), tl.arange(0, SIZE // 32)[:, None]
    # Without vectors each thread gets one candidate, and reduces its words alone.
    offsets = tl.max_contiguous(words * SIZE + lanes, [1, 1])
    inside = tl.load(bits + offsets, (words * 32 < lanes) & alive[None, :], 0)  # later words are unwritten

    # Greedy NMS is the one solution of "kept = alive and not suppressed by a kept earlier box". Real detections reach
    # it in a few rounds, but a chain of boxes that each suppress the next would need one for each box.
    keep, changed, rounds = alive, True, 0
    while changed and rounds < MAX_ROUNDS:
        previous, keep = keep, alive & (tl.max(inside & pack(keep)[:, None], 0) == 0)
        changed = tl.max((keep != previous).to(tl.int32)) != 0
        rounds += 1
    if changed:
        keep = _resolve_by_words(bits, alive)
    return keep


@triton.jit
def _resolve_by_words(bits, alive) -> tl.tensor:
    """The same time for any mask. Within a word it goes box by box, in every thread, so that none waits for another."""
    SIZE: tl.constexpr = alive.numel
    lanes = tl.arange(0, SIZE)
    for word in range(SIZE // 32):
        free = tl.sum(tl.where(alive & (lanes // 32 == word), 1 << (lanes % 32), 0)).to(tl.uint32)
        kept = free & 1
        for bit in tl.static_range(1, 32):
            kept |= tl.where(tl.load(bits + word * (SIZE + 32) + bit) & kept == 0, free & (1 << bit), 0)
        alive &= tl.load(bits + word * SIZE + lanes, alive & (word * 32 < lanes), 0) & kept == 0
    return alive


@triton.jit
def append_kept(slots, candidates, keep, kept, indices, limit, moving, LABELLED: tl.constexpr) -> tl.tensor:
    """Reports the `candidates` to `keep` and, if `moving`, puts them behind the `kept` at the front of the table."""
    source, label, entries = candidates
    tl.debug_barrier()  # these stores overwrite what other threads have loaded
    slot = kept + tl.cumsum(keep.to(tl.int32), 0) - 1
    tl.store(indices + slot, source, keep & (slot < limit))
    if moving:
        store_entries(slots.table + slot, slots.pitch, entries, keep)
        if LABELLED:
            tl.store(slots.labels + slot, label, keep)
    return kept + tl.sum(keep.to(tl.int32))


@triton.jit
def compare_and_resolve(
    slots, bits, start, count, alive, threshold, LABELLED: tl.constexpr, INCLUSIVE: tl.constexpr
) -> tl.tensor:
    """Which of `count` candidates from `start` on are kept. The program compares them itself, with `bits` as room."""
    lanes = tl.arange(0, alive.numel)[None, :]
    first = 0
    while first < count - 1:
        word = suppressor_bits(slots, tl.multiple_of(start + first, 32), start + lanes, threshold, LABELLED, INCLUSIVE)
        tl.store(bits + first // 32 * alive.numel + lanes, word & low_bits(lanes - first))
        first += 32
    tl.debug_barrier()
    return resolve_tile(bits, alive)


@triton.jit
def _gather_spared(
    slots, start, kept, threshold, SIZE: tl.constexpr, LABELLED: tl.constexpr, INCLUSIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Moves a tile's candidates that no kept box suppresses up behind the kept boxes. Returns where, and how many."""
    columns = start + tl.arange(0, SIZE)
    hits = tl.zeros((1, SIZE), tl.uint32)
    first = 0
    while first < kept:
        word = suppressor_bits(slots, tl.multiple_of(first, 32), columns[None, :], threshold, LABELLED, INCLUSIVE)
        hits |= word & low_bits(kept - first)
        first += 32
    source, label, entries = load_slots(slots, columns, LABELLED)
    spared = ((source >= 0) & (tl.reshape(hits, (SIZE,)) == 0)).to(tl.int32)
    tl.debug_barrier()
    store_slots(slots, first + tl.cumsum(spared, 0) - 1, source, label, entries, spared != 0)
    tl.debug_barrier()
    return first, tl.sum(spared)


@triton.jit
def sweep(
    slots, bits, start, kept, indices, limit, threshold,
    SIZE: tl.constexpr, LABELLED: tl.constexpr, INCLUSIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Finishes an image from candidate `start` on, with no help from other programs. Returns the number kept."""
    lanes = tl.arange(0, SIZE)
    while start < slots.pitch and kept < limit:
        # Behind a score threshold most tiles are empty.
        ahead = start + tl.arange(0, 8 * SIZE)
        present = tl.load(slots.sources + ahead, ahead < slots.pitch, -1) >= 0
        skipped = tl.min(tl.where(present, ahead - start, 8 * SIZE)) // SIZE
        start += skipped * SIZE
        if skipped < 8:
            first, count = _gather_spared(slots, start, kept, threshold, SIZE, LABELLED, INCLUSIVE)
            if count > 0:
                keep = compare_and_resolve(slots, bits, first, count, lanes < count, threshold, LABELLED, INCLUSIVE)
                candidates = load_slots(slots, first + lanes, LABELLED)
                kept = append_kept(slots, candidates, keep, kept, indices, limit, True, LABELLED)
                tl.debug_barrier()
            start += SIZE
    return kept


@triton.jit
def pad_indices(indices, kept, width, BLOCK: tl.constexpr) -> None:
    first = kept.to(tl.int64)
    while first < width:
        place = first + tl.arange(0, BLOCK)
        tl.store(indices + place, -1, place < width)
        first += BLOCK
