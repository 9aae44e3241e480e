"""The kernels of deformable convolution: between a dense [N, H, W, C] map and its samples.

A sample is one tap at one output position; taps vary fastest. Their values, `patches`, are [groups, samples, channels].
Channels lie side by side in both, so every access is coalesced wherever the offsets point.
"""

import triton
import triton.language as tl

from tritonops.kernels._lists import list_and_start

FAR = tl.constexpr(2.0**30)  # an offset that leaves any map

_SIZES = ["count", "images", "height", "width"]
_GEOMETRY = [
    *_SIZES, "rows", "columns", "kernel_height", "kernel_width", "top", "left", "y_step", "x_step", "y_gap", "x_gap",
    *(f"{tensor}_{axis}_stride" for tensor in ("offset", "mask") for axis in ("image", "channel", "y", "x")),
]  # fmt: skip


@triton.jit(do_not_specialize=_GEOMETRY, do_not_specialize_on_alignment=["offset", "mask"])
def deform_sample_kernel(
    patches, features,
    offset, offset_image_stride, offset_channel_stride, offset_y_stride, offset_x_stride,
    mask, mask_image_stride, mask_channel_stride, mask_y_stride, mask_x_stride,
    rows, columns, kernel_height, kernel_width, top, left, y_step, x_step, y_gap, x_gap,
    count, images, height, width, channels, group_channels, offset_channels,
    SAMPLES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Reads a block of one offset group's samples, in all of that group's channels."""
    DTYPE: tl.constexpr = patches.dtype.element_ty
    offset_group, start = list_and_start(count, SAMPLES)
    sample = start + tl.arange(0, SAMPLES)
    live = sample < count
    place, y, x = _unmoved(
        sample, offset_group, rows, columns, kernel_height, kernel_width, top, left, y_step, x_step, y_gap, x_gap
    )
    y, x, down, right, finite = _moved(
        y, x, place, live, offset, offset_image_stride, offset_channel_stride, offset_y_stride, offset_x_stride, DTYPE
    )
    scale = _scale(place, live, mask, mask_image_stride, mask_channel_stride, mask_y_stride, mask_x_stride, DTYPE)
    scale = tl.where(finite, scale, float("nan"))
    shares = (1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right
    on_map = _corners_on_map(y, x, height, width, live & finite)
    features += ((place[0] * height + y) * width + x) * channels

    first = 0
    while first < offset_channels:
        lane = first + tl.arange(0, CHANNELS)
        channel, present = offset_group.to(tl.int32) * offset_channels + lane, lane < offset_channels
        total = tl.zeros((SAMPLES, CHANNELS), DTYPE)
        for corner in tl.static_range(4):
            used = on_map[corner] & (shares[corner] != 0)
            value = _corner(features, corner, used, channel, present, width, channels)
            total += shares[corner][:, None] * value.to(DTYPE)
        target = _in_patches(patches, sample, channel, count, group_channels)
        tl.store(target, total * scale[:, None], live[:, None] & present[None, :])
        first += CHANNELS


@triton.jit(do_not_specialize=_GEOMETRY, do_not_specialize_on_alignment=["offset", "mask"])
def deform_slope_kernel(
    patch_grad, slopes, keys, factors, features,
    offset, offset_image_stride, offset_channel_stride, offset_y_stride, offset_x_stride,
    mask, mask_image_stride, mask_channel_stride, mask_y_stride, mask_x_stride,
    rows, columns, kernel_height, kernel_width, top, left, y_step, x_step, y_gap, x_gap,
    count, images, height, width, channels, group_channels, offset_channels,
    SAMPLES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the gradients of each sample's y, x and mask to `slopes`, [3, offset groups, samples].

    For `deform_gather_kernel` it also notes the `factors` of the sample's four cells, and as its key the square between
    those cells, counted through [offset groups, N, H + 1, W + 1]. A sample that touches no cell gets -1.
    """
    DTYPE: tl.constexpr = patch_grad.dtype.element_ty
    offset_group, start = list_and_start(count, SAMPLES)
    sample = start + tl.arange(0, SAMPLES)
    live = sample < count
    place, y, x = _unmoved(
        sample, offset_group, rows, columns, kernel_height, kernel_width, top, left, y_step, x_step, y_gap, x_gap
    )
    y, x, down, right, finite = _moved(
        y, x, place, live, offset, offset_image_stride, offset_channel_stride, offset_y_stride, offset_x_stride, DTYPE
    )
    scale = _scale(place, live, mask, mask_image_stride, mask_channel_stride, mask_y_stride, mask_x_stride, DTYPE)
    on_map = _corners_on_map(y, x, height, width, live & finite)
    features += ((place[0] * height + y) * width + x) * channels

    upper_left = tl.zeros((SAMPLES, CHANNELS), DTYPE)
    upper_right, lower_left, lower_right = upper_left, upper_left, upper_left
    first = 0
    while first < offset_channels:
        lane = first + tl.arange(0, CHANNELS)
        channel, present = offset_group.to(tl.int32) * offset_channels + lane, lane < offset_channels
        source = _in_patches(patch_grad, sample, channel, count, group_channels)
        grad = tl.load(source, live[:, None] & present[None, :], other=0)
        upper_left += grad * _corner(features, 0, on_map[0], channel, present, width, channels).to(DTYPE)
        upper_right += grad * _corner(features, 1, on_map[1], channel, present, width, channels).to(DTYPE)
        lower_left += grad * _corner(features, 2, on_map[2], channel, present, width, channels).to(DTYPE)
        lower_right += grad * _corner(features, 3, on_map[3], channel, present, width, channels).to(DTYPE)
        first += CHANNELS

    sums = tl.sum(upper_left, 1), tl.sum(upper_right, 1), tl.sum(lower_left, 1), tl.sum(lower_right, 1)
    shares = (1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right
    index, plane = offset_group * count + sample, tl.num_programs(0) // tl.cdiv(count, SAMPLES) * count.to(tl.int64)
    tl.store(slopes + index, scale * _weighted(sums, (right - 1, -right, 1 - right, right), on_map), live)
    tl.store(slopes + plane + index, scale * _weighted(sums, (down - 1, 1 - down, -down, down), on_map), live)
    tl.store(slopes + 2 * plane + index, _weighted(sums, shares, on_map), live)

    square = ((offset_group * images + place[0]) * (height + 1) + y + 1) * (width + 1) + x + 1
    tl.store(keys + index, tl.where(on_map[0] | on_map[1] | on_map[2] | on_map[3], square, -1), live)
    for corner in tl.static_range(4):
        tl.store(factors + 4 * index + corner, shares[corner] * scale, live)


@triton.jit(do_not_specialize=[*_SIZES, "cells"])
def deform_gather_kernel(
    result, patch_grad, order, starts, factors, cells,
    count, images, height, width, channels, group_channels, offset_channels,
    CELLS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to a block of cells the gradients of the samples in the four squares around each, in a fixed order.

    `order` lists the samples by key, and those of key `k` begin at `starts[k]`.
    """
    part, start = list_and_start(cells, CELLS)
    blocks = (offset_channels + CHANNELS - 1) // CHANNELS
    offset_group = part // blocks
    lane = (part % blocks).to(tl.int32) * CHANNELS + tl.arange(0, CHANNELS)
    channel, present = offset_group.to(tl.int32) * offset_channels + lane, lane < offset_channels
    cell = start + tl.arange(0, CELLS)
    live = cell < cells
    line, x = cell // width, cell % width

    # The two squares above a cell have neighbouring keys, and so have the two below: two runs of samples in all.
    above = starts + ((offset_group * images + line // height) * (height + 1) + line % height) * (width + 1) + x
    below = above + width + 1
    above_start, above_middle = tl.load(above, live, other=0), tl.load(above + 1, live, other=0)
    below_start, below_middle = tl.load(below, live, other=0), tl.load(below + 1, live, other=0)
    above_length = tl.load(above + 2, live, other=0) - above_start
    length = above_length + tl.load(below + 2, live, other=0) - below_start

    target = result + cell.to(tl.int64)[:, None] * channels + channel[None, :]
    reached = (length > 0)[:, None] & present[None, :]
    total = tl.load(target, reached, other=0)
    longest = tl.max(length)
    step = 0
    while step < longest:
        is_above, pending = step < above_length, step < length
        entry = tl.where(is_above, above_start, below_start - above_length) + step
        corner = tl.where(is_above, tl.where(entry < above_middle, 3, 2), tl.where(entry < below_middle, 1, 0))
        index = tl.load(order + entry, pending, other=0)
        factor = tl.load(factors + 4 * index + corner, pending, other=0)[:, None]
        source = _in_patches(patch_grad, (index - offset_group * count).to(tl.int32), channel, count, group_channels)
        grad = tl.load(source, pending[:, None] & present[None, :], other=0)
        total = tl.where(factor != 0, total + factor * grad, total)
        step += 1
    tl.debug_barrier()
    tl.store(target, total, reached)


@triton.jit
def _unmoved(
    sample, offset_group, rows, columns, kernel_height, kernel_width, top, left, y_step, x_step, y_gap, x_gap
) -> tuple[tl.tensor, ...]:
    """A sample's place in the mask as (image, channel, row, column), and the cell that it reads at offset 0."""
    taps = kernel_height * kernel_width
    position, tap = sample // taps, sample % taps
    line, column = position // columns, position % columns
    image, row = line // rows, line % rows
    place = image.to(tl.int64), offset_group * taps + tap, row.to(tl.int64), column.to(tl.int64)
    return place, top + row * y_step + tap // kernel_width * y_gap, left + column * x_step + tap % kernel_width * x_gap


@triton.jit
def _moved(
    y, x, place, live, offset, image_stride, channel_stride, y_stride, x_stride, DTYPE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The cell above and left of a sample, how far down and right of it the sample is, and whether that is finite."""
    offset += place[0] * image_stride + 2 * place[1] * channel_stride + place[2] * y_stride + place[3] * x_stride
    y_cells, down, y_finite = _split(tl.load(offset, live, other=0).to(DTYPE))
    x_cells, right, x_finite = _split(tl.load(offset + channel_stride, live, other=0).to(DTYPE))
    return y + y_cells, x + x_cells, down, right, y_finite & x_finite


@triton.jit
def _split(shift) -> tuple[tl.tensor, ...]:
    """Whole cells and a fraction. Added to a position first, the fraction would lose precision far from the origin."""
    finite = tl.abs(shift) < float("inf")
    shift = tl.where(tl.abs(shift) < FAR, shift, FAR)
    whole = tl.floor(shift)
    return whole.to(tl.int32), shift - whole, finite


@triton.jit
def _scale(place, live, mask, image_stride, channel_stride, y_stride, x_stride, DTYPE: tl.constexpr) -> tl.tensor:
    if mask is None:
        return tl.full(live.shape, 1, DTYPE)
    else:
        mask += place[0] * image_stride + place[1] * channel_stride + place[2] * y_stride + place[3] * x_stride
        return tl.load(mask, live, other=0).to(DTYPE)


@triton.jit
def _corners_on_map(y, x, height, width, valid) -> tuple[tl.tensor, ...]:
    """Corners are numbered in reading order."""
    upper, lower = valid & (y >= 0) & (y < height), valid & (y >= -1) & (y < height - 1)
    left, right = (x >= 0) & (x < width), (x >= -1) & (x < width - 1)
    return upper & left, upper & right, lower & left, lower & right


@triton.jit
def _corner(upper_left, CORNER: tl.constexpr, used, channel, present, width, channels) -> tl.tensor:
    cell = upper_left + (width.to(tl.int64) * (CORNER // 2) + CORNER % 2) * channels
    return tl.load(cell[:, None] + channel[None, :], used[:, None] & present[None, :], other=0)


@triton.jit
def _in_patches(patches, sample, channel, count, group_channels) -> tl.tensor:
    in_first_sample = (channel // group_channels).to(tl.int64) * (count - 1) * group_channels + channel
    return patches + in_first_sample[None, :] + (sample.to(tl.int64) * group_channels)[:, None]


@triton.jit
def _weighted(sums, weights, on_map) -> tl.tensor:
    """A cell of weight 0 is left out, so that an infinity in it doesn't make NaN."""
    total = tl.zeros_like(sums[0])
    for corner in tl.static_range(4):
        total += tl.where(on_map[corner] & (weights[corner] != 0), weights[corner] * sums[corner], 0)
    return total
