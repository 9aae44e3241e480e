"""The launches that attention and `deform_sample` share: one forward, and four backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops._core.outputs import empty_gradient
from tritonops.kernels.common.arithmetic import next_power_of_2, triton_dtype
from tritonops.kernels.common.lists import list_grid
from tritonops.kernels.common.tuning import tuning
from tritonops.kernels.deformable._sample_bins import (
    SLOTS,
    gather_samples_kernel,
    ledger_length,
    place_samples_kernel,
    sum_pieces_kernel,
)
from tritonops.kernels.deformable._sample_sums import sample_slopes_kernel, sum_samples_kernel
from tritonops.kernels.deformable._samples import LOCATIONS, TAPS, Levels, References, Rows, Sizes, Strided, Window

MAX_POINTS, MAX_CHANNELS = 4, 32  # of a block
MAX_CROWDED_CHANNELS = 256  # wider heads don't fit in one block, so their crowds get no pieces
PIECE_VALUES = 1024  # that one step of a piece reads
SHORT_SUM = 64  # forward compensates sums that have more steps
SORTED_SAMPLES = 2**22  # the most that torch sorts at once, unless one head has more
_LOCATIONS, _TAPS = LOCATIONS.value, TAPS.value


class Sampling(NamedTuple):
    """One call, which has at least one sample. `_samples.py` explains the terms."""

    value: Rows
    images: int
    channels: int
    sizes: Sizes
    geometry: Levels | Window
    places: Tensor
    weights: Tensor
    softmax: bool = False
    references: Tensor | None = None
    scale: float = 1.0  # of an offset from a tap, or in sides of a box


def sum_samples(out: Tensor, sampling: Sampling) -> None:
    value, _, channels, sizes = sampling[:4]
    grid, threads, locating = _locating(sampling)
    sum_samples_kernel.launch(
        grid, out, value, *locating, channels, _block(channels, MAX_CHANNELS), sizes.cells * value.row_stride >= 2**31,
        sizes.levels * -(-sizes.points // MAX_POINTS) > SHORT_SUM, threads=threads,
    )  # fmt: skip


def sample_gradients(
    grad: Rows, sampling: Sampling, of_value: bool, of_references: bool, of_places: bool, of_weights: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Contiguous gradients in that order, which have no elements if they aren't wanted."""
    value, images, channels, sizes, geometry, places, weights, softmax, references, _ = sampling
    cells, queries, heads, levels, points = sizes
    maps, samples = images * heads, queries * levels * points
    tensors = (value.data, places, weights) if references is None else (value.data, places, weights, references)
    dtype, block = compute_dtype(*tensors), _block(channels, MAX_CHANNELS)
    wide = max(cells * value.row_stride, queries * grad.row_stride) >= 2**31
    ledgers = records = spare = pulls = None
    if of_value:
        ledgers = places.new_zeros(maps * ledger_length(cells, samples), dtype=torch.int32)
    if softmax and of_weights:
        spare = places.new_empty(maps * samples * (4 if of_value else 1), dtype=dtype)
    if of_references:
        assert references is not None
        pulls = places.new_empty(images, queries, heads, levels, references.shape[3], dtype=dtype)
    place_grad, weight_grad = empty_gradient(places, of_places), empty_gradient(weights, of_weights)
    grid, threads, locating = _locating(sampling)
    sample_slopes_kernel.launch(
        grid, ledgers, place_grad if of_places else None, weight_grad if of_weights else None, pulls, spare, grad,
        value, *locating, channels, block, wide, threads=threads,
    )  # fmt: skip

    if ledgers is not None:
        records = places.new_empty(maps * samples * 4, dtype=dtype) if spare is None else spare
        keys = ledgers.new_empty(maps, samples) if torch.are_deterministic_algorithms_enabled() else None
        level_bits, settings = (levels - 1).bit_length(), tuning()
        place_samples_kernel.launch(grid, records, keys, ledgers, level_bits, *locating, threads=threads)
        if keys is not None:
            _sort(records.view(maps, samples, 4), keys)
        whole = next_power_of_2(channels)
        crowd = max(settings.ms_deform_attn_backward_crowd, whole) if whole <= MAX_CROWDED_CHANNELS else 2**30
        runs = records, ledgers, level_bits, grad
        if samples >= crowd:
            entries = min(max(PIECE_VALUES // whole, 8), 32)
            sum_pieces_kernel.launch(list_grid(maps, samples // crowd, SLOTS.value), *runs, sizes, channels, whole, wide, entries, crowd)
        value_grad, step = empty_gradient(value.data, True), settings.ms_deform_attn_backward_cells
        form = _TAPS if type(geometry) is Window else _LOCATIONS
        gather_samples_kernel.launch(
            list_grid(maps, cells, step), value_grad, *runs, geometry, sizes, form, channels, block, wide, step, crowd
        )
    else:
        value_grad = value.data.new_empty(0)
    if references is None:
        return value_grad, None, place_grad, weight_grad
    reference_grad = references.new_empty(0) if pulls is None else pulls.sum(2).to(references.dtype)
    return value_grad, reference_grad, place_grad, weight_grad


def _sort(records: Tensor, keys: Tensor) -> None:
    """Puts each head's records in runs, as the atomics would, but in an order that repeats."""
    step = max(SORTED_SAMPLES // keys.shape[1], 1)
    for part, part_keys in zip(records.split(step), keys.split(step), strict=True):
        order = part_keys.sort(dim=1, stable=True).indices
        part.copy_(part.gather(1, order[:, :, None].expand_as(part)))


def _locating(sampling: Sampling) -> tuple[tuple[int], int, tuple[Any, ...]]:
    """The grid and the threads of a kernel that visits every sample, and the arguments that locate them."""
    value, images, _, sizes, geometry, places, weights, softmax, references, scale = sampling
    threads, point_block = tuning().ms_deform_attn_threads, _block(sizes.points, MAX_POINTS)
    query_block = threads // point_block
    if references is None:
        form, dtype = _TAPS if type(geometry) is Window else _LOCATIONS, triton_dtype(value.data, places, weights)
    else:
        form, dtype = references.shape[3], triton_dtype(value.data, places, weights, references)
    return list_grid(images * sizes.heads, sizes.queries, query_block), threads, (
        geometry,
        places if places.is_contiguous() else _strided(places, images, sizes, 2),
        weights if weights.is_contiguous() else _strided(weights, images, sizes),
        None if references is None else References(references, *references.stride()),
        scale, sizes, form, softmax, dtype, query_block, point_block,
    )  # fmt: skip


def _strided(samples: Tensor, images: int, sizes: Sizes, *axes: int) -> Strided:
    samples = samples.reshape(images, *sizes[1:], *axes)
    return Strided(samples, *samples.stride())


def _block(size: int, limit: int) -> int:
    """The least power of two that holds `size`, up to `limit`."""
    return limit if size >= limit else next_power_of_2(size)
