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
from tritonops.kernels._math import triton_dtype
from tritonops.ops.attention import Gradients, empty_gradient, empty_output

QUERIES, POINTS, CHANNELS = 16, 4, 32
GATHER_CELLS, GATHER_ENTRIES = 16, 4
SORTED_SAMPLES = 2**22  # the most that are sorted at once, unless one image has more


def ms_deform_attn(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    out = empty_output(value, weights)
    if not (out.numel() and weights.numel()):
        return out.zero_()
    grid, arguments = _sampling(value, shapes, starts, locations, weights)
    attend_kernel[grid](out, *arguments, enable_fp_fusion=False)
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
        value_grad = empty_gradient(value, True)
        step = max(SORTED_SAMPLES // weights[0].numel(), 1)
        for first in range(0, len(value), step):
            batch = slice(first, first + step)
            gradients = value_grad[batch], location_grad[batch], weight_grad[batch]
            _sort_and_gather(gradients, grad[batch], value[batch], shapes, starts, locations[batch], weights[batch])
        return value_grad, location_grad, weight_grad

    sums = value.new_zeros(value.shape if wanted[0] else 0, dtype=compute_dtype(value, locations, weights))
    grid, arguments = _sampling(value, shapes, starts, locations, weights)
    attend_backward_kernel[grid](
        *_or_none(sums, location_grad, weight_grad), None, None, grad, grad.stride(), *arguments, enable_fp_fusion=False
    )
    return sums.to(value.dtype), location_grad, weight_grad


def _sort_and_gather(
    gradients: Gradients,
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
) -> None:
    images, cells, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    key_count, pair_count = images * heads * (cells + 1), 2 * weights.numel()
    keys = value.new_empty(pair_count, dtype=torch.int32 if key_count < 2**30 else torch.int64)
    factors = value.new_empty(pair_count, 2, dtype=compute_dtype(value, locations, weights))
    grid, arguments = _sampling(value, shapes, starts, locations, weights)
    attend_backward_kernel[grid](
        None, *_or_none(*gradients[1:]), keys, factors, grad, grad.stride(), *arguments, enable_fp_fusion=False
    )
    keys, order = keys.sort(stable=True)
    every_key = torch.arange(key_count + 1, dtype=keys.dtype, device=keys.device)
    bounds = torch.searchsorted(keys, every_key, out_int32=pair_count < 2**30)
    attend_gather_kernel[list_grid(images * heads, cells, GATHER_CELLS)](
        gradients[0], order, bounds, factors, grad, grad.stride(), cells, queries, heads, 2 * levels * points, channels,
        GATHER_CELLS, GATHER_ENTRIES, CHANNELS,
    )  # fmt: skip


def _sampling(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[tuple[int], tuple[Any, ...]]:
    """The grid of a kernel that visits every sample, and the arguments that locate them."""
    images, cells, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    return list_grid(images * heads, queries, QUERIES), (
        value, value.stride(), shapes, starts, shapes.stride() + starts.stride(),
        locations, locations.stride(), weights, weights.stride(),
        cells, queries, heads, levels, points, channels,
        triton_dtype(value, locations, weights), QUERIES, POINTS, CHANNELS,
    )  # fmt: skip


def _or_none(*gradients: Tensor) -> list[Tensor | None]:
    return [gradient if gradient.numel() else None for gradient in gradients]
