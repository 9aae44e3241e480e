"""Cases for farthest point sampling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import spoiled
from tritonops._cases.points.clouds import counts, lattice, room
from tritonops.compat import mmcv


def _of_points(points: Tensor, samples: int) -> dict[str, Any]:
    return {"points_xyz": points, "num_points": samples}


def _of_distances(points: Tensor, samples: int) -> dict[str, Any]:
    return {"points_dist": (points[:, :, None] - points[:, None]).square().sum(3), "num_points": samples}


def _of_stack(points: Tensor, point_counts: Tensor, samples: int | list[int]) -> dict[str, Any]:
    return {"xyz": points, "xyz_batch_cnt": point_counts, "npoint": samples}


def _samples(call: Callable[[Tensor, int], dict[str, Any]]) -> tuple[Sample, ...]:
    return (
        Sample("ties", lambda: call(lattice(2, 9, cells=3), 3)),
        Sample("a room", lambda: call(room(1, 300), 12)),
        Sample("more than there are", lambda: call(spoiled(lattice(1, 8, cells=2), 0.2), 10)),
        Sample("no points", lambda: call(room(2, 0), 3), launches=False),
        Sample("no samples", lambda: call(room(2, 5), 0), launches=False),
        Sample("no clouds", lambda: call(room(0, 5), 3), launches=False),
    )


ENTRIES = (
    Entry(
        mmcv.furthest_point_sample,
        (
            *_samples(_of_points),
            Sample("several blocks", lambda: _of_points(spoiled(room(1, 9000), 0.001).clamp(-9, 9), 6)),
        ),
        (BadCall("points_xyz", torch.ones(2, 9, 4)), BadCall("num_points", -1), BadCall("num_points", 2.0, TypeError)),
    ),
    Entry(
        mmcv.furthest_point_sample_with_dist,
        (
            *_samples(_of_distances),
            Sample("odd distances", lambda: {"points_dist": spoiled(room(1, 12, 4).flatten(2) - 1), "num_points": 12}),
        ),
        (BadCall("points_dist", torch.ones(2, 9, 3)), BadCall("num_points", -1)),
    ),
    Entry(
        tritonops.stack_farthest_point_sample,
        (
            Sample("ties", lambda: _of_stack(lattice(14, cells=3), counts(9, 5), 3)),
            Sample("a number for each", lambda: _of_stack(spoiled(room(20)), counts(9, 0, 3, 8), [4, 2, 5, 0])),
            Sample("wrong counts", lambda: _of_stack(room(20), counts(-4, 12, 2**31 - 1, 3), 3)),
            Sample("several blocks", lambda: _of_stack(room(9000), counts(4100, 4, 4896), 4)),
            Sample("no points", lambda: _of_stack(room(0), counts(0), 3), launches=False),
            Sample("no clouds", lambda: _of_stack(room(4), counts(), 3), launches=False),
        ),
        (
            BadCall("xyz", torch.ones(2, 7, 3)),
            BadCall("xyz_batch_cnt", torch.ones(2), TypeError),
            BadCall("npoint", -1),
            BadCall("npoint", [3]),
            BadCall("npoint", [3, 2.0], TypeError),
        ),
    ),
)
