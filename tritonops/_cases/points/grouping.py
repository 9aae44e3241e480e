"""Cases for reading the features of points by index."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator
from tritonops._cases.points.clouds import counts
from tritonops.compat import mmcv


def lookup(shape: tuple[int, ...], *results: int, among: range | None = None) -> dict[str, Any]:
    """Features [B, C, N] of `shape`, and indices [B, *results], by default `among` all the points."""
    among, rng = among or range(shape[2]), generator()
    indices = torch.randint(among.start, among.stop, (shape[0], *results), generator=rng, dtype=torch.int32)
    return {"features": torch.randn(shape, generator=rng), "indices": indices}


def interpolation(shape: tuple[int, ...], results: int, among: range | None = None) -> dict[str, Any]:
    weight = torch.rand(shape[0], results, 3, generator=generator(1))
    return lookup(shape, results, 3, among=among) | {"weight": weight}


def stacked_interpolation(shape: tuple[int, ...], results: int, among: range | None = None) -> dict[str, Any]:
    features, indices, weight = interpolation(shape, results, among).values()
    return {"features": features[0].T.contiguous(), "idx": indices[0], "weight": weight[0]}


def _groups(shape: tuple[int, ...], results: int, among: range | None = None) -> dict[str, Any]:
    return lookup(shape, results, 2, among=among)


def _stacked(points: int, rows: int, point_counts: Tensor, row_counts: Tensor) -> dict[str, Any]:
    features, indices = lookup((1, 3, points), rows, 4, among=range(-1, 5)).values()
    stack = {"features_batch_cnt": point_counts, "indices_batch_cnt": row_counts}
    return {"features": features[0].T.contiguous(), "indices": indices[0]} | stack


def _samples(make: Any) -> tuple[Sample, ...]:
    return (
        Sample("a few", partial(make, (2, 2, 5), 4)),
        Sample("odd indices", partial(make, (2, 2, 3), 9, among=range(-2, 5))),
        Sample("crowded", partial(make, (1, 3, 4), 40, among=range(1, 2)), own_kernels=True),
        Sample("wide", partial(make, (3, 70, 150), 700), large=True),
        Sample("no points", partial(make, (1, 2, 0), 3, among=range(-1, 1))),
        Sample("no indices", partial(make, (1, 2, 3), 0), launches=False),
        Sample("no channels", partial(make, (1, 0, 3), 2), launches=False),
    )


_BAD_CALLS = (
    BadCall("features", torch.ones(2, 5)),
    BadCall("features", torch.ones(2, 2, 5, dtype=torch.int64), TypeError),
    BadCall("indices", torch.ones(2, 4, 3), TypeError),
    BadCall("indices", torch.ones(2, 4, 3, 1, dtype=torch.int32)),
)
ENTRIES = (
    Entry(mmcv.gather_points, _samples(lookup), _BAD_CALLS, differentiable=("features",)),
    Entry(
        mmcv.grouping_operation,
        (
            *_samples(_groups),
            Sample("stacked", lambda: _stacked(14, 7, counts(5, 0, 3, 6), counts(3, 1, 0, 3))),
            Sample("wrong counts", lambda: _stacked(9, 8, counts(-4, 6, 2**31 - 1), counts(2, 2, 3))),
            Sample("an empty stack", lambda: _stacked(0, 2, counts(0), counts(2))),
        ),
        (*_BAD_CALLS, BadCall("indices_batch_cnt", counts(4, 4))),
        differentiable=("features",),
    ),
    Entry(
        mmcv.three_interpolate,
        _samples(interpolation),
        (*_BAD_CALLS, BadCall("weight", torch.ones(2, 4, 2))),
        differentiable=("features",),
    ),
    Entry(
        tritonops.stack_three_interpolate,
        _samples(stacked_interpolation),
        (
            BadCall("features", torch.ones(1, 5, 2)),
            BadCall("idx", counts(1, 2, 3)),
            BadCall("weight", torch.ones(4, 2)),
        ),
        differentiable=("features",),
    ),
)
