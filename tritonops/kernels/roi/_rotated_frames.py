"""Where the samples of a rotated RoI lie.

In a RoI's own frame, with u along its width and v along its height, the samples are those of an upright RoI, so each
direction is an `axis` of `_roi_align_samples`. Only the last step, from (u, v) to the map, mixes the two.

Those rounded positions decide whether a sample counts. Its weights come from a `lattice`, which has for x and then for
y the first sample's coordinate, its step along u and its step along v. Each is a head and a tail. The heads are so
short that their multiples add up exactly.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import all_finite, sin_cos
from tritonops.kernels.common.exact import at_least, minus, over, pair_of, plus, times
from tritonops.kernels.roi._roi_align_samples import axis_from
from tritonops.kernels.roi._rois import load_roi, scaling_error

FAR = tl.constexpr(1e30)
LATTICE_REACH = tl.constexpr(2.0**23)  # RoIs that reach further keep their rounded positions


class Pooling(NamedTuple):
    images: Any
    height: Any
    width: Any
    rows: Any  # of bins
    columns: Any
    sampling_ratio: Any
    aligned: Any
    clockwise: Any


class Frame(NamedTuple):
    x: Any  # the centre
    y: Any
    sin: Any
    cos: Any
    u: Any  # the two axes
    v: Any
    share: Any  # of one sample in its bin's mean
    slack: Any  # more than rounding moves a sample
    near: Any  # whether the lattice holds


@triton.jit
def _load_angle(rois, roi, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(rois.data + roi * rois.row_stride + 5 * rois.column_stride.to(tl.int64)).to(DTYPE)


@triton.jit
def load_turn(rois, roi, pooling, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The sine and cosine of a RoI's angle, and then their errors."""
    angle = _load_angle(rois, roi, DTYPE)
    sin, cos = sin_cos(tl.where(all_finite((angle,)), tl.where(pooling.clockwise != 0, -angle, angle), 0))
    sines, cosines = pair_of(sin, DTYPE), pair_of(cos, DTYPE)
    return sines[0], cosines[0], sines[1], cosines[1]


@triton.jit
def load_frame(rois, roi, turn, pooling, factor) -> tuple:
    """A RoI's image and frame, and `load_roi`'s `valid` and `fill`. One that isn't valid has no samples."""
    DTYPE: tl.constexpr = factor.dtype
    images, height, width, rows, columns, sampling_ratio, aligned, _clockwise = pooling
    image, x, y, w, h, valid, fill = load_roi(rois, roi, images, factor, DTYPE)
    finite = all_finite((_load_angle(rois, roi, DTYPE),))
    fill = tl.where(valid & ~finite, float("nan"), fill)
    valid &= finite
    shift = tl.where(aligned != 0, 0.5, 0.0).to(DTYPE)
    w, h = tl.where(aligned != 0, w, tl.maximum(w, 1)), tl.where(aligned != 0, h, tl.maximum(h, 1))
    u, v = axis_from(-0.5 * w, w, columns, width, sampling_ratio), axis_from(-0.5 * h, h, rows, height, sampling_ratio)
    share = 1 / tl.maximum(u[2], 1) / tl.maximum(v[2], 1)
    # Slack adds adaptive samples to visit, so it is capped. Past the cap, such a sample's share is next to nothing.
    reach = tl.abs(x) + tl.abs(y) + tl.abs(w) + tl.abs(h)
    slack = tl.minimum(2e-6 * reach, tl.where(sampling_ratio > 0, FAR, 2.0).to(DTYPE))
    return image, Frame(x - shift, y - shift, turn[0], turn[1], u, v, share, slack, reach < LATTICE_REACH), valid, fill


