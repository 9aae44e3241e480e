"""COCO's run-length encoding. A mask is read down its columns, and a run is known by where it ends in that order.

Each mask's last run ends at its number of pixels, and no other does. So in a list of all masks' ends, a run's
characters depend only on the few entries before it. Finding the runs and spelling them each count, sum and write.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.bits import low_bits, lowest_bit, popcount
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.masks._words import band_grid, load_words, no_summary, record_of, store_summary, store_words
from tritonops.kernels.masks.outputs import empty_words

COLUMNS = tl.constexpr(64)
RUNS = tl.constexpr(512)
DIGITS = tl.constexpr(7)  # of five bits, for a signed number up to 2**30
DECODED_COLUMNS = tl.constexpr(256)


@triton.jit
def _pixel_before(record, x, height, width) -> tl.tensor:
    """A column's first pixel follows the last of the column before it."""
    return load_words(record, (height - 1) // 32, x - 1, height, width) >> ((height - 1) % 32).to(tl.uint32)


@triton.jit
def _changes(record, top, x, previous, height, width) -> tuple[tl.tensor, tl.tensor]:
    """The pixels of a band's columns that differ from the one before them; and each column's last pixel."""
    word = load_words(record, top // 32, x, height, width)
    return tl.where(x < width, (word ^ (word << 1 | previous)) & low_bits(height - top), 0), word >> 31


@kernel(threads=32)
def _count_runs_kernel(words, counts, height, width) -> None:
    """How many runs end in each column."""
    mask, left = list_and_start(width, COLUMNS)
    record, x = record_of(words, mask, height, width), left + tl.arange(0, COLUMNS)
    previous, count = _pixel_before(record, x, height, width), (x == width - 1).to(tl.int32)
    top = 0
    while top < height:
        changes, previous = _changes(record, top, x, previous, height, width)
        count += popcount(changes)
        top += 32
    tl.store(counts + mask * width + x, count, x < width)


@kernel(threads=32)
def _write_runs_kernel(words, counts, totals, ends, height, width) -> None:
    mask, left = list_and_start(width, COLUMNS)
    record, x = record_of(words, mask, height, width), left + tl.arange(0, COLUMNS)
    count = tl.load(counts + mask * width + x, x < width, 0)
    if tl.max(count) > 0:
        at = ends + tl.load(totals + mask * width + x, x < width, 0) - count
        previous = _pixel_before(record, x, height, width)
        top = 0
        while top < height:
            changes, previous = _changes(record, top, x, previous, height, width)
            while tl.max(changes) != 0:
                tl.store(at, x * height + top + lowest_bit(changes), changes != 0)
                at += (changes != 0).to(tl.int32)
                changes &= changes - 1
            top += 32
        tl.store(at, height * width, x == width - 1)


@triton.jit
def _numbers(ends, count, pixels) -> tuple[tl.tensor, ...]:
    """For this program's runs: the number that spells each, its digits, and whether it is its mask's last."""
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)
    at, present = ends + run, run < count
    end, first = tl.load(at, present, 0), tl.load(at - 1, present & (run >= 1), pixels)
    second = tl.load(at - 2, present & (run >= 2), pixels)
    third = tl.load(at - 3, present & (run >= 3), pixels)
    # From a mask's fourth run on, the number is the difference from the run before last.
    number = end - tl.where(first == pixels, 0, first)
    number -= tl.where((first == pixels) | (second == pixels) | (third == pixels), 0, second - third)
    magnitude, digits = tl.where(number < 0, -1 - number, number), tl.full((RUNS,), 1, tl.int32)
    for digit in tl.static_range(1, DIGITS):
        digits = tl.where(magnitude >= 2 ** (5 * digit - 1), digit + 1, digits)
    return number, tl.where(present, digits, 0), (present & (end == pixels)).to(tl.int32)


@kernel()
def _count_text_kernel(ends, lengths, count, pixels) -> None:
    _, digits, is_last = _numbers(ends, count, pixels)
    tl.store(lengths + tl.program_id(0), tl.sum(digits + is_last))


@kernel()
def _write_text_kernel(ends, totals, text, count, pixels, capacity) -> None:
    number, digits, is_last = _numbers(ends, count, pixels)
    length = digits + is_last
    start = tl.load(totals + tl.program_id(0) - 1, tl.program_id(0) > 0, 0) + (tl.cumsum(length, 0) - length)
    for digit in tl.static_range(DIGITS + 1):
        character = tl.where(digit < digits, 48 + (number & 31) + tl.where(digit + 1 < digits, 32, 0), 10)
        tl.store(text + start + digit, character.to(tl.uint8), (digit < length) & (start + digit < capacity))
        number >>= 5


@triton.jit
def _decoded(ends, runs, start, rows) -> tl.tensor:
    """The words of `rows` pixels from each `start` on, for a mask with that many `runs`."""
    run, span = tl.zeros(start.shape, tl.int64), runs
    while span > 1:  # a binary search for the run that holds the first pixel
        half = span // 2
        run += tl.where(tl.load(ends + run + half - 1) <= start, half, 0)
        span -= half
    ones = low_bits(rows)
    word, end = tl.where(run % 2 == 1, ones, 0), tl.load(ends + run, run < runs - 1, start + rows)
    while tl.min(end - start) < rows:
        inside = end - start < rows
        word ^= tl.where(inside, ones ^ low_bits(end - start), 0)
        run += inside.to(tl.int64)
        end = tl.load(ends + run, inside & (run < runs - 1), start + rows)
    return word


@kernel()
def _decode_kernel(ends, bounds, words, count, height, width) -> None:
    mask, top = list_and_start(height, 32)
    first = tl.maximum(tl.load(bounds + mask), 0)
    runs = tl.minimum(tl.load(bounds + mask + 1), count) - first
    # The first run is clear, and so is the last of an odd number.
    first_set = tl.load(ends + first, runs > 1, height * width)
    past_set = tl.load(ends + first + runs - 2, (runs > 1) & (runs % 2 == 1), height * width)
    record, summary = record_of(words, mask, height, width), no_summary(width, DECODED_COLUMNS)
    left = 0
    while left < width:
        x, word = left + tl.arange(0, DECODED_COLUMNS), tl.zeros((DECODED_COLUMNS,), tl.uint32)
        if left + DECODED_COLUMNS > first_set // height and left * height < past_set:
            start = tl.minimum(x, width - 1) * height + top
            word = tl.where(x < width, _decoded(ends + first, runs, start, tl.minimum(height - top, 32)), 0)
        summary = store_words(record, top // 32, x, word, summary, height, width)
        left += DECODED_COLUMNS
    store_summary(record, top // 32, summary, height)


def mask_runs(masks: Tensor, height: int, width: int) -> Tensor:
    count = masks.shape[0]
    if not (count and height and width):
        return masks.new_zeros(count)
    masks, counts, grid = masks.contiguous(), masks.new_empty(count * width), list_grid(count, width, COLUMNS.value)
    _count_runs_kernel.launch(grid, masks, counts, height, width)
    totals = counts.cumsum(0)
    ends = masks.new_empty(int(totals[-1].item()))
    _write_runs_kernel.launch(grid, masks, counts, totals, ends, height, width)
    return ends


def rle_text(ends: Tensor, pixels: int, capacity: int) -> Tensor:
    count, text = ends.shape[0], ends.new_zeros(capacity, dtype=torch.uint8)
    if count:
        blocks, ends = cdiv(count, RUNS.value), ends.contiguous()
        lengths = ends.new_empty(blocks, dtype=torch.int64)
        _count_text_kernel.launch((blocks,), ends, lengths, count, pixels)
        _write_text_kernel.launch((blocks,), ends, lengths.cumsum(0), text, count, pixels, capacity)
    return text


def runs_to_masks(ends: Tensor, bounds: Tensor, height: int, width: int) -> Tensor:
    count = bounds.shape[0] - 1
    words = empty_words(ends, count, height, width)
    if count and height:
        _decode_kernel.launch(
            band_grid(count, height), ends.contiguous(), bounds.contiguous(), words, ends.shape[0], height, width
        )
    return words
