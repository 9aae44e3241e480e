"""Sets of 32 things as uint32 words."""

import triton
import triton.language as tl


@triton.jit
def low_bits(count) -> tl.tensor:
    """The lowest `count` bits, for any `count`."""
    ones = tl.full((), 0xFFFFFFFF, tl.uint32)
    return tl.where(count >= 32, ones, ones ^ (ones << (tl.maximum(count, 0) & 31).to(tl.uint32)))


@triton.jit
def pack(flags) -> tl.tensor:
    """Booleans as words, 32 to each."""
    return tl.sum(tl.reshape(flags.to(tl.uint32), (flags.numel // 32, 32)) << tl.arange(0, 32)[None, :], 1)


@triton.jit
def popcount(word) -> tl.tensor:
    """Triton has no portable one, but LLVM knows this form and emits the instruction."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def lowest_bit(word) -> tl.tensor:
    """The position of the lowest set bit, or 31 if there is none."""
    return popcount(word ^ (word - 1)) - 1


@triton.jit
def nth_bit(word, rank) -> tl.tensor:
    """The position of the set bit that has `rank` set bits below it."""
    position = tl.zeros_like(rank)
    for level in tl.static_range(1, 6):
        higher = position + (32 >> level)
        position = tl.where(popcount(word << (32 - higher).to(tl.uint32)) <= rank, higher, position)
    return position
