"""The first points within a radius of each centre.

A program has CENTRES centres, and walks their cloud until all their balls are full. A thread tests one centre against
a span of 32 points, and notes the hits as the bits of a word. The threads of a warp have the same span, so a load
serves them all. One running sum over the spans then gives each word its place in the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import rounded, triton_dtype
from tritonops.kernels.common.bits import low_bits, lowest_bit, popcount
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.views import Matrices, Vector
from tritonops.kernels.points._clouds import Stack, cloud_of_rows, load_points, squared_distance, stack_of

CENTRES, SPANS, UNROLLED = tl.constexpr(32), tl.constexpr(16), tl.constexpr(8)


@triton.jit
def _by_span(values) -> tl.tensor:
    return tl.reshape(values, (SPANS, CENTRES))


@triton.jit
def _by_thread(values) -> tl.tensor:
    """From a value for each centre, or for each span and centre."""
    return tl.reshape(tl.broadcast_to(values, (SPANS, CENTRES)), (SPANS * CENTRES,))


@triton.jit
def _hits(at, left, most_left, centre, inner, outer, HOLLOW: tl.constexpr) -> tl.tensor:
    """A bit for each of the 32 points from `at` on, of which `left` exist."""
    word, bit = tl.zeros(left.shape, tl.uint32), 0
    while bit < tl.minimum(most_left, 32):
        group = tl.zeros_like(word)
        for i in tl.static_range(UNROLLED):
            exists = left - bit > i
            x, y, z = tl.load(at + 3 * i, exists), tl.load(at + (3 * i + 1), exists), tl.load(at + (3 * i + 2), exists)
            distance = squared_distance((x.to(outer.dtype), y.to(outer.dtype), z.to(outer.dtype)), centre)
            inside = distance < outer
            if HOLLOW:
                inside = (inside & (distance >= inner)) | (distance == 0)
            group = tl.where(inside, group | (1 << i), group)
        word |= group << tl.cast(bit, tl.uint32)
        at += 3 * UNROLLED
        bit += UNROLLED
    return word & low_bits(left)


@kernel(threads=SPANS.value * CENTRES.value)
def ball_query_kernel(
    out, points, centres, stack, point_count, centre_count, samples, min_radius: tl.float64, max_radius: tl.float64,
    DTYPE: tl.constexpr, HOLLOW: tl.constexpr,
) -> None:  # fmt: skip
    """`points` is a `Vector` of contiguous clouds. With a `stack` there is only one, which that divides."""
    cloud, first_row = list_and_start(centre_count, CENTRES)
    thread = tl.arange(0, SPANS * CENTRES)
    row, span = first_row + thread % CENTRES, thread // CENTRES
    live = row < centre_count
    centre = load_points(centres, cloud, row, live, DTYPE)
    if stack is None:
        first_point, count = tl.zeros_like(row), tl.where(live, point_count, 0)
    else:
        first_point, count = cloud_of_rows(stack, row, centre_count, point_count)
    own_points = points.data + cloud * points.stride + 3 * first_point.to(tl.int64)
    ball = out + (cloud * centre_count + row) * samples
    inner, outer = rounded(min_radius, DTYPE), rounded(max_radius, DTYPE)

    found, lowest = tl.zeros_like(row), count
    start, end = 0, tl.max(count)
    while start < end:
        index = start + 32 * span
        at = own_points + 3 * index.to(tl.int64)
        word = _hits(at, count - index, end - start, centre, inner * inner, outer * outer, HOLLOW)
        hits = popcount(word)
        slot = found + _by_thread(tl.cumsum(_by_span(hits), 0)) - hits
        found += _by_thread(tl.sum(_by_span(hits), 0, keep_dims=True))
        lowest = tl.where(hits > 0, tl.minimum(lowest, index + lowest_bit(word)), lowest)
        stores = tl.max(tl.minimum(hits, samples - slot))
        while stores > 0:
            tl.store(ball + slot, index + lowest_bit(word), (word != 0) & (slot < samples))
            word, slot, stores = word & (word - 1), slot + 1, stores - 1
        start, end = start + 32 * SPANS, tl.max(tl.where(found < samples, count, 0))

    filler = tl.where(found > 0, _by_thread(tl.min(_by_span(lowest), 0, keep_dims=True)), 0)
    start = 0
    while start < samples:
        place = start + span
        value = filler if stack is None else tl.where((found == 0) & (place == 0), -1, filler)
        tl.store(ball + place, value, live & (place >= found) & (place < samples))
        start += SPANS


def _query(out: Tensor, points: Tensor, centres: Tensor, stack: Stack | None, inner: float, outer: float) -> Tensor:
    clouds, centre_count, _ = centres.shape
    if out.numel():
        # Every centre reads every point, so constant offsets are worth a copy of an unusual layout.
        packed = Vector(points.contiguous(), 3 * points.shape[1])
        hollow = inner > 0 or outer < 1e-18  # a radius whose square may be 0 needs the test for the centre too
        ball_query_kernel.launch(
            list_grid(clouds, centre_count, CENTRES.value), out, packed, Matrices(centres, *centres.stride()), stack,
            points.shape[1], centre_count, out.shape[-1], inner, outer, triton_dtype(points, centres), hollow,
        )  # fmt: skip
    return out


def ball_query(points: Tensor, centres: Tensor, min_radius: float, max_radius: float, samples: int) -> Tensor:
    out = points.new_empty(*centres.shape[:2], samples, dtype=torch.int32)
    return _query(out, points, centres, None, min_radius, max_radius) if points.shape[1] else out.fill_(-1)


def stacked_ball_query(
    points: Tensor, centres: Tensor, point_counts: Tensor, centre_counts: Tensor, min_radius: float, max_radius: float,
    samples: int,
) -> Tensor:  # fmt: skip
    out = points.new_empty(centres.shape[0], samples, dtype=torch.int32)
    return _query(out, points[None], centres[None], stack_of(point_counts, centre_counts), min_radius, max_radius)
