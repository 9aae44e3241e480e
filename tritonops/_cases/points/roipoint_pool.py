"""Cases for the first points in each box."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import spoiled
from tritonops._cases.points.scenes import blocks, distinct_features, odd_boxes, street

Scene = Callable[[int, int, int], tuple[Tensor, Tensor]]


def sampling(scene: Scene, clouds: int, points: int, boxes: int, channels: int, samples: int) -> dict[str, Any]:
    positions, rois = map(torch.stack, zip(*(scene(points, boxes, seed) for seed in range(clouds)), strict=True))
    features = distinct_features(clouds, points, channels)
    return {"points": positions, "point_features": features, "boxes3d": rois, "num_sampled_points": samples}


def _odd() -> dict[str, Any]:
    call = sampling(blocks, 1, 40, 1, 2, 5)
    spoilt = {"points": spoiled(call["points"]), "point_features": spoiled(call["point_features"], seed=1)}
    return call | spoilt | {"boxes3d": odd_boxes()[None]}


ENTRIES = (
    Entry(
        tritonops.roipoint_pool3d,
        (
            Sample("on faces", partial(sampling, blocks, 2, 12, 2, 2, 4)),
            Sample("a street", partial(sampling, street, 1, 2100, 8, 33, 40)),
            Sample("odd boxes and points", _odd),
            Sample("PointRCNN", partial(sampling, street, 2, 16384, 16, 130, 512), large=True),
            Sample("no points", partial(sampling, blocks, 2, 0, 2, 2, 4)),
            Sample("no channels", partial(sampling, blocks, 1, 12, 2, 0, 4)),
            Sample("no samples", partial(sampling, blocks, 1, 12, 2, 2, 0)),
            Sample("no boxes", partial(sampling, blocks, 2, 12, 0, 2, 4), launches=False),
        ),
        (
            BadCall("points", torch.ones(2, 12, 4)),
            BadCall("point_features", torch.ones(2, 11, 2)),
            BadCall("boxes3d", torch.ones(1, 2, 7)),
            BadCall("num_sampled_points", -1),
            BadCall("num_sampled_points", 2**30),
        ),
    ),
)