@triton.jit
def load_lattice(rois, roi, turn, frame, pooling, factor) -> tuple[tl.tensor, ...]:
    DTYPE: tl.constexpr = factor[0].dtype
    _image, x, y, w, h, valid, _fill = load_roi(rois, roi, pooling.images, factor[0], DTYPE)
    shift = tl.where(pooling.aligned != 0, -0.5, 0.0).to(DTYPE), 0.0
    least = tl.where(pooling.aligned != 0, float("-inf"), 1.0).to(DTYPE), 0.0
    centre_x = plus((x, scaling_error(rois, roi, 1, factor, valid)), shift)
    centre_y = plus((y, scaling_error(rois, roi, 2, factor, valid)), shift)
    width = at_least((w, scaling_error(rois, roi, 3, factor, valid)), least)
    height = at_least((h, scaling_error(rois, roi, 4, factor, valid)), least)
    du = over(over(width, pooling.columns.to(DTYPE)), tl.maximum(frame.u[2], 1))
    dv = over(over(height, pooling.rows.to(DTYPE)), tl.maximum(frame.v[2], 1))
    sin, cos = (turn[0], turn[2]), (turn[1], turn[3])
    u, v = minus(du, width), minus(dv, height)
    first_u, first_v = (0.5 * u[0], 0.5 * u[1]), (0.5 * v[0], 0.5 * v[1])
    coarse = 4 * (tl.abs(x) + tl.abs(y) + tl.abs(w) + tl.abs(h) + 3)
    x0, x0_tail = _cut(plus(plus(centre_x, times(first_u, cos)), times(first_v, sin)), coarse, frame.near)
    y0, y0_tail = _cut(plus(minus(centre_y, times(first_u, sin)), times(first_v, cos)), coarse, frame.near)
    xu, xu_tail = _cut(times(du, cos), coarse, frame.near)
    xv, xv_tail = _cut(times(dv, sin), coarse, frame.near)
    yu, yu_tail = _cut(times(du, sin), coarse, frame.near)
    yv, yv_tail = _cut(times(dv, cos), coarse, frame.near)
    return x0, xu, xv, x0_tail, xu_tail, xv_tail, y0, -yu, yv, y0_tail, -yu_tail, yv_tail


@triton.jit
def _cut(pair, coarse, near) -> tuple[tl.tensor, tl.tensor]:
    """A head with no digit below the last of `coarse`, and the tail."""
    head = (pair[0] + coarse) - coarse
    return head, tl.where(near, (pair[0] - head) + pair[1], 0)


@triton.jit
def shadow_of(frame, left, top, across, down) -> tuple[tl.tensor, ...]:
    """Bounds on u, then on v, of the samples that can read a block of cells."""
    DTYPE: tl.constexpr = frame.x.dtype
    half_x, half_y = (across + 1).to(DTYPE) * 0.5, (down + 1).to(DTYPE) * 0.5
    dx = tl.minimum(tl.maximum((left - 1).to(DTYPE) + half_x - frame.x, -FAR), FAR)
    dy = tl.minimum(tl.maximum((top - 1).to(DTYPE) + half_y - frame.y, -FAR), FAR)
    slack = frame.slack + 2e-6 * (half_x + half_y)
    sin, cos = tl.abs(frame.sin), tl.abs(frame.cos)
    u, u_reach = dx * frame.cos - dy * frame.sin, half_x * cos + half_y * sin + slack
    v, v_reach = dx * frame.sin + dy * frame.cos, half_x * sin + half_y * cos + slack
    return u - u_reach, u + u_reach, v - v_reach, v + v_reach


@triton.jit
def _turned(frame, u, v) -> tuple[tl.tensor, tl.tensor]:
    return frame.x + u * frame.cos + v * frame.sin, frame.y - u * frame.sin + v * frame.cos


@triton.jit
def place_sample(frame, lattice, u, v, i, j) -> tuple[tl.tensor, ...]:
    """For sample (i, j) of the RoI, at (u, v): x, its tail, y, its tail, and whether it is within a cell of the map."""
    x, y = _turned(frame, u, v)
    counts = (x >= -1) & (x <= frame.u[3]) & (y >= -1) & (y <= frame.v[3])
    if x.dtype == tl.float32:
        x, y = tl.where(frame.near, _along(lattice, 0, i, j), x), tl.where(frame.near, _along(lattice, 6, i, j), y)
        return x, _along(lattice, 3, i, j), y, _along(lattice, 9, i, j), counts
    else:
        return x, tl.zeros_like(x), y, tl.zeros_like(y), counts


@triton.jit
def _along(lattice, FIRST: tl.constexpr, i, j) -> tl.tensor:
    return tl.fma(i, lattice[FIRST + 1], tl.fma(j, lattice[FIRST + 2], lattice[FIRST]))
