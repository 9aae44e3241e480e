"""Multi-scale deformable attention: one launch forward, and one backward that adds to the value's gradient atomically.

Under `torch.use_deterministic_algorithms` that gradient instead sorts the samples by cell and gathers them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops._dtypes import compute_dtype
from tritonops.kernels._attention_samples import attend_backward_kernel, attend_gather_kernel, attend_kernel
from tritonops.kernels._lists import list_grid
from tritonops.kernels._math import next_power_of_2, triton_dtype
from tritonops.ops.attention import Gradients, empty_gradient, empty_output

SAMPLES = 32  # of a program, which is one warp: each thread locates one, and no barrier waits for another warp
MAX_POINTS, MAX_CHANNELS = 4, 32  # of a block
GATHER_CELLS, GATHER_ENTRIES = 4, 8
SORTED_SAMPLES = 2**22  # the most that are sorted at once, unless one image has more
MAX_SORTED_SAMPLES = 2**30  # each has two keys, and torch sorts fewer than 2**31

OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}  # which cell a sample falls in is a decision


def ms_deform_attn(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    out = empty_output(value, weights)
    if not (out.numel() and weights.numel()):
        return out.zero_()
    grid, sampling = _sampling(value, shapes, starts, locations, weights)
    attend_kernel[grid](out, *sampling, **OPTIONS)
    return out


def ms_deform_attn_backward(
    grad: Tensor, value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor,
    wanted: Sequence[bool],
) -> Gradients:  # fmt: skip
    location_grad, weight_grad = empty_gradient(locations, wanted[1]), empty_gradient(weights, wanted[2])
    if not (value.numel() and weights.numel()):
        return empty_gradient(value, wanted[0]).zero_(), location_grad.zero_(), weight_grad.zero_()
    grad = grad.unflatten(2, value.shape[2:])
    if wanted[0] and torch.are_deterministic_algorithms_enabled():
        if weights[0].numel() >= MAX_SORTED_SAMPLES:
            raise ValueError(
                f"in deterministic mode attention_weights must have under {MAX_SORTED_SAMPLES} samples an image, "
                f"got {weights[0].numel()}"
            )
        value_grad = empty_gradient(value, True)
        step = max(SORTED_SAMPLES // weights[0].numel(), 1)
        for first in range(0, len(value), step):
            batch = slice(first, first + step)
            gradients = value_grad[batch], location_grad[batch], weight_grad[batch]
            _sort_and_gather(gradients, grad[batch], value[batch], shapes, starts, locations[batch], weights[batch])
        return value_grad, location_grad, weight_grad

    sums = value.new_zeros(value.shape if wanted[0] else 0, dtype=compute_dtype(value, locations, weights))
    grid, sampling = _sampling(value, shapes, starts, locations, weights)
    targets = _or_none(sums, location_grad, weight_grad)
    attend_backward_kernel[grid](*targets, None, None, grad, grad.stride(), *sampling, **OPTIONS)
    return sums.to(value.dtype), location_grad, weight_grad


def _sort_and_gather(
    gradients: Gradients, grad: Tensor,
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor,
) -> None:  # fmt: skip
    """Fills `gradients` without atomics."""
    images, cells, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    key_count, pair_count = images * heads * (cells + 1), 2 * weights.numel()
    keys = value.new_empty(pair_count, dtype=torch.int32 if key_count < 2**30 else torch.int64)
    factors = value.new_empty(pair_count, 2, dtype=compute_dtype(value, locations, weights))
    grid, sampling = _sampling(value, shapes, starts, locations, weights)
    value_grad, *slopes = _or_none(*gradients)
    attend_backward_kernel[grid](None, *slopes, keys, factors, grad, grad.stride(), *sampling, **OPTIONS)

    keys, order = keys.sort(stable=True)
    every_key = torch.arange(key_count + 1, dtype=keys.dtype, device=keys.device)
    bounds = torch.searchsorted(keys, every_key, out_int32=pair_count < 2**30)
    attend_gather_kernel[list_grid(images * heads, cells, GATHER_CELLS)](
        value_grad, order, bounds, factors, grad, grad.stride(), cells, queries, heads, 2 * levels * points,
        channels, GATHER_CELLS, GATHER_ENTRIES, _block(channels, MAX_CHANNELS), **OPTIONS,
    )  # fmt: skip


def _sampling(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[tuple[int], tuple[Any, ...]]:
    """The grid of a kernel that visits every sample, and the arguments that locate them."""
    images, cells, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    point_block = _block(points, MAX_POINTS)
    query_block = SAMPLES // point_block
    return list_grid(images * heads, queries, query_block), (
        value, value.stride(), shapes, starts, shapes.stride() + starts.stride(),
        locations, locations.stride(), weights, weights.stride(), cells, queries, heads, levels, points,
        channels, triton_dtype(value, locations, weights), query_block, point_block, _block(channels, MAX_CHANNELS),
    )  # fmt: skip


def _block(size: int, limit: int) -> int:
    """The least power of two that holds `size`, up to `limit`."""
    return min(next_power_of_2(size), limit)


def _or_none(*gradients: Tensor) -> list[Tensor | None]:
    return [gradient if gradient.numel() else None for gradient in gradients]
