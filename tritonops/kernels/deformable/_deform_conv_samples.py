"""The kernels of deformable convolution: between a dense [N, H, W, C] map and its samples.

A sample is one tap at one output position; taps vary fastest. Their values, `patches`, are [groups, samples, channels].
Channels lie side by side in both, so every access is coalesced wherever the offsets point.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import INFINITY
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start

FAR = tl.constexpr(2.0**30)  # an offset that leaves any map
LARGEST_FLOAT16, LARGEST_BFLOAT16 = tl.constexpr(65504.0), tl.constexpr(255 * 2.0**120)
VECTOR_ACCESS = ("sizes.channels", "sizes.group_channels", "sizes.offset_channels")


class Window(NamedTuple):
    """A tile's output positions, and the cells that their taps read at offset 0."""

    rows: Any
    columns: Any
    strict: Any  # 1 if a sample counts only where it is finite and past -1, as in MMCV
    top: Any
    left: Any
    kernel_height: Any
    kernel_width: Any
    y_step: Any
    x_step: Any
    y_gap: Any
    x_gap: Any


class Sizes(NamedTuple):
    samples: Any  # of the tile, in each offset group
    group_channels: Any
    offset_channels: Any  # of an offset group
    images: Any
    height: Any
    width: Any
    channels: Any


