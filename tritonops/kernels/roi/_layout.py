"""Steers how Triton spreads a block over threads."""

import triton
import triton.language as tl

VECTOR = 8  # channels that are loaded at once, if they are adjacent and aligned
# It lays threads along a scattered block's first axis. No other release may get a false hint: 3.9 computes addresses
# from it, and gives wrong results.
TRITON_3_6 = tl.constexpr(triton.__version__.startswith("3.6."))


def vector_of(channels: int, strides: tuple[int, ...]) -> int:
    """How many of a map's channels can be loaded at once: 0 if they aren't adjacent."""
    image_stride, channel_stride, y_stride, x_stride = strides
    if channel_stride != 1 or x_stride <= 1 or channels == 1:
        return 0
    return 1 if (channels | image_stride | y_stride | x_stride) % VECTOR else VECTOR


@triton.jit
def in_vectors(number, VECTOR: tl.constexpr) -> tl.tensor:
    """A multiple of what `vector_of` gave, unchanged but known to be one."""
    if VECTOR > 1:
        number = number // VECTOR * VECTOR
    return number


@triton.jit
def add_neighbours(sums) -> tl.tensor:
    """Halves the last axis of a 3-D block. Unlike a reduction, this leaves no sum repeated across threads."""
    even, odd = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1], sums.shape[2] // 2, 2)))
    return even + odd


@triton.jit
def last_axis_first(pointers, offsets) -> tl.tensor:
    """Their sum, a 3-D block, such that an access lays threads along its last axis and then its middle one.

    Triton does so by itself from 3.7 on. For 3.6 we claim a contiguity that isn't there. The offsets must have no known
    alignment: that is what keeps the claim from widening the access.
    """
    pointers += offsets
    return tl.max_contiguous(pointers, [1, 2, 4]) if TRITON_3_6 else pointers


@triton.jit
def load_cells(planes, cell, wanted, DTYPE: tl.constexpr, CHANNELS_LAST: tl.constexpr) -> tl.tensor:
    """With threads along whatever is adjacent in memory."""
    if not CHANNELS_LAST:
        return tl.load(last_axis_first(planes, cell), wanted, 0).to(DTYPE)
    elif TRITON_3_6:
        return tl.load(planes + cell, wanted, 0).to(DTYPE)
    else:
        pointers, wanted = tl.broadcast(planes + cell, wanted)
        values = tl.load(tl.permute(pointers, (2, 1, 0)), tl.permute(wanted, (2, 1, 0)), 0)
        return tl.permute(values, (2, 1, 0)).to(DTYPE)
