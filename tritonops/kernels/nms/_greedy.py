"""The greedy NMS core: exact, bounded in memory, and free of host syncs.

    plan = make_plan(boxes, images, length, max_output, labelled, geometry)
    ...  # a kernel fills the `Slots` in `plan.workspace`
    suppress(plan, iou_threshold, indices, counts)

The plan is to go by `_windows`, or for many labelled candidates by `_segments`.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tritonops.kernels.common.arithmetic import cdiv, triton_dtype
from tritonops.kernels.common.tuning import Tuning, tuning
from tritonops.kernels.nms import _segments, _windows
from tritonops.kernels.nms._candidates import TILE, empty_workspace, record_size
from tritonops.kernels.nms._labels import BUCKETS
from tritonops.kernels.nms._rotated_suppression import RECTANGLE_FIELDS
from tritonops.kernels.nms._triangle import GROUP, mask_words

MAX_MASK_BYTES = 2**28
MAX_IMAGES = MAX_MASK_BYTES // (4 * mask_words(1))  # with more, windows of one tile would pass MAX_MASK_BYTES
MAX_SEGMENTED_TILES = 48  # if one class has them all, they take twice as long as in windows, and more beyond
SEGMENT_SHARES = 32  # the programs that share a block's rows


class Geometry(NamedTuple):
    """What the numbers of a box mean."""

    inclusive: bool = False  # the second corner is a pixel inside the box, so every side is one longer
    unordered: bool = False  # either end of a side may come first
    rotated_format: str | None = None  # one of `boxes/_rectangles.py`, or "quadrilateral"; None for two corners

    @property
    def rotated_shape(self) -> str | None:
        """All that matters of the format once the boxes are loaded."""
        return self.rotated_format if self.rotated_format in (None, "quadrilateral") else "rectangle"


UPRIGHT = Geometry()


class Schedule(NamedTuple):
    windows: tuple[tuple[int, int], ...]  # the first tile and the number of tiles of each; none for segments
    sweeps: bool  # whether the last window's scan goes on through the candidates behind it
    segments_at: int  # these three are in elements of the workspace
    masks_at: int
    size: int
    columns: int  # of a program that compares
    threads: int


class Plan(NamedTuple):
    workspace: Tensor
    images: int
    length: int
    max_output: int
    dtype: tl.dtype
    labelled: bool
    geometry: Geometry
    schedule: Schedule


def make_plan(
    like: Tensor, images: int, length: int, max_output: int, labelled: bool, geometry: Geometry = UPRIGHT
) -> Plan:
    """For `length` candidates in each image. The table has the type that `like` is computed in."""
    dtype = triton_dtype(like)
    # Counts change with every call, but rounded they are few.
    tiles, limit = cdiv(length, TILE.value), cdiv(min(max_output, length), 32) * 32
    schedule = _schedule(images, tiles, limit, labelled, geometry.rotated_format is not None, dtype, tuning())
    return Plan(
        empty_workspace(like, schedule.size, dtype), images, length, max_output, dtype, labelled, geometry, schedule
    )


@functools.lru_cache(4096)
def _schedule(
    images: int, tiles: int, limit: int, labelled: bool, rotated: bool, dtype: tl.dtype, tuned: Tuning
) -> Schedule:
    length, itemsize = tiles * TILE.value, dtype.primitive_bitwidth // 8
    records = images * record_size(length, dtype)
    segments_at = records + rotated * length * RECTANGLE_FIELDS.value * 8 // itemsize
    # With rotated boxes a program lasts as long as its busiest candidate, so it has few.
    program = (32, 32) if rotated else (tuned.nms_columns, tuned.nms_threads)
    fits = tiles <= MAX_SEGMENTED_TILES and 4 * images * mask_words(tiles) <= MAX_MASK_BYTES
    if labelled and fits and tiles >= tuned.nms_segmented_tiles and 4 * limit >= length:
        masks_at = segments_at + records + images * _segments.BOUNDS.value
        return Schedule(
            (), False, segments_at, masks_at, masks_at + images * mask_words(tiles) * 4 // itemsize, *program
        )

    windows = tuple(_split(images, tiles, limit, tuned))
    sweeps = len(windows) > 1 and not rotated and limit * (length - windows[0][1] * TILE.value) <= tuned.nms_swept_pairs
    sweeps &= 3 * limit <= windows[0][1] * TILE.value
    windows = windows[:1] if sweeps else windows
    masks = images * mask_words(max(size for _, size in windows)) * 4 // itemsize
    return Schedule(windows, sweeps, segments_at, segments_at, segments_at + masks, *program)


def _split(images: int, tiles: int, limit: int, tuned: Tuning) -> Iterator[tuple[int, int]]:
    widest = tuned.nms_window_tiles
    while widest > 1 and 4 * images * mask_words(widest) > MAX_MASK_BYTES:
        widest -= 1
    # A small limit is usually reached early, so a short first window spares most of the comparisons. There is no
    # gain in fewer than the device makes while the host prepares a launch.
    start = max(cdiv(3 * limit, TILE.value), min(widest, math.isqrt(tuned.processors // (2 * images))))
    if start <= widest and start < tiles and 6 * limit <= tiles * TILE.value:
        yield 0, start
    else:
        start = 0
    for remaining in range(cdiv(tiles - start, widest), 0, -1):
        size = cdiv(tiles - start, remaining)
        yield start, size
        start += size


def empty_results(like: Tensor, images: int, max_output: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(images, max_output, dtype=torch.int64), like.new_empty(images, dtype=torch.int64)


def suppress(plan: Plan, iou_threshold: float, indices: Tensor, counts: Tensor) -> None:
    """Writes the sources of each image's first `max_output` kept candidates, padded with -1, and their number."""
    workspace, images, length, width, dtype, labelled, geometry, schedule = plan
    windows, sweeps, segments_at, masks_at, _, columns, threads = schedule
    limit, inclusive, rotated = min(width, length), geometry.inclusive, geometry.rotated_shape
    for first, tiles in windows:
        window = min(tiles * TILE.value, length - first * TILE.value)
        _windows.mask_kernel.launch(
            (images, cdiv(window, columns), cdiv(window, GROUP.value)),
            workspace, counts, length, masks_at, first, tiles, limit, iou_threshold, dtype, labelled, inclusive,
            rotated, columns, threads=threads,
        )  # fmt: skip
        _windows.scan_kernel.launch(
            (images,), workspace, counts, indices, length, masks_at, first, tiles, limit, width, iou_threshold,
            dtype, labelled, inclusive, sweeps,
        )  # fmt: skip
    if windows:
        return
    _segments.regroup_kernel.launch((images, BUCKETS.value), workspace, length, segments_at, dtype)
    _segments.segment_mask_kernel.launch(
        (images, cdiv(length, columns), SEGMENT_SHARES),
        workspace, length, segments_at, masks_at, iou_threshold, dtype, inclusive, rotated, columns, threads=threads,
    )  # fmt: skip
    _segments.segment_scan_kernel.launch((images, BUCKETS.value), workspace, length, segments_at, masks_at, dtype)
    _segments.collect_kernel.launch((images,), workspace, counts, indices, length, limit, width, dtype)
