"""Fast NMS by ProbIoU: a candidate is dropped if any better one overlaps it, even one that is itself dropped.

No verdict depends on another, so there is nothing to resolve and a candidate needs one flag. Candidates are judged a
window at a time, and once an image has its `limit` its programs in the remaining launches return at once.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.boxes._gaussians import Gaussians, gaussians_of, probiou
from tritonops.kernels.common.arithmetic import INFINITY, cdiv, rounded
from tritonops.kernels.common.bits import low_bits, lowest_bit
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.nms._resolution import pad_indices

EPS = tl.constexpr(1e-7)
LANES = tl.constexpr(32)  # as many as a word has bits
FIELDS = tl.constexpr(9)  # those of `Gaussians`, then the reach
COLLECTED = tl.constexpr(1024)
FIRST_WINDOW, GROWTH = 2048, 4
ROWS_PER_SHARE, MAX_SHARES = 256, 16  # several programs share the candidates that are better than a block


class Candidates(NamedTuple):
    """By falling score."""

    numbers: Any  # [images, FIELDS, length]
    marks: Any  # [images, 3, length] int32: the index to report or -1, the label, and whether it is dropped


def empty_candidates(like: Tensor, images: int, length: int) -> Candidates:
    return Candidates(
        like.new_empty(images, FIELDS.value, length), like.new_empty(images, 3, length, dtype=torch.int32)
    )


@triton.jit
def store_oriented(candidates, image, length, rank, source, label, box) -> None:
    """Fills the places `rank` with boxes (cx, cy, w, h, radians)."""
    numbers, marks, pitch = _of_image(candidates, image, length)
    gaussians, present = gaussians_of(box), rank < length
    for field in tl.static_range(FIELDS - 1):
        tl.store(numbers + field * pitch + rank, gaussians[field], present)
    # `_far_factor` holds where neither EPS nor rounding has a say. A NaN reaches nothing.
    odd = (gaussians.long * gaussians.short < 0.01) | (gaussians.long > 1e5 * gaussians.short)
    tl.store(numbers + (FIELDS - 1) * pitch + rank, tl.where(odd, INFINITY, gaussians.long * gaussians.long), present)
    tl.store(marks + rank, source, present)
    tl.store(marks + pitch + rank, label, present)
    tl.store(marks + 2 * pitch + rank, 0, present)


def _far_factor(threshold: float) -> float:
    """Two boxes don't pass `threshold` if their squared distance is over this times the sum of their reaches.

    An IoU above t needs a coefficient above t (2 - t), and above EPS. The coefficient is at most exp(-separation), and
    the separation at least distance² / (4 (long² + long²)). The margins are several times what EPS and rounding move.
    """
    return 4 * (0.01 - 1.01 * math.log(max(threshold * (2 - threshold), EPS.value)))


@triton.jit
def _of_image(candidates, image, length) -> tuple[tl.tensor, ...]:
    pitch = tl.cast(length, tl.int64)
    return candidates.numbers + image * FIELDS * pitch, candidates.marks + image * 3 * pitch, pitch


@triton.jit
def _load(at, pitch) -> Gaussians:
    return Gaussians(
        tl.load(at), tl.load(at + pitch), tl.load(at + 2 * pitch), tl.load(at + 3 * pitch),
        tl.load(at + 4 * pitch), tl.load(at + 5 * pitch), tl.load(at + 6 * pitch), tl.load(at + 7 * pitch),
    )  # fmt: skip


@kernel(threads=32)
def _drop_kernel(candidates, counts, length, start, stop, limit, far, threshold: tl.float64) -> None:
    """A lane owns a candidate. Distances and labels rule most pairs out, then each lane takes its next at once."""
    DTYPE: tl.constexpr = candidates.numbers.dtype.element_ty
    image, block = list_and_start(stop - start, LANES)
    numbers, marks, pitch = _of_image(candidates, image, length)
    block += start
    first, lanes = tl.program_id(1) * LANES, tl.arange(0, LANES)
    if first >= block + LANES or tl.load(counts + image, start > 0, 0) >= limit or tl.load(marks + block) < 0:
        return
    column = tl.minimum(block + lanes, stop - 1)
    box, reach = _load(numbers + column, pitch), tl.load(numbers + (FIELDS - 1) * pitch + column)
    label, real = tl.load(marks + pitch + column), (block + lanes < stop) & (tl.load(marks + column) >= 0)
    standing = real
    while first < block + LANES and tl.max(standing.to(tl.int32)) != 0:
        row = tl.minimum(first + lanes, stop - 1)
        dx, dy = tl.load(numbers + row)[:, None] - box.x, tl.load(numbers + pitch + row)[:, None] - box.y
        near = dx * dx + dy * dy <= far * (tl.load(numbers + (FIELDS - 1) * pitch + row)[:, None] + reach)
        near &= tl.load(marks + pitch + row)[:, None] == label
        pending = tl.sum(tl.where(near, 1 << lanes[:, None], 0), 0).to(tl.uint32) & low_bits(column - first)
        pending = tl.where(standing, pending, 0)
        while tl.max(pending) != 0:
            better = _load(numbers + tl.minimum(first + lowest_bit(pending), stop - 1), pitch)
            standing &= ~((pending != 0) & (probiou(better, box, rounded(EPS, DTYPE)) > rounded(threshold, DTYPE)))
            pending = tl.where(standing, pending & (pending - 1), 0)
        first += tl.num_programs(1) * LANES
    tl.store(marks + 2 * pitch + column, 1, real & ~standing)


@kernel(threads=256)
def _collect_kernel(candidates, indices, counts, length, start, stop, limit) -> None:
    """Appends the window's survivors to `indices[image]`. After the last window, pads it."""
    image = tl.program_id(0).to(tl.int64)
    _, marks, pitch = _of_image(candidates, image, length)
    indices += image * limit
    first, kept = start, tl.load(counts + image, start > 0, 0).to(tl.int32)
    while first < stop and kept < limit:
        rank = first + tl.arange(0, COLLECTED)
        source = tl.load(marks + rank, rank < stop, -1)
        keep = (source >= 0) & (tl.load(marks + 2 * pitch + rank, rank < stop, 0) == 0)
        slot = kept + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(indices + slot, source, keep & (slot < limit))
        kept = tl.minimum(kept + tl.sum(keep.to(tl.int32)), limit)
        first += COLLECTED
    tl.debug_barrier()
    tl.store(counts + image, kept)
    if stop == length:
        pad_indices(indices, kept, limit, COLLECTED)


def fast_nms(candidates: Candidates, threshold: float, indices: Tensor, counts: Tensor) -> None:
    """Fills `indices` [images, limit] with each image's first survivors, padded with -1, and `counts`."""
    (images, limit), length, far = indices.shape, candidates.marks.shape[2], _far_factor(threshold)
    start, stop = 0, max(FIRST_WINDOW, limit)
    while start < length:
        stop = min(stop, length)
        grid = *list_grid(images, stop - start, LANES.value), min(cdiv(stop, ROWS_PER_SHARE), MAX_SHARES)
        _drop_kernel.launch(grid, candidates, counts, length, start, stop, limit, far, threshold)
        _collect_kernel.launch((images,), candidates, indices, counts, length, start, stop, limit)
        start, stop = stop, GROWTH * stop
