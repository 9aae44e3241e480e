"""Cases for the nearest points."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import spoiled
from tritonops._cases.points.clouds import counts, lattice, room
from tritonops.compat import mmcv


def _samples(call: Callable[[Tensor, Tensor], dict[str, Any]]) -> tuple[Sample, ...]:
    return (
        Sample("ties", lambda: call(lattice(2, 9, cells=3), lattice(2, 4, cells=3, seed=1))),
        Sample("a room", lambda: call(room(1, 600), room(1, 5, seed=1))),
        Sample("odd points", lambda: call(spoiled(room(1, 9), 0.2), spoiled(room(1, 8, seed=1), seed=1))),
        Sample("one point", lambda: call(room(1, 1), room(1, 3, seed=1))),
        Sample("no points", lambda: call(room(1, 0), room(1, 3))),
        Sample("no centres", lambda: call(room(2, 3), room(2, 0)), launches=False),
    )


def _stacked(points: Tensor, centres: Tensor, point_counts: Tensor, centre_counts: Tensor) -> dict[str, Any]:
    return {"unknown": centres, "unknown_batch_cnt": centre_counts, "known": points, "known_batch_cnt": point_counts}


ENTRIES = (
    Entry(
        mmcv.knn,
        (
            *_samples(lambda points, centres: {"k": 2, "xyz": points, "center_xyz": centres}),
            Sample("transposed, of itself", lambda: {"k": 5, "xyz": lattice(1, 7).mT, "transposed": True}),
            Sample("many", lambda: {"k": 99, "xyz": lattice(2, 700), "center_xyz": lattice(2, 9, seed=1)}, large=True),
        ),
        (BadCall("k", 0), BadCall("k", 513), BadCall("xyz", torch.ones(2, 3, 9)), BadCall("center_xyz", room(1, 4))),
    ),
    Entry(
        mmcv.three_nn,
        _samples(lambda points, centres: {"target": centres, "source": points}),
        (BadCall("target", torch.ones(2, 4, 2)), BadCall("source", room(1, 9))),
    ),
    Entry(
        tritonops.stack_three_nn,
        (
            Sample(
                "ties", lambda: _stacked(lattice(14, cells=3), lattice(5, cells=3, seed=1), counts(9, 5), counts(3, 2))
            ),
            Sample(
                "uneven", lambda: _stacked(spoiled(room(310)), room(9), counts(300, 0, 3, 2, 5), counts(2, 1, 0, 3, 3))
            ),
            Sample("wrong counts", lambda: _stacked(room(20), room(9), counts(-4, 12, 2**31 - 1), counts(2, 2, 3))),
            Sample("no points", lambda: _stacked(room(0), room(2), counts(0), counts(2))),
            Sample("no centres", lambda: _stacked(room(2), room(0), counts(2), counts(0)), launches=False),
        ),
        (BadCall("unknown", room(1, 5)), BadCall("known", torch.ones(14, 4)), BadCall("known_batch_cnt", counts(14))),
    ),
)
