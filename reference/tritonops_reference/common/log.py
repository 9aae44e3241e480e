"""A logarithm that has the same bits on every machine, for results that decide something."""

import math

import numpy as np

from tritonops_reference.common.types import Array


def log(x: Array) -> Array:
    """For normal, positive numbers and NaN, in their own type: k ln 2 + 2 atanh((m - 1) / (m + 1)), for x = m 2**k."""
    real = x.dtype.type
    fraction, exponent = np.frexp(x)
    low = fraction < real(math.sqrt(0.5))
    fraction, exponent = np.where(low, 2 * fraction, fraction), (exponent - low).astype(real)
    z = (fraction - 1) / (fraction + 1)
    series = np.array([2 / n for n in range(21 if real is np.float64 else 9, 0, -2)], real)
    return exponent * real(math.log(2)) + z * np.polyval(series, z * z)
