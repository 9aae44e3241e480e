"""An exponential that has the same bits on every machine, for results that decide something."""

import math

import numpy as np

from tritonops_reference.common.types import Array

LN2_HEAD, LN2_TAIL = 0.693145751953125, 1.4286068203094173e-06  # the head is short, so its multiples are exact
SERIES = [1 / math.factorial(n) for n in range(13, -1, -1)]


@np.errstate(all="ignore")
def exp(x: Array) -> Array:
    """2**k * exp(r) for a small r, in float64 and rounded once. `np.exp`'s last bit depends on the processor."""
    wide = np.clip(x.astype(np.float64), -750, 750)
    k = np.floor(wide * math.log2(math.e) + 0.5)
    return np.ldexp(np.polyval(SERIES, wide - k * LN2_HEAD - k * LN2_TAIL), k.astype(np.int32)).astype(x.dtype)


@np.errstate(all="ignore")
def exp_in_own_type(x: Array) -> Array:
    """For x <= 0. float32 is never widened, since most GPUs would take too long to follow. It is within two ulps."""
    if x.dtype == np.float64:
        return exp(x)
    single, x = np.float32, np.maximum(x, np.float32(-110))
    k = np.floor(x * single(math.log2(math.e)) + single(0.5))
    head = 355 / 512
    rest = x - k * single(head) - k * single(math.log(2) - head)
    return np.ldexp(np.polyval(np.array(SERIES[-8:], single), rest), k.astype(np.int32))
