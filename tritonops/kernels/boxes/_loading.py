"""Loading boxes into registers, for the kernels of every domain."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import maximum, minimum


class Boxes(NamedTuple):
    """A block of boxes in registers. The sides are kept because a format that states them has them exactly."""

    x1: Any
    y1: Any
    x2: Any
    y2: Any
    width: Any
    height: Any


@triton.jit
def load_four(first, stride, mask, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A box's numbers, or its deltas, from a block of pointers to the first of them."""
    step = tl.cast(stride, tl.int64)
    return (
        tl.load(first, mask).to(DTYPE),
        tl.load(first + step, mask).to(DTYPE),
        tl.load(first + 2 * step, mask).to(DTYPE),
        tl.load(first + 3 * step, mask).to(DTYPE),
    )


@triton.jit
def load_corners(first, stride, mask, unordered, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """x1, y1, x2 and y2. If the scalar `unordered` isn't 0, the ends of each side are put in order."""
    x1, y1, x2, y2 = load_four(first, stride, mask, DTYPE)
    if unordered != 0:
        x1, y1, x2, y2 = minimum(x1, x2), minimum(y1, y2), maximum(x1, x2), maximum(y1, y2)
    return x1, y1, x2, y2


@triton.jit
def load_boxes(first_coordinates, coordinate_stride, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> Boxes:
    """Takes a block of pointers. There is no mask: callers clamp their indices, so spare lanes repeat a real box."""
    x, y, third, fourth = load_four(first_coordinates, coordinate_stride, None, DTYPE)
    if FORMAT == "xyxy":
        return Boxes(x, y, third, fourth, third - x, fourth - y)
    elif FORMAT == "xywh":
        return Boxes(x, y, x + third, y + fourth, third, fourth)
    else:
        return Boxes(x - 0.5 * third, y - 0.5 * fourth, x + 0.5 * third, y + 0.5 * fourth, third, fourth)
