"""RoIAlign of rotated boxes. Backward owns tiles of the map and gathers from the bins that reach them: no atomics.

In a RoI's own frame, with u along its width and v along its height, the samples are those of an upright RoI, so each
direction is an `axis` of `_sampling`. Only the last step, from (u, v) to the map, mixes the two.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels._bits import lowest_bit, pack
from tritonops.kernels._layout import last_axis_first
from tritonops.kernels._math import all_finite, cdiv, rounded, sin_cos, triton_dtype
from tritonops.kernels._rois import load_roi
from tritonops.kernels._sampling import axis_from, sample_position, samples_between
from tritonops.ops._rois import empty_features, is_channels_last

TILE_HEIGHT, TILE_WIDTH = tl.constexpr(4), tl.constexpr(8)  # a cell for each thread of a warp
CANDIDATES = tl.constexpr(32)
FAR = tl.constexpr(1e30)

_NUMBERS = [
    *("roi_stride", "coordinate_stride", "count", "images", "height", "width", "rows", "columns"),
    *("sampling_ratio", "aligned", "clockwise"),
]


class _Frame(NamedTuple):
    x: Any  # the centre
    y: Any
    sin: Any
    cos: Any
    u: Any  # the two axes
    v: Any
    share: Any  # of one sample in its bin's mean
    slack: Any  # more than rounding moves a sample


@triton.jit
def _load_frame(row, stride, sizes, factor, sampling, DTYPE: tl.constexpr) -> tuple:
    """One RoI's image and frame, and `load_roi`'s `valid` and `fill`. One that isn't valid has no samples."""
    images, height, width, rows, columns = sizes
    sampling_ratio, aligned, clockwise = sampling
    image, x, y, w, h, valid, fill = load_roi(row, stride, images, factor, DTYPE)
    angle = tl.load(row + 5 * stride.to(tl.int64)).to(DTYPE)
    fill = tl.where(valid & ~all_finite((angle,)), float("nan"), fill)
    valid &= all_finite((angle,))
    sin, cos = sin_cos(tl.where(valid, tl.where(clockwise != 0, -angle, angle), 0))
    shift = tl.where(aligned != 0, 0.5, 0.0).to(DTYPE)
    w, h = tl.where(aligned != 0, w, tl.maximum(w, 1)), tl.where(aligned != 0, h, tl.maximum(h, 1))
    u, v = axis_from(-0.5 * w, w, columns, width, sampling_ratio), axis_from(-0.5 * h, h, rows, height, sampling_ratio)
    share = 1 / tl.maximum(u[2], 1) / tl.maximum(v[2], 1)
    # Slack adds adaptive samples to visit, so it is capped. Past the cap, such a sample's share is next to nothing.
    slack = 2e-6 * (tl.abs(x) + tl.abs(y) + tl.abs(w) + tl.abs(h))
    slack = tl.minimum(slack, tl.where(sampling_ratio > 0, FAR, 2.0).to(DTYPE))
    return image, _Frame(x - shift, y - shift, sin.to(DTYPE), cos.to(DTYPE), u, v, share, slack), valid, fill


@triton.jit
def _shadow(frame, left, top, across, down) -> tuple[tl.tensor, ...]:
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
def _on_map(frame, u, v) -> tuple[tl.tensor, ...]:
    """A sample's position, moved onto the map, and whether it counts: whether it was within a cell of it."""
    width, height = frame.u[3], frame.v[3]
    x, y = _turned(frame, u, v)
    counts = (x >= -1) & (x <= width) & (y >= -1) & (y <= height)
    x, y = tl.where(counts, x, 0), tl.where(counts, y, 0)
    return tl.minimum(tl.maximum(x, 0), width - 1), tl.minimum(tl.maximum(y, 0), height - 1), counts


@triton.jit
def _bilinear(x, y, cell_x, cell_y) -> tl.tensor:
    return tl.maximum(1 - tl.abs(x - cell_x), 0) * tl.maximum(1 - tl.abs(y - cell_y), 0)


