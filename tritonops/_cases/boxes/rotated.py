"""Cases for MMCV's operators on rotated boxes. Those of `box_iou` are with its upright ones."""

from functools import partial
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from tritonops._cases.boxes.rotated_inputs import rotated_boxes, rotated_grid_boxes
from tritonops._cases.entry import BadCall, Entry, Sample
from tritonops._cases.inputs import distinct_scores, labels
from tritonops._core.dtypes import FLOATS
from tritonops.compat import mmcv


def _two_sets(rows: int, columns: int, per_object: int = 100, **options: Any) -> dict[str, Any]:
    first, second = rotated_boxes(rows + columns, 1, per_object=per_object).split([rows, columns])
    return {"bboxes1": first.clone(), "bboxes2": second.clone(), **options}


def _equal_edges(**options: Any) -> dict[str, Any]:
    boxes = rotated_grid_boxes(8, cells=3) * torch.tensor([1, 1, 1, 1, 0])
    return {"bboxes1": boxes[:5].clone(), "bboxes2": boxes[3:].clone(), **options}


def _odd_boxes() -> Tensor:
    """A point, a line, a negative side, three boxes that aren't finite, a huge angle, and a sound box."""
    boxes = torch.tensor([5.0, 5, 4, 2, 0.5]).repeat(8, 1)
    boxes[0, 2:4], boxes[1, 3], boxes[2, 2], boxes[3, 0], boxes[4, 2], boxes[5, 4] = 0, 0, -4, nan, inf, -inf
    boxes[6, 4] = 3e38
    return boxes


def _odd_sets(**options: Any) -> dict[str, Any]:
    return {"bboxes1": _odd_boxes(), "bboxes2": _odd_boxes()[[1, 7]] + torch.tensor([1, 0, 3, 0, 0]), **options}


_BOX_IOU_ROTATED = Entry(
    mmcv.box_iou_rotated,
    (
        Sample("ordinary", partial(_two_sets, 2, 2)),
        Sample("iof, counterclockwise", partial(_two_sets, 2, 3, mode="iof", clockwise=False)),
        Sample("aligned iof", partial(_two_sets, 5, 5, mode="iof", aligned=True)),
        Sample("equal edges", _equal_edges),
        Sample("odd boxes", _odd_sets),
        Sample("no rows", partial(_two_sets, 0, 3), launches=False),
        Sample("no columns", partial(_two_sets, 3, 0), launches=False),
        Sample("no pairs", partial(_two_sets, 0, 0, aligned=True), launches=False),
    ),
    (
        BadCall("bboxes1", torch.ones(2, 4)),
        BadCall("bboxes2", torch.ones(1, 2, 5)),
        BadCall("mode", "giou"),
        BadCall("aligned", "no", TypeError),
        BadCall("clockwise", None, TypeError),
    ),
    differentiable=("bboxes1", "bboxes2"),
    dtypes=(*FLOATS, torch.int32),
)


def _partners(images: int, count: int) -> dict[str, Tensor]:
    first, second = rotated_boxes(2 * images * count, 2, per_object=1000).view(2, images, count, 5)
    return {"box1": first.clone(), "box2": second.clone()}


_DIFF_IOU_ROTATED_2D = Entry(
    mmcv.diff_iou_rotated_2d,
    (
        Sample("ordinary", partial(_partners, 2, 3)),
        Sample("two programs", partial(_partners, 3, 43)),
        Sample("odd boxes", lambda: {"box1": _odd_boxes()[None], "box2": _odd_boxes()[None].roll(1, 1)}),
        Sample("no boxes", partial(_partners, 2, 0), launches=False),
    ),
    (BadCall("box1", torch.ones(3, 5)), BadCall("box2", torch.ones(1, 3, 5))),
    differentiable=("box1", "box2"),
    dtypes=(*FLOATS, torch.int64),
)


def _detections(dets: Tensor, iou_threshold: float = 0.3, classes: int = 0, **options: Any) -> dict[str, Any]:
    arguments = {"dets": dets, "scores": distinct_scores(len(dets)), "iou_threshold": iou_threshold, **options}
    return arguments | ({"labels": labels(len(dets), classes)} if classes else {})


def _tied() -> dict[str, Any]:
    return _detections(rotated_grid_boxes(6, cells=2), 0.25, classes=2) | {"scores": labels(6, 3, seed=1).float()}


_NMS_ROTATED = Entry(
    mmcv.nms_rotated,
    (
        Sample("ties", _tied),
        Sample("no boxes", lambda: _detections(rotated_boxes(0)), launches=False),
        Sample("one box", lambda: _detections(rotated_boxes(1))),
        Sample("counterclockwise", lambda: _detections(rotated_boxes(35, per_object=3), clockwise=False)),
        Sample("odd boxes", lambda: _detections(_odd_boxes(), 0)),
    ),
    (
        BadCall("dets", torch.ones(6, 4)),
        BadCall("scores", torch.ones(7)),
        BadCall("labels", torch.ones(7)),
        BadCall("iou_threshold", nan),
        BadCall("clockwise", "yes", TypeError),
    ),
    syncs=1,
)

ENTRIES = (_BOX_IOU_ROTATED, _DIFF_IOU_ROTATED_2D, _NMS_ROTATED)
