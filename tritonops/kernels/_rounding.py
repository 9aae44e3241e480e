"""What float32 rounds away, recovered in float32."""

import triton
import triton.language as tl

from tritonops.kernels._math import all_finite


@triton.jit
def add_compensated(total, lost, term) -> tuple[tl.tensor, tl.tensor]:
    """A step of Kahan's sum: the new `total` and `lost`. Both start at 0."""
    term -= lost
    summed = total + term
    return summed, tl.where(all_finite((summed,)), (summed - total) - term, 0)


@triton.jit
def product_error(a, b, product) -> tl.tensor:
    """Dekker's exact `a * b - product`, in float32. A lone `fma` would do, but the interpreter's rounds twice."""
    a_high, b_high = _twelve_bits(a), _twelve_bits(b)
    a_low, b_low = a - a_high, b - b_high
    return tl.fma(a_low, b_low, tl.fma(a_low, b_high, tl.fma(a_high, b_low, tl.fma(a_high, b_high, -product))))


@triton.jit
def _twelve_bits(x) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -4096).to(tl.float32, bitcast=True)
