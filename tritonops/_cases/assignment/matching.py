"""Cases for assigning anchors to ground truth."""

from functools import partial
from math import nan
from typing import Any

import torch

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import grid_boxes, spoiled
from tritonops._core.dtypes import FLOATS
from tritonops.ops.matching import match_boxes, max_iou_assign


def scene(truths: int, anchors: int, low_quality: bool = True, seed: int = 0, **options: Any) -> dict[str, Any]:
    return {
        "gt_boxes": grid_boxes(truths, seed),
        "anchors": grid_boxes(anchors, seed + 1),
        "high_threshold": 0.5,
        "low_threshold": 0.25,
        "allow_low_quality_matches": low_quality,
        **options,
    }


def claims(truths: int, anchors: int, seed: int = 0, **options: Any) -> dict[str, Any]:
    boxes = {"gt_boxes": grid_boxes(truths, seed), "anchors": grid_boxes(anchors, seed + 1)}
    return boxes | {"pos_iou_thr": 0.5, "neg_iou_thr": 0.25, "min_pos_iou": 0.125} | options


def _non_finite(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {name: spoiled(arguments[name], 0.15) for name in ("gt_boxes", "anchors")}


ENTRIES = (
    Entry(
        match_boxes,
        (
            Sample("low quality", partial(scene, 5, 60)),
            Sample("thresholds only", partial(scene, 4, 129, False)),
            Sample("one of each", partial(scene, 1, 1)),
            Sample("two spans", partial(scene, 2, 2049)),
            Sample("non-finite", lambda: _non_finite(scene(9, 100, low_threshold=0))),
            Sample("no ground truth", partial(scene, 0, 5), launches=False),
            Sample("no anchors", partial(scene, 3, 0), launches=False),
        ),
        (
            BadCall("gt_boxes", torch.zeros(5, 5)),
            BadCall("anchors", torch.zeros(1, 60, 4)),
            BadCall("high_threshold", nan),
            BadCall("low_threshold", 0.6),
        ),
        dtypes=(*FLOATS, torch.int64),
    ),
    Entry(
        max_iou_assign,
        (
            Sample("low quality", partial(claims, 5, 60)),
            Sample("thresholds only", partial(claims, 4, 129, match_low_quality=False)),
            Sample("any claim", partial(claims, 30, 4, min_pos_iou=0)),
            Sample("non-finite", lambda: _non_finite(claims(9, 100, min_pos_iou=0))),
            Sample("no ground truth", partial(claims, 0, 5, neg_iou_thr=0)),
            Sample("no anchors", partial(claims, 3, 0), launches=False),
        ),
        (
            BadCall("gt_boxes", torch.zeros(5, 5)),
            BadCall("anchors", torch.zeros(1, 60, 4)),
            BadCall("pos_iou_thr", nan),
            BadCall("neg_iou_thr", (0.0, 0.3, 0.5)),
            BadCall("neg_iou_thr", (0.0, "0.3"), TypeError),
            BadCall("min_pos_iou", nan),
        ),
        dtypes=(*FLOATS, torch.int64),
    ),
)
