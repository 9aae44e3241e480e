"""Packed masks: an int32 array, with a record for each mask.

A mask is cut into bands of 32 rows, and each column of a band is a word, with the top row in its lowest bit. A record
holds each band's first set column, then the ends of those spans, then each band's area, and then the words. Zeros pad
those numbers, and each band of words, to a multiple of four.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tritonops_reference.common.types import Array

PIXELS = 2**18  # small masks are taken together, up to this many pixels


class Records(NamedTuple):
    """Views of the parts."""

    firsts: Array  # [N, bands]
    ends: Array
    areas: Array
    words: Array  # uint32 [N, bands, padded width]


def _sizes(height: int, width: int) -> tuple[int, int, int]:
    bands = -(-height // 32)
    return bands, -(-3 * bands // 4) * 4, -(-width // 4) * 4


def empty_masks(count: int, height: int, width: int) -> Array:
    bands, numbers, pitch = _sizes(height, width)
    return np.zeros((count, numbers + bands * pitch), np.int32)


def records_of(packed: Array, height: int, width: int) -> Records:
    bands, numbers, pitch = _sizes(height, width)
    packed = np.ascontiguousarray(packed)
    firsts, ends, areas = (packed[:, part * bands : (part + 1) * bands] for part in range(3))
    return Records(firsts, ends, areas, packed[:, numbers:].view(np.uint32).reshape(len(packed), bands, pitch))


def groups(count: int, pixels: int) -> Iterator[slice]:
    step = max(PIXELS // max(pixels, 1), 1)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def span(flags: Array) -> slice:
    """From the first true flag to the last."""
    found = np.flatnonzero(flags)
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 0)


def extent(records: Records, group: slice) -> tuple[slice, slice]:
    """The bands and columns that hold all the set pixels of those masks."""
    occupied = records.areas[group] > 0
    if not occupied.any():
        return slice(0, 0), slice(0, 0)
    return span(occupied.max(axis=0)), slice(int(records.firsts[group][occupied].min()), int(records.ends[group].max()))


def count_bits(words: Array) -> Array:
    """The set bits along the last axis, for words of 32 or 64 bits."""
    every_byte = words.dtype.type(np.iinfo(words.dtype).max // 255)
    pairs, nibbles, octets = (every_byte * words.dtype.type(pattern) for pattern in (0x55, 0x33, 0x0F))
    words = words - ((words >> 1) & pairs)
    words = (words & nibbles) + ((words >> 2) & nibbles)
    words = (words + (words >> 4)) & octets
    return ((words * every_byte) >> (8 * words.itemsize - 8)).sum(axis=-1, dtype=np.int64)


def write_words(records: Records, group: slice, band: int, left: int, words: Array) -> None:
    """Puts `words` [n, bands, columns] into empty bands, from that band and column on."""
    _, bands, columns = words.shape
    place, occupied = (group, slice(band, band + bands)), words != 0
    records.words[(*place, slice(left, left + columns))] = words
    records.areas[place] = areas = count_bits(words)
    records.firsts[place] = np.where(areas, left + occupied.argmax(axis=2), 0)
    records.ends[place] = np.where(areas, left + columns - occupied[..., ::-1].argmax(axis=2), 0)


def write_pixels(records: Records, group: slice, top: int, left: int, pixels: Array) -> None:
    """Likewise for bool `pixels` [n, rows, columns], from that row and column on."""
    anywhere = pixels.max(axis=0) if len(pixels) > 1 else pixels[0]
    rows = span(anywhere.max(axis=1, initial=False))
    columns = span(anywhere[rows].max(axis=0, initial=False))
    pixels = pixels[:, rows, columns]
    if not pixels.size:
        return
    (count, height, width), (band, skipped) = pixels.shape, divmod(top + rows.start, 32)
    bands = -(-(skipped + height) // 32)
    bits = np.zeros((count, bands, 4, 8, width), np.uint8)
    bits.reshape(count, -1, width)[:, skipped : skipped + height] = pixels
    bits *= 1 << np.arange(8, dtype=np.uint8)[:, None]
    octets = np.bitwise_or.reduce(bits, axis=3).astype(np.uint32) << np.arange(0, 32, 8, dtype=np.uint32)[:, None]
    write_words(records, group, band, left + columns.start, np.bitwise_or.reduce(octets, axis=2))


def pixels_of(words: Array) -> Array:
    """bool [n, 32 * bands, columns] for `words` [n, bands, columns]."""
    count, bands, columns = words.shape
    octets = (words[:, :, None] >> np.arange(0, 32, 8, dtype=np.uint32)[:, None]).astype(np.uint8)
    bits = octets[:, :, :, None] & (1 << np.arange(8, dtype=np.uint8)[:, None])
    return bits.reshape(count, 32 * bands, columns) != 0
