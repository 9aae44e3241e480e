"""Cases for the points within a radius."""

from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import spoiled
from tritonops._cases.points.clouds import counts, lattice, room
from tritonops.compat import mmcv


def _query(points: Tensor, centres: Tensor, radius: float, samples: int, inner: float = 0.0) -> dict[str, Any]:
    return {"min_radius": inner, "max_radius": radius, "sample_num": samples, "xyz": points, "center_xyz": centres}


def _stacked(points: int, centres: int, point_counts: Tensor, centre_counts: Tensor) -> dict[str, Any]:
    arguments = _query(lattice(points), lattice(centres, seed=1), 2.0, 5)
    return arguments | {"xyz_batch_cnt": point_counts, "center_xyz_batch_cnt": centre_counts}


ENTRIES = (
    Entry(
        mmcv.ball_query,
        (
            Sample("ties", lambda: _query(lattice(2, 8, cells=4), lattice(2, 5, cells=4, seed=1), 2.0, 2)),
            Sample("a room", lambda: _query(room(1, 600), room(1, 33, seed=1), 0.9, 18)),
            Sample("a shell", lambda: _query(lattice(1, 70), lattice(1, 9), 3.0, 40, inner=2.0)),
            Sample("odd points", lambda: _query(spoiled(room(1, 20)), spoiled(room(1, 9), seed=1), torch.inf, 20)),
            Sample("stacked", lambda: _stacked(70, 12, counts(40, 0, 7, 23), counts(5, 2, 0, 5))),
            Sample("wrong counts", lambda: _stacked(30, 12, counts(-4, 20, 2**31 - 1), counts(2, 4, 3))),
            Sample("an empty stack", lambda: _stacked(0, 2, counts(0), counts(2))),
            Sample("no points", lambda: _query(room(2, 0), room(2, 3), 1.0, 2), launches=False),
            Sample("no centres", lambda: _query(room(2, 3), room(2, 0), 1.0, 2), launches=False),
        ),
        (
            BadCall("min_radius", -1.0),
            BadCall("max_radius", 0.0),
            BadCall("max_radius", torch.nan),
            BadCall("sample_num", -1),
            BadCall("xyz", torch.ones(8, 3)),
            BadCall("center_xyz", torch.ones(1, 5, 3)),
            BadCall("xyz_batch_cnt", counts(8, 8)),
        ),
    ),
)
