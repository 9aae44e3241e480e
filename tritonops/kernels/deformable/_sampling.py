"""The launches that attention and `deform_sample` share: one forward, and three backward."""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tritonops._core.dtypes import compute_dtype
from tritonops._core.outputs import empty_gradient
from tritonops.kernels.common.arithmetic import cdiv, next_power_of_2
from tritonops.kernels.common.tuning import Tuning, tuning
from tritonops.kernels.deformable._sample_bins import SLOT, ledger_length, place_samples_kernel
from tritonops.kernels.deformable._sample_gather import CELLS, SIDE_BY_SIDE, SLOTS, gather_samples_kernel
from tritonops.kernels.deformable._sample_sums import sample_slopes_kernel, sum_samples_kernel
from tritonops.kernels.deformable._samples import LOCATIONS, TAPS, Levels, References, Rows, Strided, Window

MAX_POINTS, MAX_CHANNELS = 4, 32  # of a block
MAX_PIECE_CHANNELS = 256  # wider heads don't fit in one block, so their crowds get no pieces
PIECE_VALUES = 1024  # that one step of a piece reads
SHORT_SUM = 64  # forward compensates sums that have more steps
SORTED_SAMPLES = 2**22  # the most that torch sorts at once, unless one head has more
_LOCATIONS, _TAPS = LOCATIONS.value, TAPS.value


class Sampling(NamedTuple):
    """One call, which has at least one sample. `_samples.py` explains the terms."""

    geometry: Levels | Window
    images: int
    channels: int  # of a head
    value: Tensor
    places: Tensor
    weights: Tensor
    softmax: bool
    references: Tensor | None
    scale: float  # of an offset from a tap, or in sides of a box


class _Blocks(NamedTuple):
    """How the launches share out a call."""

    grid: tuple[int]  # of a kernel that visits every sample
    threads: int
    queries: int  # these three are a program's
    points: int
    channels: int
    ledger_words: int  # of all heads
    cell_blocks: int
    gather_grid: tuple[int]
    pieces: tuple[int, int, int]  # the gather's CROWD, PIECE_CHANNELS and ENTRIES


