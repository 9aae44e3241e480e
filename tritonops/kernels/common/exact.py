"""Keeps what float32 rounds away, without float64 arithmetic.

A pair is `(value, error)`. The value is what the plain operations give, so decisions made on it are the reference's.
Adding the error makes it about twice as exact. Launch without fusion.
"""

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import INFINITY, divide

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
NEAR = tl.constexpr(2.0**25)  # RoIs that reach further keep their rounded positions


@triton.jit
def pair_of(wide, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From a float64 tensor."""
    value = wide.to(DTYPE)
    return value, (wide - value.to(tl.float64)).to(DTYPE)


@triton.jit
def pair_of_argument(number, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From a constant, or a kernel argument that is annotated `tl.float64`."""
    return pair_of(tl.full((), number, tl.float64), DTYPE)


@triton.jit
def product_error(a, b, product) -> tl.tensor:
    """`a * b - product`, rounded once, which the interpreter's `fma` isn't."""
    if INTERPRETED:
        return (a.to(tl.float64) * b.to(tl.float64) - product.to(tl.float64)).to(product.dtype)
    else:
        return tl.fma(a, b, -product)


@triton.jit
def plus(a, b) -> tuple[tl.tensor, tl.tensor]:
    value = a[0] + b[0]
    taken = value - a[0]
    return value, ((a[0] - (value - taken)) + (b[0] - taken)) + (a[1] + b[1])


@triton.jit
def minus(a, b) -> tuple[tl.tensor, tl.tensor]:
    return plus(a, (-b[0], -b[1]))


@triton.jit
def times(a, b) -> tuple[tl.tensor, tl.tensor]:
    value = a[0] * b[0]
    return value, product_error(a[0], b[0], value) + (a[0] * b[1] + a[1] * b[0])


@triton.jit
def multiple(a, number) -> tuple[tl.tensor, tl.tensor]:
    value = a[0] * number
    return value, product_error(a[0], number, value) + a[1] * number


@triton.jit
def over(a, number) -> tuple[tl.tensor, tl.tensor]:
    value = divide(a[0], number)
    return value, (a[1] - product_error(value, number, a[0])) * (1 / number)


@triton.jit
def at_least(a, least) -> tuple[tl.tensor, tl.tensor]:
    value = tl.maximum(a[0], least[0])
    return value, tl.maximum((a[0] - value) + a[1], (least[0] - value) + least[1])


@triton.jit
def cell_and_fraction(position, error, size) -> tuple[tl.tensor, tl.tensor]:
    """Of a finite pair, moved onto a map of the float `size`."""
    whole = tl.floor(position)
    fraction = position - whole
    if position.dtype == tl.float32:
        # Rounded to 2**-22, so that a sample on a cell's centre gives its neighbour no weight at all.
        fraction = (fraction + error + 3) - 3
        carry = tl.floor(fraction)
        whole, fraction = whole + carry, fraction - carry
    cell = tl.maximum(tl.minimum(whole, size - 1), 0)
    return cell.to(tl.int32), tl.where((whole >= 0) & (whole < size - 1), fraction, 0)


@triton.jit
def add_compensated(total, lost, term) -> tuple[tl.tensor, tl.tensor]:
    """Kahan's sum: the new total, and what it lost. An infinite total loses nothing, or it would turn into NaN."""
    term += lost
    added = total + term
    return added, tl.where(tl.abs(added) < INFINITY, term - (added - total), 0)
