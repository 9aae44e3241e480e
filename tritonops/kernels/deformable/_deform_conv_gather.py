"""The gradient of deformable convolution's map: each cell gathers from the runs of samples in the squares around it."""

import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.deformable._deform_conv_samples import VECTOR_ACCESS, Sizes, in_patches
from tritonops.kernels.deformable._runs import direct_length, piece_at, sorted_runs, sum_of_pieces, sum_piece

GATHER_CHANNELS = 64


@kernel(threads=64, fusion=True, aligned=["runs", *VECTOR_ACCESS], unit=["sizes.group_channels"])
def deform_pieces_kernel(runs, patch_grad, sizes, CHANNELS: tl.constexpr, CROWD: tl.constexpr) -> None:
    slot, first_lane = list_and_start(sizes.offset_channels, CHANNELS)
    key, begin, end = piece_at(runs, slot, CROWD)
    if begin < end:
        squares = sizes.images.to(tl.int64) * (sizes.height + 1) * (sizes.width + 1)
        offset_group, lane = (key // squares).to(tl.int32), first_lane + tl.arange(0, CHANNELS)
        sum_piece(
            runs, slot, begin, end, in_patches(patch_grad, 0, offset_group * sizes.offset_channels + lane, sizes),
            sizes.group_channels, 1, offset_group * sizes.samples, lane, sizes.offset_channels, 4,
        )  # fmt: skip


@kernel(fusion=True, aligned=["runs", *VECTOR_ACCESS], unit=["sizes.group_channels"])
def deform_gather_kernel(
    result, runs, patch_grad, sizes, cells,
    CHANNELS_LAST: tl.constexpr, ADD: tl.constexpr, CELLS: tl.constexpr, CHANNELS: tl.constexpr, CROWD: tl.constexpr,
) -> None:  # fmt: skip
    """Sums a block of one image's `cells` in a fixed order, and writes that to the dense `result` or adds it."""
    height, width = sizes.height, sizes.width
    part, start = list_and_start(cells, CELLS)
    image, part = part % sizes.images, part // sizes.images
    blocks = tl.cdiv(sizes.offset_channels, CHANNELS)
    offset_group = part // blocks
    lane = (part % blocks).to(tl.int32) * CHANNELS + tl.arange(0, CHANNELS)
    channel, present = offset_group.to(tl.int32) * sizes.offset_channels + lane, lane < sizes.offset_channels
    cell = start + tl.arange(0, CELLS)
    live = cell < cells

    # The two squares above a cell have neighbouring keys, and so have the two below: two ranges of entries in all.
    above = runs.bounds + (offset_group * sizes.images + image) * (height + 1) * (width + 1) + cell + cell // width
    above_begin, above_middle, above_end = _two_runs(above, live)
    below_begin, below_middle, below_end = _two_runs(above + width + 1, live)
    above_start = above_middle - direct_length(above_begin, above_middle, CROWD)
    below_start = below_middle - direct_length(below_begin, below_middle, CROWD)
    above_length = above_middle + direct_length(above_middle, above_end, CROWD) - above_start
    length = above_length + below_middle + direct_length(below_middle, below_end, CROWD) - below_start

    begins = below_middle, below_begin, above_middle, above_begin
    ends = below_end, below_middle, above_end, above_middle
    total, longest = sum_of_pieces(runs, begins, ends, lane, sizes.offset_channels, CROWD), tl.max(length)
    step = 0
    while step < longest:
        is_above, pending = step < above_length, step < length
        entry = tl.where(is_above, above_start, below_start - above_length) + step
        corner = tl.where(is_above, tl.where(entry < above_middle, 3, 2), tl.where(entry < below_middle, 1, 0))
        index = tl.load(runs.order + entry, pending, other=0)
        factor = tl.load(runs.factors + 4 * index + corner, pending, other=0)[:, None]
        sample = (index - offset_group * sizes.samples).to(tl.int32)
        source = in_patches(patch_grad, sample[:, None], channel[None, :], sizes)
        grad = tl.load(source, pending[:, None] & present[None, :], other=0)
        total = tl.where(factor != 0, total + factor * grad, total)
        step += 1
    result += image * cells * sizes.channels
    if CHANNELS_LAST:
        target = result + cell.to(tl.int64)[:, None] * sizes.channels + channel[None, :]
    else:
        target = result + channel.to(tl.int64)[None, :] * cells + cell[:, None]
    stored = live[:, None] & present[None, :]
    if ADD:
        stored &= ((above_begin < above_end) | (below_begin < below_end))[:, None]
        total += tl.load(target, stored, other=0)
        tl.debug_barrier()
    tl.store(target, total, stored)


@triton.jit
def _two_runs(bounds, live) -> tuple[tl.tensor, ...]:
    return tl.load(bounds, live, other=0), tl.load(bounds + 1, live, other=0), tl.load(bounds + 2, live, other=0)


def gather_map_gradient(
    map_grad: Tensor, patch_grad: Tensor, keys: Tensor, factors: Tensor, sizes: Sizes, add: bool
) -> None:
    """Gives each sample's gradient to the four cells of its square. `map_grad` is dense, in either memory format."""
    settings, offset_groups = tuning(), sizes.channels // sizes.offset_channels
    crowd, block = settings.deform_conv2d_backward_crowd, settings.deform_conv2d_backward_cells
    squares = offset_groups * sizes.images * (sizes.height + 1) * (sizes.width + 1)
    runs, slots = sorted_runs(keys, squares, factors, sizes.offset_channels, crowd)
    blocks = cdiv(sizes.offset_channels, GATHER_CHANNELS)
    if slots:
        deform_pieces_kernel.launch((slots * blocks,), runs, patch_grad, sizes, GATHER_CHANNELS, crowd)
    cells = sizes.height * sizes.width
    deform_gather_kernel.launch(
        list_grid(offset_groups * blocks * sizes.images, cells, block), map_grad, runs, patch_grad,
        sizes, cells, not map_grad.is_contiguous(), add, block, GATHER_CHANNELS, crowd,
    )  # fmt: skip