@functools.lru_cache(256)  # a model's layers all have the same sizes
def _blocks(images: int, channels: int, sizes: tuple[int, ...], tuned: Tuning) -> _Blocks:
    cells, queries, heads, levels, points = sizes
    maps, samples, threads = images * heads, queries * levels * points, tuned.ms_deform_attn_threads
    point_block = _block(points, MAX_POINTS)
    query_block = threads // point_block
    # A piece's rows take the place of as many records as channels.
    piece_channels = next_power_of_2(channels) if channels <= MAX_PIECE_CHANNELS else 0
    crowd = max(piece_channels, SLOT.value)
    cell_blocks = maps * cdiv(cells, CELLS.value)
    jobs = maps * cdiv(samples, crowd * SLOTS.value) if piece_channels else 0
    return _Blocks(
        (maps * cdiv(queries, query_block),), threads, query_block, point_block, _block(channels, MAX_CHANNELS),
        maps * ledger_length(cells, samples), cell_blocks, (cell_blocks + jobs,),
        (crowd, piece_channels, max(PIECE_VALUES // crowd, SIDE_BY_SIDE.value)),
    )  # fmt: skip


def sum_samples(out: Tensor, sampling: Sampling) -> None:
    geometry, _, channels, value = sampling[:4]
    blocks, _, locating = _locating(sampling)
    rows, wide = _as_rows(value, sampling, geometry.cells)
    sum_samples_kernel.launch(
        blocks.grid, out, rows, *locating, channels, blocks.channels, wide,
        geometry.levels * cdiv(geometry.points, MAX_POINTS) > SHORT_SUM, threads=blocks.threads,
    )  # fmt: skip


def sample_gradients(
    grad: Tensor, sampling: Sampling, of_value: bool, of_places: bool, of_weights: bool, of_references: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Contiguous gradients in that order. The first three have no elements if they aren't wanted."""
    geometry, images, channels, value, places, weights, softmax, references, _ = sampling
    cells, queries, heads, levels, points = geometry[:5]
    maps, samples = images * heads, queries * levels * points
    blocks, dtype, locating = _locating(sampling)
    grid, threads, _, _, block, ledger_words, cell_blocks, gather_grid, pieces = blocks
    ledgers = places.new_zeros(ledger_words, dtype=torch.int32) if of_value else None
    # The softmax's gradient borrows the memory that the records get afterwards.
    spare = places.new_empty(maps * samples * (4 if of_value else 1), dtype=dtype) if softmax and of_weights else None
    pulls = None
    if references is not None and of_references:
        pulls = places.new_empty(images, queries, heads, levels, references.shape[3], dtype=dtype)
    place_grad, weight_grad = empty_gradient(places, of_places), empty_gradient(weights, of_weights)
    (rows, wide_rows), (upstream, wide) = _as_rows(value, sampling, cells), _as_rows(grad, sampling, queries)
    sample_slopes_kernel.launch(
        grid, ledgers, place_grad if of_places else None, weight_grad if of_weights else None, pulls, spare, upstream,
        rows, *locating, channels, block, wide or wide_rows, threads=threads,
    )  # fmt: skip

    if ledgers is not None:
        records = places.new_empty(maps * samples * 4, dtype=dtype) if spare is None else spare
        keys = ledgers.new_empty(maps, samples) if torch.are_deterministic_algorithms_enabled() else None
        level_bits = (levels - 1).bit_length()
        place_samples_kernel.launch(grid, records, keys, ledgers, level_bits, *locating, threads=threads)
        if keys is not None:
            _sort(records.view(maps, samples, 4), keys)
        value_grad = empty_gradient(value, True)
        gather_samples_kernel.launch(
            gather_grid, value_grad, records, ledgers, cell_blocks, level_bits, upstream, geometry,
            _TAPS if type(geometry) is Window else _LOCATIONS, channels, block, wide, *pieces,
        )  # fmt: skip
    else:
        value_grad = empty_gradient(value, False)
    return value_grad, place_grad, weight_grad, None if pulls is None else pulls.sum(2)


def _sort(records: Tensor, keys: Tensor) -> None:
    """Puts each head's records in runs, as the atomics would, but in an order that repeats."""
    step = max(SORTED_SAMPLES // keys.shape[1], 1)
    for part, part_keys in zip(records.split(step), keys.split(step), strict=True):
        order = part_keys.sort(dim=1, stable=True).indices
        part.copy_(part.gather(1, order[:, :, None].expand_as(part)))


def _locating(sampling: Sampling) -> tuple[_Blocks, torch.dtype, tuple[Any, ...]]:
    """For a kernel that visits every sample: the blocks, its type, and the arguments that locate them."""
    geometry, images, channels, value, places, weights, softmax, references, scale = sampling
    blocks = _blocks(images, channels, geometry[:5], tuning())
    anchors: Tensor | References | None = references
    if references is None:
        form, dtype = _TAPS if type(geometry) is Window else _LOCATIONS, compute_dtype(value, places, weights)
    else:
        form, dtype = references.shape[3], compute_dtype(value, places, weights, references)
        if not references.is_contiguous():
            anchors = References(references, *references.stride())
    logits_at_once = (1 if geometry.levels * geometry.points % 4 else 4) if softmax else 0
    number_type = tl.float64 if dtype is torch.float64 else tl.float32
    return blocks, dtype, (
        geometry,
        places if places.is_contiguous() else _strided(places, sampling, 2),
        weights if weights.is_contiguous() else _strided(weights, sampling),
        anchors,
        scale, form, logits_at_once, number_type, blocks.queries, blocks.points,
    )  # fmt: skip


def _as_rows(tensor: Tensor, sampling: Sampling, length: int) -> tuple[Tensor | Rows, bool]:
    """And whether an image's rows lie too far apart for 32 bits."""
    if tensor.is_contiguous():
        return tensor, length * sampling.geometry.heads * sampling.channels >= 2**31
    tensor = tensor.reshape(sampling.images, length, sampling.geometry.heads, sampling.channels)
    return Rows(tensor, *tensor.stride()), length * tensor.stride(1) >= 2**31


def _strided(samples: Tensor, sampling: Sampling, *axes: int) -> Strided:
    samples = samples.reshape(sampling.images, *sampling.geometry[1:5], *axes)
    return Strided(samples, *samples.stride())


def _block(size: int, limit: int) -> int:
    """The least power of two that holds `size`, up to `limit`."""
    return limit if size >= limit else next_power_of_2(size)
