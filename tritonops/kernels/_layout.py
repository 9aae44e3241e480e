"""Steers how Triton spreads a block over threads."""

import triton
import triton.language as tl


@triton.jit
def last_axis_first(pointers, offsets) -> tl.tensor:
    """Their sum, a 3-D block, marked so that an access lays threads along its last axis and then its middle one.

    For scattered pointers Triton 3.8 does so anyway, but 3.6 starts at the first axis. The offsets must have no known
    alignment: that is what keeps the mark from widening the access.
    """
    return tl.max_contiguous(pointers + offsets, [1, 2, 4])
