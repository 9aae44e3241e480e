"""RoIAlign of rotated boxes. `_rotated_frames` places the samples, and `_rotated_backward` has the gradient."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv, triton_dtype
from tritonops.kernels.common.exact import add_compensated, cell_and_fraction, pair_of_argument
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.common.views import Maps, Matrix
from tritonops.kernels.roi._layout import add_neighbours, in_vectors, last_axis_first, vector_of
from tritonops.kernels.roi._roi_align_samples import sample_position, samples_between
from tritonops.kernels.roi._rotated_backward import roi_align_rotated_backward
from tritonops.kernels.roi._rotated_frames import Pooling, load_frame, load_lattice, load_turn, place_sample, shadow_of

__all__ = ["roi_align_rotated", "roi_align_rotated_backward"]

BLOCK = tl.constexpr(16)  # samples along each side are summed plainly


@kernel(aligned=["maps.data"])
def roi_align_rotated_kernel(
    out, maps, rois, count, channels, pooling, scale: tl.float64, DTYPE: tl.constexpr, VECTOR: tl.constexpr,
    PROGRAM_CHANNELS: tl.constexpr, CHANNELS: tl.constexpr, LINES: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Pools a patch of `RUN` x `LINES` bins of one RoI, in passes of [channels, lines, the taps of a line].

    On an NCHW map the lanes are the taps of neighbouring samples in a line. The patch is square there, and its lines
    follow the more level side of the RoI, so that at any angle a load touches few rows and so few cache lines.
    """
    CHANNELS_LAST: tl.constexpr = VECTOR > 0
    SAMPLES: tl.constexpr = 1 if CHANNELS_LAST else 2  # of a bin, at once
    _images, height, width, rows, columns, _sampling_ratio, _aligned, _clockwise = pooling
    # Channels vary slowest, so that the programs in flight share a few planes in the cache.
    across, down, program = tl.cdiv(columns, LINES), tl.cdiv(rows, RUN), tl.program_id(0)
    first_column, program = program % across * LINES, program // across
    first_row, program = program % down * RUN, program // down
    roi, first_channel = (program % count).to(tl.int64), program // count * PROGRAM_CHANNELS
    turn = load_turn(rois, roi, pooling, DTYPE)
    factor = pair_of_argument(scale, DTYPE)
    image, frame, valid, fill = load_frame(rois, roi, turn, pooling, factor[0])
    lattice = load_lattice(rois, roi, turn, frame, pooling, factor)
    along_v = (tl.abs(frame.v[1] * frame.cos) < tl.abs(frame.u[1] * frame.sin)) | CHANNELS_LAST

    line, tap = tl.arange(0, LINES)[None, :, None], tl.arange(0, RUN * SAMPLES * 4)[None, None, :]
    place = tap // 4 if RUN * SAMPLES > 1 else tl.zeros((1, 1, 1), tl.int32)  # a thread's taps share one position
    # `a` is the axis along the lines and `b` the other.
    a_axis, b_axis = _either(along_v, frame.v, frame.u), _either(along_v, frame.u, frame.v)
    first_a, first_b = tl.where(along_v, first_row, first_column), tl.where(along_v, first_column, first_row)
    a_bins, b_bins = tl.where(along_v, rows, columns), tl.where(along_v, columns, rows)
    a_bin, b_bin, origin = first_a + place // SAMPLES, first_b + line, tl.zeros_like(width)
    u_low, u_high, v_low, v_high = shadow_of(frame, origin, origin, width, height)
    a_low, a_high, b_low, b_high = _either(along_v, (v_low, v_high, u_low, u_high), (u_low, u_high, v_low, v_high))
    a_sample, a_count = samples_between(a_axis, a_bin, a_low, a_high)
    b_sample, b_count = samples_between(b_axis, b_bin, b_low, b_high)
    a_count, b_count = tl.where(a_bin < a_bins, a_count, 0), tl.where(b_bin < b_bins, b_count, 0)
    a_steps, b_steps = tl.max(a_count), tl.where(valid & (height > 0) & (width > 0), tl.max(b_count), 0)
    a_number, b_number = a_bin.to(DTYPE) * a_axis[2] + a_sample, b_bin.to(DTYPE) * b_axis[2] + b_sample
    a_number, b_number = tl.where(frame.near, a_number, 0), tl.where(frame.near, b_number, 0)

    channels, planes = in_vectors(channels, VECTOR), maps.data + image * in_vectors(maps.image_stride, VECTOR)
    y_stride, x_stride = in_vectors(maps.y_stride, VECTOR), in_vectors(maps.x_stride, VECTOR)
    out_bin = first_a + tl.arange(0, RUN)[None, None, :]
    out += (roi * channels * rows + tl.where(along_v, out_bin, b_bin)) * columns + tl.where(along_v, b_bin, out_bin)
    stop_channel = tl.minimum(first_channel + PROGRAM_CHANNELS, channels)
    while first_channel < stop_channel:
        channel = first_channel + tl.arange(0, CHANNELS)[:, None, None]
        if CHANNELS_LAST:
            plane = planes + channel
        else:
            plane = planes + tl.minimum(channel, channels - 1).to(tl.int64) * maps.channel_stride
        sums, lost = tl.zeros((CHANNELS, LINES, RUN), DTYPE), tl.zeros((CHANNELS, LINES, RUN), DTYPE)
        first_m, first_n = 0, 0
        while first_m < b_steps:
            total = tl.zeros((CHANNELS, LINES, RUN * SAMPLES * 4), DTYPE)
            m, stop_m, stop_n = first_m, tl.minimum(first_m + BLOCK, b_steps), tl.minimum(first_n + BLOCK, a_steps)
            while m < stop_m:
                b, j = sample_position(b_axis, b_bin, b_sample + m), b_number + m
                n = first_n
                while n < stop_n:
                    sample = n + place % SAMPLES
                    a, i = sample_position(a_axis, a_bin, a_sample + sample), a_number + sample
                    u, v, u_number, v_number = _either(along_v, (b, a, j, i), (a, b, i, j))
                    x, x_tail, y, y_tail, counts = place_sample(frame, lattice, u, v, u_number, v_number)
                    left, x_fraction = cell_and_fraction(tl.where(counts, x, 0), x_tail, frame.u[3])
                    top, y_fraction = cell_and_fraction(tl.where(counts, y, 0), y_tail, frame.v[3])
                    weight = tl.where(tap % 2 == 0, 1 - x_fraction, x_fraction)
                    weight *= tl.where(tap // 2 % 2 == 0, 1 - y_fraction, y_fraction)
                    wanted = counts & (m < b_count) & (sample < a_count) & (weight > 0)
                    cells = (top + tap // 2 % 2).to(tl.int64) * y_stride + (left + tap % 2).to(tl.int64) * x_stride
                    if CHANNELS_LAST:
                        values = tl.load(plane + cells, wanted & (channel < channels), other=0)
                    else:
                        values = tl.load(last_axis_first(plane, cells), wanted, other=0)
                    total = tl.fma(tl.broadcast_to(weight, total.shape), values.to(DTYPE), total)
                    n += SAMPLES
                m += 1
            block = add_neighbours(add_neighbours(total))
            if SAMPLES == 2:
                block = add_neighbours(block)
            sums, lost = add_compensated(sums, lost, block)
            first_m, first_n = tl.where(stop_n < a_steps, first_m, stop_m), tl.where(stop_n < a_steps, stop_n, 0)
        inside = (channel < channels) & ((b_bin < b_bins) & (out_bin < a_bins))
        offsets = channel.to(tl.int64) * (rows.to(tl.int64) * columns)
        tl.store(last_axis_first(out, offsets), sums * frame.share + fill, inside)
        first_channel += CHANNELS


@triton.jit
def _either(condition, this, that) -> tuple[tl.tensor, ...]:
    """Chooses between two tuples of four."""
    return (
        tl.where(condition, this[0], that[0]),
        tl.where(condition, this[1], that[1]),
        tl.where(condition, this[2], that[2]),
        tl.where(condition, this[3], that[3]),
    )


def roi_align_rotated(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, sampling_ratio: int, aligned: bool, clockwise: bool
) -> Tensor:
    (images, channels, height, width), strides, count = input.shape, input.stride(), rois.shape[0]
    rows, columns = bins
    out = input.new_empty(count, channels, rows, columns)
    if count and channels:
        vector = vector_of(channels, strides)
        if vector:
            block, in_a_pass, lines, run, threads = 128, 128, 4, 1, 32
        else:
            block, in_a_pass, lines, run, threads = tuning().roi_align_rotated_channels, 16, 8, 8, 128
        roi_align_rotated_kernel.launch(
            (count * cdiv(rows, run) * cdiv(columns, lines) * cdiv(channels, block),),
            out, Maps(input, *strides), Matrix(rois, *rois.stride()), count, channels,
            Pooling(images, height, width, rows, columns, sampling_ratio, int(aligned), int(clockwise)), scale,
            triton_dtype(input, rois), vector, block, in_a_pass, lines, run, threads=threads,
        )  # fmt: skip
    return out
