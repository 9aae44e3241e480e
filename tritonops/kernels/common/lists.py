"""A grid over several lists of one length, a block at a time. It lies along axis 0, the only axis that may be long."""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import cdiv


def list_grid(lists: int, length: int, block: int) -> tuple[int]:
    return (lists * cdiv(length, block),)


@triton.jit
def list_and_start(length, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's list, in 64 bits, and the first position of its block."""
    blocks = tl.cdiv(length, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK
