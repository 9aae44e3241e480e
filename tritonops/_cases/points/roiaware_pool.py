"""Cases for pooling points over the cells of boxes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tritonops
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import generator, spoiled
from tritonops._cases.points.scenes import blocks, distinct_features, odd_boxes, street

Scene = Callable[[int, int], tuple[Tensor, Tensor]]


def pooling(scene: Scene, points: int, boxes: int, channels: int, size: Any, limit: int, mode: str) -> dict[str, Any]:
    positions, rois = scene(points, boxes)
    tensors = {"rois": rois, "pts": positions, "pts_feature": distinct_features(points, channels)}
    return tensors | {"out_size": size, "max_pts_per_voxel": limit, "mode": mode}


def _odd(mode: str) -> dict[str, Any]:
    call, choices = (
        pooling(blocks, 60, 1, 4, (1, 2, 2), 128, mode),
        [torch.nan, torch.inf, -torch.inf, -torch.inf, 0, 1, 1],
    )
    features = torch.tensor(choices)[torch.randint(7, (60, 4), generator=generator())]
    return call | {"rois": odd_boxes(), "pts": spoiled(call["pts"]), "pts_feature": features}


ENTRIES = (
    Entry(
        tritonops.roiaware_pool3d,
        (
            Sample("on borders", partial(pooling, blocks, 14, 2, 2, (2, 1, 2), 3, "max")),
            Sample("means", partial(pooling, blocks, 40, 3, 3, 2, 4, "avg")),
            Sample("a street", partial(pooling, street, 200, 2, 33, (2, 3, 4), 128, "max")),
            Sample("odd maxima", partial(_odd, "max")),
            Sample("odd means", partial(_odd, "avg")),
            Sample("Part-A2's maxima", partial(pooling, street, 16000, 40, 16, 14, 128, "max"), large=True),
            Sample("Part-A2's means", partial(pooling, street, 16000, 40, 4, 14, 128, "avg"), large=True),
            Sample("no room", partial(pooling, blocks, 14, 1, 2, 2, 1, "avg")),
            Sample("no points", partial(pooling, blocks, 0, 2, 2, 2, 128, "max")),
            Sample("no channels", partial(pooling, blocks, 14, 1, 0, 2, 128, "max")),
            Sample("no boxes", partial(pooling, blocks, 14, 0, 2, 2, 128, "avg")),
        ),
        (
            BadCall("rois", torch.ones(2, 8)),
            BadCall("pts", torch.ones(14, 4)),
            BadCall("pts_feature", torch.ones(13, 2)),
            BadCall("out_size", (2, 2)),
            BadCall("out_size", 0),
            BadCall("out_size", 1024),
            BadCall("out_size", 2.0, TypeError),
            BadCall("max_pts_per_voxel", 0),
            BadCall("mode", "mean"),
        ),
        differentiable=("pts_feature",),
    ),
)
