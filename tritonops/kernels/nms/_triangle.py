"""The bits that say which candidates would suppress which: where they lie, and how a word of them is found."""

import triton
import triton.language as tl

from tritonops.kernels.nms._candidates import TILE, rectangles_of
from tritonops.kernels.nms._labels import BUCKETS
from tritonops.kernels.nms._rotated_suppression import rotated_suppressor_bits
from tritonops.kernels.nms._suppression import suppressor_bits

WORDS = tl.constexpr(TILE.value // 32)
GROUP = tl.constexpr(64)  # a program compares its candidates with this many earlier ones at a stretch


def mask_words(tiles: int) -> int:
    """Of one image: a triangle of tiles, then the words that say what was kept, with a tile's more for each bucket."""
    return (tiles * (tiles + 1) // 2 * TILE.value + tiles + BUCKETS.value) * WORDS.value


@triton.jit
def tile_of_mask(mask, tile) -> tl.tensor:
    """[(tile + 1) * WORDS, TILE]: bit i of `[w, j]` says that candidate 32 w + i would suppress this tile's jth."""
    return mask + tile * (tile + 1) // 2 * (WORDS * TILE)


@triton.jit
def mask_of(scratch, image, tiles) -> tuple[tl.tensor, tl.tensor]:
    """An image's triangle, and its kept words."""
    mask = scratch.to(tl.pointer_type(tl.uint32), bitcast=True)
    mask += image * ((tiles * (tiles + 1) // 2 * TILE + tiles + BUCKETS) * WORDS)
    return mask, tile_of_mask(mask, tiles)


@triton.jit
def suppressors(
    workspace, length, slots, first, columns, wanted, threshold,
    LABELLED: tl.constexpr, INCLUSIVE: tl.constexpr, ROTATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the bits `wanted` for each of `columns`, those i where box `first + i` would suppress it.

    `ROTATED` is the geometry's `rotated_shape`.
    """
    if ROTATED is not None:
        rectangles = rectangles_of(workspace, length)
        return rotated_suppressor_bits(slots, rectangles, first, columns, wanted, threshold, LABELLED, ROTATED)
    else:
        return suppressor_bits(slots, first, columns, threshold, LABELLED, INCLUSIVE) & wanted
