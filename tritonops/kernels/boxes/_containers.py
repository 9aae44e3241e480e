"""Which points an upright box holds: those on its top and bottom, but not those on its sides. Launch without fusion."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.boxes._matrices import row_starts
from tritonops.kernels.boxes._rectangles import load_rectangles, turned


class Containers(NamedTuple):
    """Around their centres. A box that isn't finite has a NaN footprint."""

    x: Any
    y: Any
    z: Any
    cos: Any
    sin: Any
    half_dx: Any
    half_dy: Any
    half_dz: Any


@triton.jit
def load_containers(boxes, cloud, index, DTYPE: tl.constexpr) -> Containers:
    """From `Matrices` [B, T, 7], whose z is their bottom."""
    first, step = row_starts(boxes, cloud, index), tl.cast(boxes.column_stride, tl.int64)
    base, _ = load_rectangles(first, step, None, "solid", DTYPE)
    half_dz = tl.load(first + 5 * step).to(DTYPE) * 0.5
    return Containers(
        base.x.to(DTYPE), base.y.to(DTYPE), tl.load(first + 2 * step).to(DTYPE) + half_dz,
        base.cos.to(DTYPE), base.sin.to(DTYPE), base.half_width, base.half_height, half_dz,
    )  # fmt: skip


@triton.jit
def containers_at(boxes, lane) -> Containers:
    return Containers(
        tl.gather(boxes.x, lane, 0), tl.gather(boxes.y, lane, 0), tl.gather(boxes.z, lane, 0),
        tl.gather(boxes.cos, lane, 0), tl.gather(boxes.sin, lane, 0),
        tl.gather(boxes.half_dx, lane, 0), tl.gather(boxes.half_dy, lane, 0), tl.gather(boxes.half_dz, lane, 0),
    )  # fmt: skip


@triton.jit
def offset_in(box, point) -> tuple[tl.tensor, ...]:
    """From the box's centre, along its own axes."""
    along, across = turned(point[0] - box.x, point[1] - box.y, box.cos, -box.sin)
    return along, across, point[2] - box.z


@triton.jit
def holds(box, offset, margin=None) -> tl.tensor:
    """A `margin` moves the four sides outwards."""
    half_dx, half_dy = box.half_dx, box.half_dy
    if margin is not None:
        half_dx, half_dy = half_dx + margin, half_dy + margin
    return (tl.abs(offset[0]) < half_dx) & (tl.abs(offset[1]) < half_dy) & (tl.abs(offset[2]) <= box.half_dz)


@triton.jit
def holding_bits(boxes, box_count, point, margin=None) -> tl.tensor:
    """For each point, a word with a bit for each of the first `box_count` of 32 boxes."""
    word, lane = tl.zeros(point[0].shape, tl.uint32), 0
    while lane < tl.minimum(box_count, 32):
        at = tl.full(word.shape, lane, tl.int32)
        box = containers_at(boxes, at)
        word |= holds(box, offset_in(box, point), margin).to(tl.uint32) << at.to(tl.uint32)
        lane += 1
    return word
