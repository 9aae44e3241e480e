"""Cases for the groups of greedy NMS."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import clustered_boxes, distinct_scores, grid_boxes, spoiled
from tritonops.compat import mmcv


def _call(boxes: Callable[[], Tensor], iou_threshold: float) -> Callable[[], dict[str, Any]]:
    return lambda: {
        "dets": torch.cat([boxes(), distinct_scores(len(boxes()))[:, None]], 1),
        "iou_threshold": iou_threshold,
    }


ENTRIES = (
    Entry(
        mmcv.nms_match,
        (
            Sample("ordinary", _call(lambda: grid_boxes(8, cells=3), 0.25)),
            Sample("odd boxes", _call(lambda: spoiled(grid_boxes(16, cells=3)), 0.5)),
            Sample("threshold 0", _call(lambda: grid_boxes(8), 0.0)),
            Sample("threshold 1", _call(lambda: grid_boxes(8).repeat(2, 1), 1.0)),
            Sample("several blocks", _call(lambda: clustered_boxes(700), 0.7), large=True),
            Sample("one large group", _call(lambda: spoiled(clustered_boxes(700), 0.01), 0.0), large=True),
            Sample("no boxes", _call(lambda: grid_boxes(0), 0.5), launches=False),
        ),
        (BadCall("dets", torch.ones(3, 4)), BadCall("iou_threshold", float("nan"))),
        compiles=False,
        syncs=1,
    ),
)