@kernel(fusion=True, aligned=VECTOR_ACCESS, unit=["sizes.group_channels"])
def deform_patches_kernel(
    patches, headroom, again, features, offset, mask, window, sizes, SAMPLES: tl.constexpr, CHANNELS: tl.constexpr
) -> None:
    """Reads a block of one offset group's samples, in all of that group's channels.

    In a half type `patches` is [groups, samples, 2, channels]: each value rounded, and then what the rounding lost.

    A mask can take a float16 sample past both parts. That raises `headroom` from 1, and a second launch, `again`, which
    otherwise does nothing, divides all samples by it.
    """
    if headroom is not None:
        if again != 0:
            if tl.load(headroom) == 1:
                return
    STORED: tl.constexpr = patches.dtype.element_ty
    HALF: tl.constexpr = STORED.primitive_bitwidth == 16
    DTYPE: tl.constexpr = tl.float32 if HALF else STORED
    offset_group, start = list_and_start(sizes.samples, SAMPLES)
    sample = start + tl.arange(0, SAMPLES)
    live = sample < sizes.samples
    place, y, x = _unmoved(sample, offset_group, window)
    y, x, down, right, finite = _moved(y, x, place, live, offset, DTYPE)
    scale = _scale(place, live, mask, DTYPE)
    scale = tl.where(finite, scale, tl.where(window.strict != 0, 0.0, float("nan")))
    if headroom is not None:
        scale /= tl.load(headroom, again != 0, 1)
    shares = (1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right
    on_map = _corners_on_map(y, x, down, right, sizes, window.strict, live & finite)
    features += ((place[0] * sizes.height + y) * sizes.width + x) * sizes.channels

    peaks, first = tl.zeros((SAMPLES, CHANNELS), DTYPE), 0
    while first < sizes.offset_channels:
        lane = first + tl.arange(0, CHANNELS)
        channel, present = offset_group.to(tl.int32) * sizes.offset_channels + lane, lane < sizes.offset_channels
        total = tl.zeros((SAMPLES, CHANNELS), DTYPE)
        for corner in tl.static_range(4):
            used = on_map[corner] & (shares[corner] != 0)
            value = _corner(features, corner, used, channel, present, sizes)
            total += shares[corner][:, None] * value.to(DTYPE)
        total, stored = total * scale[:, None], live[:, None] & present[None, :]
        if headroom is not None:
            peaks = tl.maximum(peaks, tl.where(stored & (tl.abs(total) < INFINITY), tl.abs(total), 0))
        target = in_patches(patches, sample[:, None], channel[None, :], sizes, 2 if HALF else 1)
        if HALF:
            # The clamp leaves an infinity, or what is past the type's range, to the second part.
            LARGEST: tl.constexpr = LARGEST_FLOAT16 if STORED.is_fp16() else LARGEST_BFLOAT16
            head = tl.minimum(tl.maximum(total, -LARGEST), LARGEST).to(STORED)
            tl.store(target, head, stored)
            tl.store(target + sizes.group_channels, total - head.to(DTYPE), stored)
        else:
            tl.store(target, total, stored)
        first += CHANNELS
    if headroom is not None:
        peak = tl.max(peaks)
        if (peak > LARGEST_FLOAT16) & (again == 0):
            tl.atomic_max(headroom, peak / LARGEST_FLOAT16, sem="relaxed")


@kernel(fusion=True, aligned=VECTOR_ACCESS, unit=["sizes.group_channels"])
def deform_slope_kernel(
    patch_grad, offset_grad, mask_grad, keys, factors, features, offset, mask, window, sizes,
    SAMPLES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of each sample's offset and mask. Either may be None, as may `keys` and `factors`.

    For `deform_gather_kernel` it also notes the `factors` of the sample's four cells, and as its key the square between
    those cells, counted through [offset groups, N, H + 1, W + 1]. A sample that touches no cell gets -1.
    """
    DTYPE: tl.constexpr = patch_grad.dtype.element_ty
    offset_group, start = list_and_start(sizes.samples, SAMPLES)
    sample = start + tl.arange(0, SAMPLES)
    live = sample < sizes.samples
    place, y, x = _unmoved(sample, offset_group, window)
    y, x, down, right, finite = _moved(y, x, place, live, offset, DTYPE)
    scale = _scale(place, live, mask, DTYPE)
    on_map = _corners_on_map(y, x, down, right, sizes, window.strict, live & finite)
    features += ((place[0] * sizes.height + y) * sizes.width + x) * sizes.channels

    shares = (1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right
    plain = tl.zeros((SAMPLES, CHANNELS), DTYPE)
    along_y, along_x = plain, plain
    first = 0
    while first < sizes.offset_channels:
        lane = first + tl.arange(0, CHANNELS)
        channel, present = offset_group.to(tl.int32) * sizes.offset_channels + lane, lane < sizes.offset_channels
        source = in_patches(patch_grad, sample[:, None], channel[None, :], sizes)
        grad = tl.load(source, live[:, None] & present[None, :], other=0)
        upper_left = _corner(features, 0, on_map[0], channel, present, sizes).to(DTYPE)
        upper_right = _corner(features, 1, on_map[1], channel, present, sizes).to(DTYPE)
        lower_left = _corner(features, 2, on_map[2], channel, present, sizes).to(DTYPE)
        lower_right = _corner(features, 3, on_map[3], channel, present, sizes).to(DTYPE)
        # Cells are subtracted before channels are summed, or a nearly flat map would leave only rounding.
        along_y += grad * _between(lower_left - upper_left, lower_right - upper_right, right)
        along_x += grad * _between(upper_right - upper_left, lower_right - lower_left, down)
        plain += grad * _between(
            _between(upper_left, upper_right, right), _between(lower_left, lower_right, right), down
        )
        first += CHANNELS

    touches = on_map[0] | on_map[1] | on_map[2] | on_map[3]
    if offset_grad is not None:
        target = _at(offset_grad, place[0], 2 * place[1], place[2], place[3])
        tl.store(target, scale * tl.where(touches, tl.sum(along_y, 1), 0), live)
        tl.store(target + offset_grad.channel_stride, scale * tl.where(touches, tl.sum(along_x, 1), 0), live)
    if mask_grad is not None:
        tl.store(_at(mask_grad, place[0], place[1], place[2], place[3]), tl.where(touches, tl.sum(plain, 1), 0), live)
    if keys is not None:
        index = offset_group * sizes.samples + sample
        square = ((offset_group * sizes.images + place[0]) * (sizes.height + 1) + y + 1) * (sizes.width + 1) + x + 1
        tl.store(keys + index, tl.where(touches, square, -1), live)
        for corner in tl.static_range(4):
            tl.store(factors + 4 * index + corner, shares[corner] * scale, live)


@triton.jit
def _unmoved(sample, offset_group, window) -> tuple[tl.tensor, ...]:
    """A sample's place in the mask as (image, channel, row, column), and the cell that it reads at offset 0."""
    taps = window.kernel_height * window.kernel_width
    position, tap = sample // taps, sample % taps
    line, column = position // window.columns, position % window.columns
    image, row = line // window.rows, line % window.rows
    place = image.to(tl.int64), offset_group * taps + tap, row.to(tl.int64), column.to(tl.int64)
    y = window.top + row * window.y_step + tap // window.kernel_width * window.y_gap
    return place, y, window.left + column * window.x_step + tap % window.kernel_width * window.x_gap


@triton.jit
def _at(maps, image, channel, y, x) -> tl.tensor:
    return maps.data + (
        image * maps.image_stride + channel * maps.channel_stride + y * maps.y_stride + x * maps.x_stride
    )


@triton.jit
def _moved(y, x, place, live, offset, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The cell above and left of a sample, how far down and right of it the sample is, and whether that is finite."""
    first = _at(offset, place[0], 2 * place[1], place[2], place[3])
    y_cells, down, y_finite = _split(tl.load(first, live, other=0).to(DTYPE))
    x_cells, right, x_finite = _split(tl.load(first + offset.channel_stride, live, other=0).to(DTYPE))
    return y + y_cells, x + x_cells, down, right, y_finite & x_finite


@triton.jit
def _split(shift) -> tuple[tl.tensor, ...]:
    """Whole cells and a fraction. Added to a position first, the fraction would lose precision far from the origin."""
    finite = tl.abs(shift) < float("inf")
    shift = tl.where(tl.abs(shift) < FAR, shift, FAR)
    whole = tl.floor(shift)
    return whole.to(tl.int32), shift - whole, finite


@triton.jit
def _scale(place, live, mask, DTYPE: tl.constexpr) -> tl.tensor:
    if mask is None:
        return tl.full(live.shape, 1, DTYPE)
    else:
        return tl.load(_at(mask, place[0], place[1], place[2], place[3]), live, other=0).to(DTYPE)


@triton.jit
def _corners_on_map(y, x, y_fraction, x_fraction, sizes, strict, valid) -> tuple[tl.tensor, ...]:
    """Corners are numbered in reading order."""
    least_y, least_x = tl.where(y_fraction == 0, strict - 1, -1), tl.where(x_fraction == 0, strict - 1, -1)
    upper, lower = valid & (y >= 0) & (y < sizes.height), valid & (y >= least_y) & (y < sizes.height - 1)
    left, right = (x >= 0) & (x < sizes.width), (x >= least_x) & (x < sizes.width - 1)
    return upper & left, upper & right, lower & left, lower & right


@triton.jit
def _corner(upper_left, CORNER: tl.constexpr, used, channel, present, sizes) -> tl.tensor:
    cell = upper_left + (sizes.width.to(tl.int64) * (CORNER // 2) + CORNER % 2) * sizes.channels
    return tl.load(cell[:, None] + channel[None, :], used[:, None] & present[None, :], other=0)


@triton.jit
def in_patches(patches, sample, channel, sizes, PARTS: tl.constexpr = 1) -> tl.tensor:
    """`sample` and `channel` broadcast."""
    size = sizes.group_channels
    in_first_sample = (channel // size).to(tl.int64) * (PARTS * sizes.samples - 1) * size + channel
    return patches + in_first_sample + tl.cast(sample, tl.int64) * PARTS * size


@triton.jit
def _between(first, second, fraction) -> tl.tensor:
    """An end of weight 0 is left out, so that an infinity in it doesn't make NaN."""
    share = fraction[:, None]
    return tl.where(share == 1, 0, first) * (1 - share) + tl.where(share == 0, 0, second) * share
