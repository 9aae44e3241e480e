"""The first points in each box, with their features.

One program for each box walks its cloud until it has enough, and lists them. Copying is nearly all of the traffic, so a
second kernel spreads that evenly, a few rows of the result to each program.
"""

import torch
import triton.language as tl
from torch import Tensor

from tritonops.kernels.boxes._containers import holds, load_containers, offset_in
from tritonops.kernels.common.arithmetic import triton_dtype
from tritonops.kernels.common.launch import kernel
from tritonops.kernels.common.lists import list_and_start, list_grid
from tritonops.kernels.common.views import Matrices
from tritonops.kernels.points._clouds import load_points
from tritonops.kernels.points._hits import BLOCK, STEPS, THREADS, append_hits, index_at, noted

ROWS, CHANNELS = tl.constexpr(32), tl.constexpr(32)  # copied at once


@kernel(threads=THREADS.value)
def list_members_kernel(members, empty, points, boxes, point_count, box_count, samples, DTYPE: tl.constexpr) -> None:
    """A box's row of `members` has the number of its points, and then at most `samples` of them."""
    job = tl.program_id(0).to(tl.int64)
    cloud, own = job // box_count, members + job * (samples + 1)
    box = load_containers(boxes, cloud, job % box_count, DTYPE)
    start = 0
    found = 0
    while (start < point_count) & (found < tl.maximum(samples, 1)):
        hits = tl.zeros((THREADS,), tl.uint32)
        for step in tl.static_range(STEPS):
            index = index_at(start, step)
            held = holds(box, offset_in(box, load_points(points, cloud, index, index < point_count, DTYPE)))
            hits = noted(hits, held)
        start, found = start + BLOCK, append_hits(own + 1, found, samples, hits, start)
    tl.store(own, found)
    tl.store(empty + job, tl.where(found == 0, 1, 0))


@kernel(unit=["features.column_stride"])
def copy_members_kernel(out, members, points, features, box_count, samples, channels) -> None:
    job, first_row = list_and_start(samples, ROWS)
    cloud, own, row = job // box_count, members + job * (samples + 1), first_row + tl.arange(0, ROWS)
    found = tl.load(own)
    live, filled = row < samples, row < tl.where(found > 0, samples, 0)
    index = tl.load(own + 1 + row % tl.maximum(found, 1), filled, 0).to(tl.int64)
    target = (out + (job * samples + row) * (3 + channels))[:, None]

    axis = tl.arange(0, 4)[None, :]
    position = (points.data + cloud * points.batch_stride + index * points.row_stride)[:, None]
    position += axis.to(tl.int64) * points.column_stride
    tl.store(target + axis, tl.load(position, filled[:, None] & (axis < 3), 0), live[:, None] & (axis < 3))

    source = (features.data + cloud * features.batch_stride + index * features.row_stride)[:, None]
    start = 0
    while start < channels:
        channel = (start + tl.arange(0, CHANNELS))[None, :]
        value = tl.load(
            source + channel.to(tl.int64) * features.column_stride, filled[:, None] & (channel < channels), 0
        )
        tl.store(target + 3 + channel, value, live[:, None] & (channel < channels))
        start += CHANNELS


def roipoint_pool3d(points: Tensor, features: Tensor, boxes: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    (clouds, point_count, channels), box_count = features.shape, boxes.shape[1]
    out = features.new_empty(clouds, box_count, samples, 3 + channels)
    empty = features.new_empty(clouds, box_count, dtype=torch.int32)
    if jobs := clouds * box_count:
        members, positions = empty.new_empty(jobs, samples + 1), Matrices(points, *points.stride())
        list_members_kernel.launch(
            (jobs,), members, empty, positions, Matrices(boxes, *boxes.stride()), point_count, box_count, samples,
            triton_dtype(points, boxes),
        )  # fmt: skip
        if samples:
            copy_members_kernel.launch(
                list_grid(jobs, samples, ROWS.value), out, members, positions, Matrices(features, *features.stride()),
                box_count, samples, channels,
            )  # fmt: skip
    return out, empty
