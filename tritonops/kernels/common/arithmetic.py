"""Arithmetic that Triton lacks, or doesn't do alike on every target."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype

INFINITY = tl.constexpr(math.inf)


def cdiv(count: int, size: int) -> int:
    """For launchers: Triton's own takes microseconds a call."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def triton_dtype(*tensors: Tensor) -> tl.dtype:
    return tl.float64 if compute_dtype(*tensors) == torch.float64 else tl.float32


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
    if values[0].dtype == tl.float32:  # LLVM can pass a chain of comparisons through local memory
        largest = tl.abs(values[0])
        for i in tl.static_range(1, len(values)):
            largest = maximum(largest, tl.abs(values[i]))
        return largest < INFINITY
    else:
        finite = tl.abs(values[0]) < INFINITY
        for i in tl.static_range(1, len(values)):
            finite &= tl.abs(values[i]) < INFINITY
        return finite


LOG2_E = tl.constexpr(1.4426950408889634)
LN2_HEAD, LN2_TAIL = tl.constexpr(0.693145751953125), tl.constexpr(1.4286068203094173e-06)  # k * head is exact
INVERSE_FACTORIALS = tl.constexpr(tuple(1 / math.factorial(n) for n in range(14)))


@triton.jit
def exp(x) -> tl.tensor:
    """For decisions: in float64, by IEEE operations alone, and rounded once. Library versions differ in the last bit.

    It is 2**k * exp(r) with |r| <= ln(2) / 2, where 14 terms of the series are enough. Launch without fusion.
    """
    wide = x.to(tl.float64)
    wide = tl.where(wide > -750, tl.where(wide < 750, wide, 750), -750)
    k = tl.floor(wide * LOG2_E + 0.5)
    rest = wide - k * LN2_HEAD - k * LN2_TAIL
    series = tl.zeros_like(wide)
    for n in tl.static_range(13, -1, -1):
        series = series * rest + INVERSE_FACTORIALS[n]
    # In two steps, because 2**k itself may be out of range.
    first = k.to(tl.int64) >> 1
    result = series * _power_of_two(first) * _power_of_two(k.to(tl.int64) - first)
    return tl.where(x == x, result.to(x.dtype), x)


NARROW_LN2_HEAD, NARROW_LN2_TAIL = tl.constexpr(0.693359375), tl.constexpr(-2.1219444005469057e-04)


@triton.jit
def exp_in_own_type(x) -> tl.tensor:
    """`exp` of x <= 0 for inner loops: float32 stays float32, and is within two units in the last place."""
    if x.dtype == tl.float64:
        return exp(x)
    else:
        x = tl.where(x < -110, -110, x)
        k = tl.floor(x * LOG2_E + 0.5)
        rest = x - k * NARROW_LN2_HEAD - k * NARROW_LN2_TAIL
        series = tl.zeros_like(x)
        for n in tl.static_range(7, -1, -1):
            series = series * rest + INVERSE_FACTORIALS[n]
        # 2**k may be subnormal, so it is taken as 2**(k + 64) * 2**-64, of which only the second product rounds.
        return series * ((k.to(tl.int32) + (127 + 64)) << 23).to(tl.float32, bitcast=True) * 2.0**-64


@triton.jit
def _power_of_two(exponent) -> tl.tensor:
    return ((exponent + 1023) << 52).to(tl.float64, bitcast=True)


LN2, SQRT_HALF = tl.constexpr(math.log(2)), tl.constexpr(math.sqrt(0.5))


@triton.jit
def log(x) -> tl.tensor:
    """For decisions, as `exp` is, but in its own type and only of normal, positive numbers and NaN."""
    if x.dtype == tl.float64:
        bits = x.to(tl.int64, bitcast=True)
        exponent = (bits >> 52) - 1022
        fraction = (bits - (exponent << 52)).to(tl.float64, bitcast=True)
    else:
        bits = x.to(tl.int32, bitcast=True)
        exponent = (bits >> 23) - 126
        fraction = (bits - (exponent << 23)).to(tl.float32, bitcast=True)
    low = fraction < rounded(SQRT_HALF, x.dtype)
    fraction, exponent = tl.where(low, 2 * fraction, fraction), tl.where(low, exponent - 1, exponent).to(x.dtype)
    z = divide(fraction - 1, fraction + 1)
    TERMS: tl.constexpr = 11 if x.dtype == tl.float64 else 5
    series = tl.zeros_like(x)
    for k in tl.static_range(TERMS - 1, -1, -1):
        series = series * (z * z) + 2 / (2 * k + 1)
    return tl.where(x == x, exponent * LN2 + z * series, x)


@triton.jit
def log1p(x) -> tl.tensor:
    """log(1 + x) for x in [0, 1], to a few units in the last place: the series of 2 atanh(x / (2 + x))."""
    z = x / (2 + x)
    TERMS: tl.constexpr = 17 if x.dtype == tl.float64 else 7
    series = tl.zeros_like(x)
    for k in tl.static_range(TERMS - 1, -1, -1):
        series = series * (z * z) + 2 / (2 * k + 1)
    return z * series


@triton.jit
def rounded(number, DTYPE: tl.constexpr) -> tl.tensor:
    """A kernel argument that is annotated `tl.float64`, rounded to `DTYPE`."""
    return tl.full((), number, tl.float64).to(DTYPE)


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


HALF_PI_HEAD = tl.constexpr(1.5707963267341256)  # short, so that its multiples are exact
HALF_PI_TAIL = tl.constexpr(6.077100506506192e-11)
QUARTERS_PER_RADIAN, RADIANS_PER_DEGREE = tl.constexpr(2 / math.pi), tl.constexpr(math.pi / 180)
TAYLOR_SIN_COS = tl.constexpr(tuple((-1) ** (n // 2) / math.factorial(n) for n in range(18)))
MAX_REST = tl.constexpr(13 / 16)  # just over pi / 4


@triton.jit
def sin_cos(angle, DEGREES: tl.constexpr = False) -> tuple[tl.tensor, tl.tensor]:
    """For decisions, as `exp` is, but left in float64. In degrees, quarter turns are exact. Launch without fusion."""
    wide = angle.to(tl.float64)
    if DEGREES:
        quarters = tl.floor(wide * (1 / 90) + 0.5)
        rest = (wide - quarters * 90) * RADIANS_PER_DEGREE
    else:
        quarters = tl.floor(wide * QUARTERS_PER_RADIAN + 0.5)
        rest = wide - quarters * HALF_PI_HEAD - quarters * HALF_PI_TAIL
    # An angle too large to reduce still gives some rotation.
    rest = tl.where(rest > MAX_REST, MAX_REST, tl.where(rest < -MAX_REST, -MAX_REST, rest))
    sin, cos = tl.zeros_like(rest), tl.zeros_like(rest)
    for n in tl.static_range(16, -1, -2):
        sin, cos = sin * (rest * rest) + TAYLOR_SIN_COS[n + 1], cos * (rest * rest) + TAYLOR_SIN_COS[n]
    sin *= rest
    quadrant = (quarters - 4 * tl.floor(quarters * 0.25)).to(tl.int32)
    sin, cos = tl.where(quadrant & 1 != 0, cos, sin), tl.where(quadrant & 1 != 0, -sin, cos)
    return tl.where(quadrant & 2 != 0, -sin, sin), tl.where(quadrant & 2 != 0, -cos, cos)
