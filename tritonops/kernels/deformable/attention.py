"""Multi-scale deformable attention: one launch forward, and one backward that adds to the value's gradient atomically.

Where a cell could get many samples, three small launches around that one keep its sums short.
Under `torch.use_deterministic_algorithms` that gradient instead sorts the samples by cell and gathers them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops._core.outputs import empty_gradient
from tritonops.kernels.common.arithmetic import cdiv, next_power_of_2, triton_dtype
from tritonops.kernels.common.lists import list_grid
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.deformable._attention_crowds import (
    CLEARED,
    COUNTERS,
    TERMS,
    Crowds,
    attend_allot_kernel,
    attend_merge_kernel,
)
from tritonops.kernels.deformable._attention_gather import CELLS, attend_gather_kernel, attend_pieces_kernel
from tritonops.kernels.deformable._attention_samples import (
    Levels,
    Rows,
    Samples,
    Sizes,
    attend_backward_kernel,
    attend_count_kernel,
    attend_kernel,
)
from tritonops.kernels.deformable._runs import sorted_runs
from tritonops.kernels.deformable.outputs import AttentionGradients, empty_attention_output

MAX_POINTS, MAX_CHANNELS = 4, 32  # of a block
SHORT_SUM = 128  # forward compensates sums that may have more terms
SORTED_SAMPLES = 2**22  # the most that are sorted at once, unless one image has more
MAX_SORTED_SAMPLES = 2**30  # each has two keys, and torch sorts fewer than 2**31


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    strict: bool = False,
) -> Tensor:
    shapes, starts, locations, weights = spatial_shapes, level_start_index, sampling_locations, attention_weights
    out = empty_attention_output(value, weights)
    if not (out.numel() and weights.numel()):
        return out.zero_()
    grid, sampling = _sampling(value, shapes, starts, locations, weights, strict)
    sizes = sampling[4]
    attend_kernel.launch(grid, out, *sampling, sizes.levels * (sizes.points + MAX_POINTS) > SHORT_SUM)
    return out


def ms_deform_attn_backward(
    grad: Tensor, value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor,
    sampling_locations: Tensor, attention_weights: Tensor, wanted: Sequence[bool], *, strict: bool = False,
) -> AttentionGradients:  # fmt: skip
    shapes, starts, locations, weights = spatial_shapes, level_start_index, sampling_locations, attention_weights
    if not (value.numel() and weights.numel()):
        value_grad, location_grad, weight_grad = map(empty_gradient, (value, locations, weights), wanted)
        return value_grad.zero_(), location_grad.zero_(), weight_grad.zero_()
    if wanted[0] and torch.are_deterministic_algorithms_enabled():
        if weights[0].numel() >= MAX_SORTED_SAMPLES:
            raise ValueError(
                f"in deterministic mode attention_weights must have under {MAX_SORTED_SAMPLES} samples an image, "
                f"got {weights[0].numel()}"
            )
        value_grad, location_grad, weight_grad = map(empty_gradient, (value, locations, weights), wanted)
        step = max(SORTED_SAMPLES // weights[0].numel(), 1)
        for first in range(0, value.shape[0], step):
            batch = slice(first, first + step)
            gradients = value_grad[batch], location_grad[batch], weight_grad[batch]
            samples = locations[batch], weights[batch]
            _sort_and_gather(gradients, grad[batch], value[batch], shapes, starts, *samples, strict)
        return value_grad, location_grad, weight_grad

    dtype = compute_dtype(value, locations, weights)
    grid, sampling = _sampling(value, shapes, starts, locations, weights, strict)
    images, cells, heads, channels = value.shape
    # The sums come first, so that the device clears them while the host prepares the rest.
    if wanted[0] and weights.numel() > TERMS.value * images * heads:
        sums = value.new_empty(value.shape, dtype=dtype)
        crowds = _clear_and_count(sums, weights.numel(), grid[0], sampling)
    else:
        sums, crowds = value.new_zeros(value.shape, dtype=dtype) if wanted[0] else value.new_empty(0), None
    location_grad, weight_grad = empty_gradient(locations, wanted[1]), empty_gradient(weights, wanted[2])
    keys = factors = None  # only the repeatable pass sorts its samples
    attend_backward_kernel.launch(
        grid, sums if wanted[0] else None, crowds, location_grad if wanted[1] else None,
        weight_grad if wanted[2] else None, keys, factors, _by_head(grad, channels), *sampling,
    )  # fmt: skip
    if crowds is not None:
        attend_merge_kernel.launch(
            (crowds.spare_count,), sums, crowds, cells, heads, channels, _block(channels, MAX_CHANNELS)
        )
    return sums if dtype == value.dtype else sums.to(value.dtype), location_grad, weight_grad


strict_ms_deform_attn = partial(ms_deform_attn, strict=True)
strict_ms_deform_attn_backward = partial(ms_deform_attn_backward, strict=True)


def _clear_and_count(sums: Tensor, samples: int, programs: int, sampling: tuple[Any, ...]) -> Crowds:
    """Zeroes `sums`, and gives out the tickets and the spare rows."""
    _, levels, locations, weights, sizes, channels, dtype, query_block, point_block, _ = sampling
    counters, spare_count = sums.numel() // channels, 4 * samples // TERMS.value
    integer = torch.int32 if max(counters, 4 * samples) < 2**31 else torch.int64
    ledger = sums.new_zeros(2 * counters + spare_count + 1, dtype=integer)
    crowds = Crowds(ledger, ledger.new_empty(4 * samples), sums.new_empty(spare_count, channels), counters, spare_count)
    lengths = counters * channels, spare_count * channels
    attend_count_kernel.launch(
        (max(programs, cdiv(max(lengths), CLEARED.value)),), sums, crowds, *lengths, programs,
        levels, locations, weights, sizes, dtype, query_block, point_block,
    )  # fmt: skip
    attend_allot_kernel.launch((cdiv(counters, COUNTERS.value),), crowds)
    return crowds


def _sort_and_gather(
    gradients: AttentionGradients, grad: Tensor,
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, strict: bool,
) -> None:  # fmt: skip
    """Fills `gradients` without atomics."""
    images, cells, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    key_count, pair_count = images * heads * (cells + 1), 2 * weights.numel()
    keys = value.new_empty(pair_count, dtype=torch.int32 if key_count < 2**30 else torch.int64)
    factors = value.new_empty(pair_count, 2, dtype=compute_dtype(value, locations, weights))
    grid, sampling = _sampling(value, shapes, starts, locations, weights, strict)
    value_grad, *slopes = [gradient if gradient.numel() else None for gradient in gradients]
    upstream, crowd = _by_head(grad, channels), tuning().ms_deform_attn_backward_crowd
    sums = crowds = None  # nothing is added atomically
    attend_backward_kernel.launch(grid, sums, crowds, *slopes, keys, factors, upstream, *sampling)

    runs, slots = sorted_runs(keys, key_count, factors, channels, crowd)
    sizes = Sizes(cells, queries, heads, levels, points)
    gathering = (runs, upstream, sizes, channels, _block(channels, MAX_CHANNELS), crowd)
    if slots:
        attend_pieces_kernel.launch((slots,), *gathering)
    attend_gather_kernel.launch(list_grid(images * heads, cells, CELLS.value), value_grad, *gathering)


def _sampling(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, strict: bool
) -> tuple[tuple[int], tuple[Any, ...]]:
    """The grid of a kernel that visits every sample, and the arguments that locate them."""
    images, cells, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    point_block = _block(points, MAX_POINTS)
    query_block = tuning().ms_deform_attn_samples // point_block
    return list_grid(images * heads, queries, query_block), (
        Rows(value, *value.stride()), Levels(shapes, starts, int(strict), *shapes.stride(), *starts.stride()),
        locations if locations.is_contiguous() else Samples(locations, *locations.stride()),
        weights if weights.is_contiguous() else Samples(weights, *weights.stride()),
        Sizes(cells, queries, heads, levels, points),
        channels, triton_dtype(value, locations, weights), query_block, point_block, _block(channels, MAX_CHANNELS),
    )  # fmt: skip


def _by_head(grad: Tensor, channels: int) -> Rows:
    image_stride, query_stride, channel_stride = grad.stride()
    return Rows(grad, image_stride, query_stride, channels * channel_stride, channel_stride)


def _block(size: int, limit: int) -> int:
    """The least power of two that holds `size`, up to `limit`."""
    return limit if size >= limit else next_power_of_2(size)