# `channels` and the map's strides are specialised: where they are multiples of 16, `channels_last` loads are vectors.
@triton.jit(do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=["rois", "out"])
def roi_align_rotated_kernel(
    out, features, image_stride, channel_stride, y_stride, x_stride, rois, roi_stride, coordinate_stride,
    count, images, channels, height, width, rows, columns, scale: tl.float64, sampling_ratio, aligned, clockwise,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS_LAST: tl.constexpr,
) -> None:  # fmt: skip
    """Pools a patch of one RoI's bins, as [channels, bins, 4 taps].

    On an NCHW map the lanes are the patch's taps, which at any angle lie in few rows and so in few cache lines.
    """
    # Channels vary slowest, so that the programs in flight share a few planes in the cache.
    across, down, program = tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS), tl.program_id(0)
    member, tap = tl.arange(0, ROWS * COLUMNS)[None, :, None], tl.arange(0, 4)[None, None, :]
    column, program = program % across * COLUMNS + member % COLUMNS, program // across
    row, program = program % down * ROWS + member // COLUMNS, program // down
    roi = (program % count).to(tl.int64)
    channel = (program // count).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None, None]
    image, frame, valid, fill = _load_frame(
        rois + roi * roi_stride, coordinate_stride, (images, height, width, rows, columns), rounded(scale, DTYPE),
        (sampling_ratio, aligned, clockwise), DTYPE,
    )  # fmt: skip
    origin, present = tl.zeros_like(width), (row < rows) & (column < columns)
    row, column = tl.minimum(row, rows - 1), tl.minimum(column, columns - 1)
    u_low, u_high, v_low, v_high = _shadow(frame, origin, origin, width, height)
    first_u, u_count = samples_between(frame.u, column, u_low, u_high)
    first_v, v_count = samples_between(frame.v, row, v_low, v_high)
    u_steps, v_steps = tl.max(u_count), tl.where(valid & (height > 0) & (width > 0), tl.max(v_count), 0)
    planes = features + image * image_stride + channel * channel_stride

    total = tl.zeros((CHANNELS, ROWS * COLUMNS, 4), DTYPE)
    m = 0
    while m < v_steps:
        v = sample_position(frame.v, row, first_v + m)
        n = 0
        while n < u_steps:
            x, y, counts = _on_map(frame, sample_position(frame.u, column, first_u + n), v)
            cell_x, cell_y = x.to(tl.int32) + tap % 2, y.to(tl.int32) + tap // 2
            weight = _bilinear(x, y, cell_x.to(DTYPE), cell_y.to(DTYPE))
            wanted = counts & present & (m < v_count) & (n < u_count) & (weight > 0) & (channel < channels)
            cells = cell_y.to(tl.int64) * y_stride + cell_x.to(tl.int64) * x_stride
            pointers = planes + cells if CHANNELS_LAST else last_axis_first(planes, cells)
            total = tl.fma(weight, tl.load(pointers, wanted, other=0).to(DTYPE), total)
            n += 1
        m += 1

    out += ((roi * channels + channel) * rows + row) * columns + column
    tl.store(out, tl.sum(total, 2, keep_dims=True) * frame.share + fill, (channel < channels) & present)


@triton.jit
def _meets(axis, bin_index, low, high) -> tl.tensor:
    edge = axis[0] + bin_index * axis[1]
    return (tl.minimum(edge, edge + axis[1]) <= high) & (tl.maximum(edge, edge + axis[1]) >= low)


@triton.jit
def _bins_near(frame, shadow, first, rows, columns, x, y) -> tl.tensor:
    """A bit for each bin, from `first` on, that no side of its own or of the tile centred on (x, y) keeps apart."""
    number = first + tl.arange(0, CANDIDATES)
    row, column = (number // columns).to(x.dtype), (number % columns).to(x.dtype)
    du, dv = frame.u[1], frame.v[1]
    bin_x, bin_y = _turned(frame, frame.u[0] + (column + 0.5) * du, frame.v[0] + (row + 0.5) * dv)
    reach_x = 0.501 * (tl.abs(du * frame.cos) + tl.abs(dv * frame.sin)) + (TILE_WIDTH * 0.5 + 0.6)
    reach_y = 0.501 * (tl.abs(du * frame.sin) + tl.abs(dv * frame.cos)) + (TILE_HEIGHT * 0.5 + 0.6)
    near = (number < rows * columns) & (tl.abs(bin_x - x) <= reach_x) & (tl.abs(bin_y - y) <= reach_y)
    return _word(near & _meets(frame.u, column, shadow[0], shadow[1]) & _meets(frame.v, row, shadow[2], shadow[3]))


@triton.jit
def _word(flags) -> tl.tensor:
    return tl.sum(pack(flags))


@triton.jit
def _cell_weights(frame, shadow, row, column, cell_x, cell_y) -> tl.tensor:
    """The weight of each of these cells in one bin's mean."""
    first_u, u_count = samples_between(frame.u, column, shadow[0], shadow[1])
    first_v, v_count = samples_between(frame.v, row, shadow[2], shadow[3])
    weights = tl.zeros_like(cell_x)
    m = 0
    while m < v_count:
        v = sample_position(frame.v, row, first_v + m)
        n = 0
        while n < u_count:
            x, y, counts = _on_map(frame, sample_position(frame.u, column, first_u + n), v)
            weights += tl.where(counts, _bilinear(x, y, cell_x, cell_y), 0)
            n += 1
        m += 1
    return weights * frame.share


@triton.jit
def _rois_near(block, present, stride, images, factor, image, x, y, DTYPE: tl.constexpr) -> tl.tensor:
    """A bit for each of a block of RoIs that is in `image` and near the tile centred on (x, y), at whatever angle."""
    owner, centre_x, centre_y, w, h, valid, _fill = load_roi(block, stride, images, factor, DTYPE)
    reach = 0.501 * tl.sqrt(w * w + h * h + 2) + 2
    near = (tl.abs(centre_x - x) <= reach + TILE_WIDTH * 0.5) & (tl.abs(centre_y - y) <= reach + TILE_HEIGHT * 0.5)
    return _word(present & valid & (owner == image) & near)


@triton.jit(
    do_not_specialize=[
        *_NUMBERS, "channels", "image_stride", "y_stride",
        "grad_roi_stride", "grad_channel_stride", "grad_row_stride", "grad_column_stride",
    ],
    do_not_specialize_on_alignment=["grad", "rois", "channel_stride", "x_stride"],
)  # fmt: skip
def roi_align_rotated_backward_kernel(
    grad, grad_roi_stride, grad_channel_stride, grad_row_stride, grad_column_stride,
    result, image_stride, channel_stride, y_stride, x_stride, rois, roi_stride, coordinate_stride,
    count, images, channels, height, width, rows, columns, scale: tl.float64, sampling_ratio, aligned, clockwise,
    DTYPE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums one tile's gradient over the bins that reach it, in their order."""
    across, down, program = tl.cdiv(width, TILE_WIDTH), tl.cdiv(height, TILE_HEIGHT), tl.program_id(0)
    left, program = program % across * TILE_WIDTH, program // across
    top, program = program % down * TILE_HEIGHT, program // down
    image = (program % images).to(tl.int64)
    channel = (program // images).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    cell = tl.arange(0, TILE_HEIGHT * TILE_WIDTH)
    x, y = left + cell % TILE_WIDTH, top + cell // TILE_WIDTH
    factor, zero = rounded(scale, DTYPE), tl.zeros_like(left)
    middle_x, middle_y = left.to(DTYPE) + (TILE_WIDTH - 1) * 0.5, top.to(DTYPE) + (TILE_HEIGHT - 1) * 0.5
    grad += tl.minimum(channel, channels - 1) * grad_channel_stride

    total = tl.zeros((CHANNELS, TILE_HEIGHT * TILE_WIDTH), DTYPE)
    first_roi = tl.full((), 0, tl.int64)
    while first_roi < count:
        block = first_roi + tl.arange(0, CANDIDATES)
        pending = _rois_near(
            rois + tl.minimum(block, count - 1) * roi_stride, block < count, coordinate_stride, images, factor,
            image, middle_x, middle_y, DTYPE,
        )  # fmt: skip
        while pending != 0:
            roi = first_roi + lowest_bit(pending)
            pending &= pending - 1
            _image, frame, valid, _fill = _load_frame(
                rois + roi * roi_stride, coordinate_stride, (images, height, width, rows, columns), factor,
                (sampling_ratio, aligned, clockwise), DTYPE,
            )  # fmt: skip
            shadow = _shadow(frame, left, top, zero + TILE_WIDTH, zero + TILE_HEIGHT)
            first_bin = tl.where(valid, 0, rows * columns)
            while first_bin < rows * columns:
                bins = _bins_near(frame, shadow, first_bin, rows, columns, middle_x, middle_y)
                while bins != 0:
                    number = first_bin + lowest_bit(bins)
                    bins &= bins - 1
                    row, column = number // columns, number % columns
                    place = row.to(tl.int64) * grad_row_stride + column.to(tl.int64) * grad_column_stride
                    upstream = tl.load(grad + (roi * grad_roi_stride + place)).to(DTYPE)
                    weights = _cell_weights(frame, shadow, row, column, x.to(DTYPE), y.to(DTYPE))[None, :]
                    total = tl.where(weights > 0, tl.fma(upstream[:, None], weights, total), total)
                first_bin += CANDIDATES
        first_roi += CANDIDATES

    cells = y.to(tl.int64) * y_stride + x.to(tl.int64) * x_stride
    result += image * image_stride + channel[:, None] * channel_stride + cells[None, :]
    tl.store(result, total, (channel < channels)[:, None] & ((y < height) & (x < width))[None, :])


def roi_align_rotated(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, sampling_ratio: int, aligned: bool, clockwise: bool
) -> Tensor:
    out = input.new_empty(len(rois), input.shape[1], *bins)
    if out.numel():
        channels_last = is_channels_last(input)
        block, rows, columns = (128, 1, 4) if channels_last else (32, 2, 4)
        programs = len(rois) * cdiv(bins[0], rows) * cdiv(bins[1], columns) * cdiv(input.shape[1], block)
        roi_align_rotated_kernel[(programs,)](
            out, input, *input.stride(), rois, *rois.stride(), len(rois), *input.shape, *bins,
            scale, sampling_ratio, int(aligned), int(clockwise),
            triton_dtype(input, rois), block, rows, columns, channels_last, num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip
    return out


def roi_align_rotated_backward(
    grad: Tensor, rois: Tensor, shape: Sequence[int], channels_last: bool,
    scale: float, sampling_ratio: int, aligned: bool, clockwise: bool,
) -> Tensor:  # fmt: skip
    result = empty_features(grad, shape, channels_last)
    if result.numel():
        images, channels, height, width = shape
        dtype = triton_dtype(grad, rois)
        block = 64 if dtype == tl.float32 else 32  # the sums must fit in registers
        tiles = images * cdiv(height, TILE_HEIGHT.value) * cdiv(width, TILE_WIDTH.value)
        roi_align_rotated_backward_kernel[(tiles * cdiv(channels, block),)](
            grad, *grad.stride(), result, *result.stride(), rois, *rois.stride(), len(rois), *shape, *grad.shape[2:],
            scale, sampling_ratio, int(aligned), int(clockwise), dtype, block, num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip
    return result
