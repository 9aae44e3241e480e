"""COCO's run-length encoding. A mask is read down its columns, and its runs are clear and set by turns."""

import numpy as np

from tritonops_reference.common.types import Array
from tritonops_reference.masks._words import empty_masks, extent, groups, records_of, write_words

RUNS = 2**16  # masks are spelled together, up to about this many runs


def _band_heights(height: int) -> Array:
    return np.minimum(height - np.arange(0, height, 32), 32).astype(np.uint32)


def _rows_of_bands(height: int) -> Array:
    """For each band, the bits that are pixels."""
    return np.uint32(0xFFFFFFFF) >> (32 - _band_heights(height))


def mask_runs(masks: Array, height: int, width: int) -> Array:
    """Where each run ends. Each mask's last one ends at its number of pixels."""
    if not (len(masks) and height and width):
        return np.zeros(len(masks), np.int32)
    records, ends = records_of(masks, height, width), []
    for group in groups(len(masks), height * width):
        _, columns = extent(records, group)
        # A run that reaches the bottom of a column ends in the next one.
        words = records.words[group, :, columns.start : min(columns.stop + 1, width)].transpose(0, 2, 1).copy()
        last_pixels = (words >> (_band_heights(height) - 1)).reshape(len(words), -1)
        before = words << 1
        before.reshape(len(words), -1)[:, 1:] |= last_pixels[:, :-1]
        changes = ((words ^ before) & _rows_of_bands(height)).ravel()
        places = np.flatnonzero(changes != 0)
        bits = np.flatnonzero(np.unpackbits(changes[places].astype("<u4").view(np.uint8), bitorder="little") != 0)
        mask, x, band = np.unravel_index(places, words.shape)
        starts = ((columns.start + x) * height + 32 * band).astype(np.int32)
        found, owners = starts[bits >> 5] + (bits & 31).astype(np.int32), mask[bits >> 5]
        ends.append(np.insert(found, np.searchsorted(owners, np.arange(len(words)), "right"), height * width))
    return np.concatenate(ends)


def rle_text(ends: Array, pixels: int, capacity: int) -> Array:
    """A line of characters for each mask, and then zeros."""
    text, length = np.zeros(capacity, np.uint8), 0
    bounds = np.append(0, np.flatnonzero(ends == pixels) + 1)
    for part in np.split(ends, np.unique(bounds[np.searchsorted(bounds, np.arange(RUNS, len(ends), RUNS))])):
        lines = _spell(_numbers(part, pixels), part == pixels)[: capacity - length]
        text[length : length + len(lines)] = lines
        length += len(lines)
    return text


def _numbers(ends: Array, pixels: int) -> Array:
    """The lengths of a mask's first three runs, and then how much longer each is than the one before last."""
    previous = np.roll(ends, 1)
    is_first = previous == pixels
    lengths = ends - np.where(is_first, 0, previous)
    is_early = is_first | np.roll(is_first, 1) | np.roll(is_first, 2)
    return lengths - np.where(is_early, 0, np.roll(lengths, 2))


def _spell(numbers: Array, ends_line: Array) -> Array:
    """A character is 48 plus five bits of a number, lowest first, plus 32 unless the rest is only its sign."""
    characters, pending = np.zeros((len(numbers), 8), np.uint8), np.arange(len(numbers))
    characters[ends_line, -1] = ord("\n")
    for place in characters.T[:-1]:
        goes_on = (numbers < -16) | (numbers >= 16)
        place[pending] = 48 + (numbers & 31) + 32 * goes_on
        numbers, pending = numbers[goes_on] >> 5, pending[goes_on]
    return characters[characters != 0]


def runs_to_masks(ends: Array, bounds: Array, height: int, width: int) -> Array:
    """The end of a run flips its pixel and all later ones: first within its word, and then in the words after it."""
    masks = empty_masks(len(bounds) - 1, height, width)
    if not (height and width):
        return masks
    records, rows = records_of(masks, height, width), _rows_of_bands(height)
    for group in groups(len(masks), height * width):
        count, flips = group.stop - group.start, ends[bounds[group.start] : bounds[group.stop]]
        owners = np.repeat(np.arange(count), np.diff(bounds[group.start : group.stop + 1]))
        inside = flips < height * width
        x, y = np.divmod(flips[inside], height)
        words = np.zeros((count, width * len(rows)), np.uint32)
        places = (owners[inside] * width + x) * len(rows) + y // 32
        np.bitwise_xor.at(words.ravel(), places, np.uint32(0xFFFFFFFF) << (y % 32).astype(np.uint32))
        words[:, 1:] ^= np.bitwise_xor.accumulate(words[:, :-1] >> 31, axis=1) * np.uint32(0xFFFFFFFF)
        write_words(records, group, 0, 0, (words.reshape(count, width, -1) & rows).transpose(0, 2, 1))
    return masks
