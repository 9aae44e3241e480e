"""Arithmetic that Triton lacks, or doesn't do alike on every target."""

import math

import triton
import triton.language as tl


@triton.jit
def divide(a, b) -> tl.tensor:
    """IEEE division of two tensors of one type. In float32, `/` may be off by two units in the last place."""
    if a.dtype == tl.float64:
        return a / b
    else:
        return tl.div_rn(a, b)


@triton.jit
def maximum(a, b) -> tl.tensor:
    """NaN if either is, as in NumPy and torch."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b) -> tl.tensor:
    """NaN if either is, as in NumPy and torch."""
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def all_finite(values) -> tl.tensor:
    """For a tuple of tensors, where none of them is infinite or NaN."""
    finite = tl.abs(values[0]) < float("inf")
    for i in tl.static_range(1, len(values)):
        finite &= tl.abs(values[i]) < float("inf")
    return finite


@triton.jit
def exp(x) -> tl.tensor:
    """Computed in float64 and rounded once. In float32, `tl.exp` is approximate and differs between targets."""
    return tl.exp(x.to(tl.float64)).to(x.dtype)


@triton.jit
def rounded(number, like) -> tl.tensor:
    """A kernel argument that is annotated `tl.float64`, rounded to the type of the tensor `like`."""
    return tl.full((), number, tl.float64).to(like.dtype)


QUARTER_PI = tl.constexpr(math.pi / 4)
TAN_EIGHTH_PI = tl.constexpr(math.tan(math.pi / 8))


@triton.jit
def atan(x) -> tl.tensor:
    """The arctangent of a float32 or float64 tensor, to a few units in the last place."""
    size = tl.abs(x)
    # Measured from the nearest multiple of pi/4 the angle is at most pi/8, where the Taylor series converges fast.
    past_first, past_second = size > TAN_EIGHTH_PI, size * TAN_EIGHTH_PI > 1
    rise = tl.where(past_second, -1, tl.where(past_first, size - 1, size))
    run = tl.where(past_second, size, tl.where(past_first, size + 1, 1))
    tangent = divide(rise, run)

    TERMS: tl.constexpr = 20 if x.dtype == tl.float64 else 9
    series = tl.zeros_like(x)
    for k in tl.static_range(TERMS - 1, -1, -1):
        series = 1 / (2 * k + 1) - tangent * tangent * series
    angle = (past_first.to(x.dtype) + past_second.to(x.dtype)) * QUARTER_PI + tangent * series
    return tl.where(x < 0, -angle, angle)
