"""Box operators beside torchvision. 100 x 268,569 is Faster R-CNN matching ground truth to its anchors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

import tritonops
from tritonops._cases.inputs import clustered_boxes
from tritonops._workloads.peers import torchvision
from tritonops._workloads.workload import Race, Workload, sweep
from tritonops.compat import mmcv

IOUS = ("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou")


def two_box_sets(*counts: int) -> list[Tensor]:
    """On two interleaved grids, so no two boxes just touch, where the peer's gradient varies with torch."""
    sets = [clustered_boxes(count, seed) for seed, count in enumerate(counts)]
    return [(boxes * 64).round() / 64 + shift for boxes, shift in zip(sets, (0, 1 / 128), strict=True)]


def _iou(op: str, rows: int, columns: int) -> Race:
    return Race(getattr(tritonops, op), getattr(torchvision.ops, op), two_box_sets(rows, columns))


def _ious(ops: Sequence[str], model: str, size: str, *counts: int, **options: Any) -> list[Workload]:
    return [Workload(op, model, size, partial(_iou, op, *counts), compiled=True, wrt=(0, 1), **options) for op in ops]


def _mmcv_overlaps() -> Race:
    return Race(mmcv.bbox_overlaps, torchvision.ops.box_iou, clustered_boxes(2100).split([100, 2000]))


WORKLOADS = (
    *_ious(IOUS[:1], "Faster R-CNN R50-FPN", "100 x 268,569", 100, 268_569, slow_backward=True),
    *_ious(IOUS[:2], "DINO R50", "2 x 900 queries x 100 objects", 1800, 100),
    *_ious(IOUS[:2], "DETR R50", "100 queries x 7 objects", 100, 7),
    *_ious(IOUS[2:], "YOLOv8", "100 objects x 8,400 anchors", 100, 8400),
    *(
        Workload(op, None, "5,000 x 5,000", partial(_iou, op, 5000, 5000), wrt=(0, 1), slow_backward=True)
        for op in IOUS
    ),
    *sweep("box_iou", "boxes on each side", lambda n: _iou("box_iou", n, n), [30, 100, 300, 1000, 3000], compiled=True),
    Workload(
        "compat.mmcv.bbox_overlaps",
        "Faster R-CNN R50-FPN",
        "100 objects x 2,000 proposals",
        _mmcv_overlaps,
        wrt=(0, 1),
        compiled=True,
    ),
)
