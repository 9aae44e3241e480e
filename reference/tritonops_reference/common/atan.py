"""An arctangent that has the same bits on every machine, for results that decide something."""

import math

import numpy as np

from tritonops_reference.common.types import Array


def atan(x: Array) -> Array:
    """In the type of `x`: a multiple of pi / 4, and Taylor's series for the rest, which is within pi / 8."""
    real, size = x.dtype.type, np.abs(x)
    eighth = real(math.tan(math.pi / 8))
    steep, middling = size * eighth > 1, size > eighth
    rest = np.select([steep, middling], [-1 / size, (size - 1) / (size + 1)], size)
    series = np.array([1 / n for n in range(39 if real is np.float64 else 17, 0, -2)], real)
    angle = (steep.astype(real) + middling) * real(math.pi / 4) + rest * np.polyval(series, -(rest * rest))
    return np.where(x < 0, -angle, angle)
