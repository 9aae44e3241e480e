"""A sine and cosine that have the same bits on every machine, for results that decide something."""

import math

import numpy as np

from tritonops_reference.common.types import Array

HALF_PI_HEAD, HALF_PI_TAIL = 1.5707963267341256, 6.077100506506192e-11  # the head is short, so its multiples are exact
SINE_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8, -1, -1)]
COSINE_SERIES = [(-1) ** n / math.factorial(2 * n) for n in range(8, -1, -1)]
MAX_REST = 13 / 16  # just over pi / 4


@np.errstate(all="ignore")
def sin_cos(angle: Array, degrees: bool = False) -> tuple[Array, Array]:
    """Both in float64, from whole quarter turns and a series for the rest. In degrees, quarter turns are exact."""
    angle = angle.astype(np.float64)
    if degrees:
        quarters = np.floor(angle * (1 / 90) + 0.5)
        rest = (angle - quarters * 90) * (math.pi / 180)
    else:
        quarters = np.floor(angle * (2 / math.pi) + 0.5)
        rest = angle - quarters * HALF_PI_HEAD - quarters * HALF_PI_TAIL
    rest = np.clip(rest, -MAX_REST, MAX_REST)  # an angle too large to reduce still gives some rotation
    sin, cos = rest * np.polyval(SINE_SERIES, rest * rest), np.polyval(COSINE_SERIES, rest * rest)
    quadrant = [quarters % 4 == n for n in range(4)]
    return np.select(quadrant, [sin, cos, -sin, -cos], np.nan), np.select(quadrant, [cos, -sin, -cos, sin], np.nan)
