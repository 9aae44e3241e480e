"""What the pooling kernels share: bins made of whole cells."""

import triton
import triton.language as tl


@triton.jit
def round_half_away(x) -> tl.tensor:
    """C's `round`. Adding a half first would be wrong just below 0.5."""
    whole = tl.floor(tl.abs(x))
    whole += (tl.abs(x) - whole >= 0.5).to(x.dtype)
    return tl.where(x < 0, -whole, whole)


@triton.jit
def cell_range(start, bin_size, index, limit, rest=None) -> tuple[tl.tensor, ...]:
    """The cells [first, end) of bin `index`, counted from the whole `start` plus `rest`, and cut to [0, limit]."""
    first, end = index.to(start.dtype) * bin_size, (index + 1).to(start.dtype) * bin_size
    if rest is not None:
        first, end = first + rest, end + rest
    first, end = tl.floor(first) + start, tl.ceil(end) + start
    limit = limit.to(start.dtype)
    return tl.minimum(tl.maximum(first, 0), limit).to(tl.int32), tl.minimum(tl.maximum(end, 0), limit).to(tl.int32)
