"""What the pooling kernels share: bins made of whole cells, and the search for the RoIs that reach a tile."""

import triton
import triton.language as tl


@triton.jit
def round_half_away(x) -> tl.tensor:
    """C's `round`. Adding a half first would be wrong just below 0.5."""
    whole = tl.floor(tl.abs(x))
    whole += (tl.abs(x) - whole >= 0.5).to(x.dtype)
    return tl.where(x < 0, -whole, whole)


@triton.jit
def cell_range(start, bin_size, index, limit) -> tuple[tl.tensor, ...]:
    """The cells [first, end) of bin `index`, counted from the whole number `start` and cut to [0, limit]."""
    first = tl.floor(index.to(start.dtype) * bin_size) + start
    end = tl.ceil((index + 1).to(start.dtype) * bin_size) + start
    limit = limit.to(start.dtype)
    return tl.minimum(tl.maximum(first, 0), limit).to(tl.int32), tl.minimum(tl.maximum(end, 0), limit).to(tl.int32)


@triton.jit
def any_in_image(rows, image, DTYPE: tl.constexpr) -> tl.tensor:
    """Whether a block of RoIs names `image` at all. Most blocks of a large batch don't, and cost only this."""
    return tl.max((tl.floor(tl.load(rows).to(DTYPE)) == image.to(DTYPE)).to(tl.int32)) > 0
